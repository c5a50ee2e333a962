#include "runtime/search.h"

#include <strings.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <filesystem>
#include <fstream>

#include "runtime/error.h"

namespace octavo {
namespace {

namespace fs = std::filesystem;

struct Description {
  const char* name;
  const char* stem;
  Version oldest;      // what PyTorch 2.8 comes with
  const char* header;  // in a wheel, where the file name holds only the major version
  const char* macro;   // followed by MAJOR or MINOR
  const char* package_for_12;
  const char* package_for_13;
};

const Description& describe(Library library) {
  static constexpr std::array<Description, kLibraries.size()> kDescriptions{
      {{"cuBLASLt",
        "libcublasLt",
        {12, 8},
        "cublas_api.h",
        "CUBLAS_VER_",
        "nvidia-cublas-cu12>=12.8",
        "nvidia-cublas==13.*"},
       {"cuDNN",
        "libcudnn",
        {9, 10},
        "cudnn_version.h",
        "CUDNN_",
        "nvidia-cudnn-cu12>=9.10,<10",
        "nvidia-cudnn-cu13>=9.10,<10"},
       {"NVRTC", "libnvrtc", {12, 0}, nullptr, nullptr, "nvidia-cuda-nvrtc-cu12", "nvidia-cuda-nvrtc==13.*"}}};
  return kDescriptions.at(static_cast<size_t>(library));
}

// Sorted, and empty for a folder that is missing or cannot be read.
std::vector<std::string> names_in(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  for (fs::directory_iterator entry(folder, error), end; !error && entry != end; entry.increment(error)) {
    names.push_back(entry->path().filename());
  }
  std::ranges::sort(names);
  return names;
}

// CUDA 12's wheels have a folder each and CUDA 13's share one, so every nvidia/*/lib is searched.
std::vector<std::string> wheel_folders(const std::vector<std::string>& packages) {
  std::vector<std::string> folders;
  for (const fs::path package : packages) {
    for (const std::string& vendor : names_in(package)) {
      if (strcasecmp(vendor.c_str(), "nvidia") != 0) continue;
      for (const std::string& name : names_in(package / vendor)) folders.push_back(package / vendor / name / "lib");
    }
  }
  return folders;
}

std::optional<Version> version_in_name(const std::string& name) {
  const size_t suffix = name.find(".so.");
  if (suffix == std::string::npos) return {};
  std::istringstream numbers(name.substr(suffix + 4));
  numbers.imbue(std::locale::classic());
  Version version;
  char dot = 0;
  return numbers >> version.major >> dot >> version.minor ? std::optional(version) : std::nullopt;
}

std::optional<Version> version_in_header(const fs::path& header, const std::string& macro) {
  std::ifstream words(header);
  Version version;
  for (std::string word; words >> word;) {
    if (word != "#define" || !(words >> word)) continue;
    if (word == macro + "MAJOR") words >> version.major;
    if (word == macro + "MINOR" && words >> version.minor) return version;
  }
  return {};
}

bool same_file(const std::string& first, const std::string& second) {
  std::error_code error;
  return first == second || fs::equivalent(first, second, error);
}

std::string environment(const char* name) {
  const char* value = std::getenv(name);  // NOLINT(concurrency-mt-unsafe): Octavo never writes the environment
  return value != nullptr ? value : "";
}

}  // namespace

std::string name_of(Version version) { return text(version.major, '.', version.minor); }

const char* name_of(Library library) { return describe(library).name; }

const char* name_of(Origin origin) {
  if (origin == Origin::kProcess) return "already loaded in this process";
  return origin == Origin::kWheel ? "from NVIDIA's wheels" : "from the system";
}

std::vector<std::string> file_names(Library library, const std::vector<int>& cuda_majors) {
  const Description& description = describe(library);
  std::vector<std::string> names;
  for (const int major : library == Library::kCudnn ? std::vector{description.oldest.major} : cuda_majors) {
    names.push_back(text(description.stem, ".so.", major));
  }
  return names;
}

std::vector<std::string> system_folders() {
  std::vector<std::string> folders;
  auto add = [&](const std::string& folder) {
    if (!folder.empty() && std::ranges::count(folders, folder) == 0) folders.push_back(folder);
  };
  std::istringstream listed(environment("LD_LIBRARY_PATH"));
  for (std::string folder; std::getline(listed, folder, ':');) add(folder);
  // The loader's cache ends in a table of paths, each closed by a zero byte.
  std::ifstream cache("/etc/ld.so.cache", std::ios::binary);
  for (std::string entry; std::getline(cache, entry, '\0');) {
    if (entry.starts_with('/') && entry.find("/lib") != std::string::npos) add(entry.substr(0, entry.rfind('/')));
  }
  for (const std::string& root : {environment("CONDA_PREFIX"), environment("CUDA_HOME"), environment("CUDA_PATH"),
                                  std::string("/usr/local/cuda"), std::string("/opt/cuda")}) {
    if (root.empty()) continue;
    add(root + "/lib64");
    add(root + "/lib");
  }
  return folders;
}

std::optional<Version> version_on_disk(Library library, const std::string& path) {
  std::error_code error;
  const fs::path file = fs::canonical(path, error);
  if (const auto version = version_in_name(file.filename())) return version;
  const Description& description = describe(library);
  if (description.header == nullptr) return {};
  return version_in_header(fs::path(path).parent_path().parent_path() / "include" / description.header,
                           description.macro);
}

std::string refuse_version(Library library, Version version) {
  const Version oldest = describe(library).oldest;
  return version < oldest ? text("it is ", name_of(version), ", and Octavo needs ", name_of(oldest), " or later") : "";
}

std::vector<Copy> find_copies(Library library, const Search& search) {
  std::vector<Copy> copies = search.loaded;
  auto add = [&](Origin origin, const std::vector<std::string>& folders) {
    for (const std::string& name : file_names(library, search.cuda_majors)) {
      // The loader resolves a name to the copy that it holds, so a second copy would get the first one's parts.
      const bool shadowed = std::ranges::any_of(search.loaded, [&](const Copy& loaded) {
        return fs::path(loaded.path).filename().string().starts_with(name);
      });
      for (const fs::path folder : folders) {
        const std::string path = folder / name;
        std::error_code error;
        if (!fs::exists(path, error)) continue;
        if (std::ranges::any_of(copies, [&](const Copy& known) { return same_file(known.path, path); })) continue;
        copies.push_back(
            {path, origin, version_on_disk(library, path), shadowed ? "another copy is already loaded" : ""});
      }
    }
  };
  add(Origin::kWheel, wheel_folders(search.packages));
  add(Origin::kSystem, search.system);
  for (Copy& copy : copies) {
    if (copy.refusal.empty() && copy.version) copy.refusal = refuse_version(library, *copy.version);
  }
  return copies;
}

std::vector<std::string> find_parts(Library library, const std::string& path) {
  std::vector<const char*> prefixes;
  if (library == Library::kCudnn) prefixes = {"libcudnn_graph.", "libcudnn_engines_", "libcudnn_heuristic."};
  if (library == Library::kNvrtc) prefixes = {"libnvrtc-builtins.so."};
  const fs::path folder = fs::path(path).parent_path();
  const std::vector<std::string> names = names_in(folder);
  std::vector<std::string> parts;
  for (const char* prefix : prefixes) {
    for (const std::string& name : names) {
      // Only under the name by which it is asked for: libcudnn_graph.so.9, or libnvrtc-builtins.so.13.0.
      const bool asked_for = library == Library::kCudnn ? name.ends_with(".so.9") : std::ranges::count(name, '.') == 3;
      if (name.starts_with(prefix) && asked_for) parts.push_back(folder / name);
    }
  }
  return parts;
}

std::string explain_absence(Library library, const Search& search, const std::vector<Copy>& copies) {
  const Description& description = describe(library);
  std::string message;
  if (copies.empty()) {
    message = text(description.name, " was not found: ", file_names(library, search.cuda_majors).at(0),
                   " is not loaded, not in NVIDIA's wheels and not in the system's library folders.");
  } else {
    message = text("No copy of ", description.name, " can be used.");
  }
  for (const Copy& copy : copies) {
    const std::string version = copy.version ? name_of(*copy.version) + ", " : "";
    message += text(' ', copy.path, " (", version, name_of(copy.origin), "): ", copy.refusal, '.');
  }
  const char* package = search.cuda_majors.at(0) == 12 ? description.package_for_12 : description.package_for_13;
  const char* alternative =
      search.loaded.empty() ? "" : ", and take the loaded copy's folder off LD_LIBRARY_PATH if it is there";
  return text(message, " Run `pip install --force-reinstall --no-deps \"", package, "\"`", alternative, '.');
}

}  // namespace octavo
