#include "runtime/libraries.h"

#include <dlfcn.h>

#include <algorithm>
#include <mutex>

#include "runtime/error.h"
#include "runtime/search.h"

namespace octavo {
namespace {

constexpr int kMode = RTLD_LAZY | RTLD_LOCAL;

std::string loader_error() {
  const char* message = dlerror();  // NOLINT(concurrency-mt-unsafe): it is per thread in glibc and on macOS
  return message != nullptr ? message : "unknown error";
}

std::string folder_of(const std::string& path) { return path.substr(0, path.rfind('/')); }

std::string file_of(const void* address) {
  Dl_info info{};
  return dladdr(address, &info) != 0 && info.dli_fname != nullptr ? info.dli_fname : "";
}

template <class Function>
Function* function_in(void* handle, const char* name) {
  return reinterpret_cast<Function*>(dlsym(handle, name));
}

const char* version_function(Library library) {
  if (library == Library::kNvrtc) return "nvrtcVersion";
  return library == Library::kCudnn ? "cudnnGetProperty" : "cublasLtGetProperty";
}

std::optional<Version> ask_version(Library library, void* handle) {
  Version version;
  if (library == Library::kNvrtc) {
    auto* const get = function_in<int(int*, int*)>(handle, version_function(library));
    if (get != nullptr && get(&version.major, &version.minor) == 0) return version;
  } else {
    auto* const get = function_in<int(int, int*)>(handle, version_function(library));
    if (get != nullptr && get(0, &version.major) == 0 && get(1, &version.minor) == 0) return version;
  }
  return {};
}

// A library opens its parts by name, which may lead to another release's. Once they are loaded, the name leads to them.
// Returns why the first cannot be loaded, or "". Whether it can do without a later one is for the library to say.
std::string load_parts(Library library, const std::string& path) {
  const std::vector<std::string> parts = find_parts(library, path);
  for (const std::string& part : parts) {
    if (dlopen(part.substr(part.rfind('/') + 1).c_str(), kMode | RTLD_NOLOAD) != nullptr) continue;
    if (dlopen(part.c_str(), kMode) == nullptr && part == parts.front()) return loader_error();
  }
  return "";
}

// The framework may have had cuDNN open a part before Octavo could choose it.
std::string refuse_mixed_cudnn(const std::string& path) {
  void* graph = dlopen("libcudnn_graph.so.9", kMode | RTLD_NOLOAD);
  if (graph == nullptr) return "";
  const std::string part = file_of(dlsym(graph, version_function(Library::kCudnn)));
  const auto own = version_on_disk(Library::kCudnn, path), other = version_on_disk(Library::kCudnn, part);
  if (!own || !other || *own == *other) return "";
  return text("the process holds a part of cuDNN ", name_of(*other), ", ", part);
}

class Loader {
 public:
  void add_package_folder(const std::string& folder) {
    const std::lock_guard lock(mutex_);
    if (std::ranges::count(packages_, folder) == 0) packages_.push_back(folder);
  }

  struct Loaded {
    void* handle = nullptr;
    Survey survey;
  };

  // A failure is not remembered, so installing the missing library mends a running process.
  Loaded get(Library library) {
    const std::lock_guard lock(mutex_);
    // The libraries of CUDA 12 and 13 agree in all that Octavo calls, so either release's framework will do.
    std::vector<int> majors{OCTAVO_CUDA_MAJOR, OCTAVO_CUDA_MAJOR == 12 ? 13 : 12};
    if (library == Library::kCublasLt) return load(library, majors);
    // cuDNN compiles its kernels with the NVRTC of the CUDA release that it was built for, and opens that by name.
    Loaded cudnn = load(Library::kCudnn, majors);
    if (cudnn.handle != nullptr) {
      auto* const cuda_version = function_in<size_t()>(cudnn.handle, "cudnnGetCudartVersion");
      if (cuda_version != nullptr) majors = {static_cast<int>(cuda_version() / 1000)};
    }
    if (library == Library::kNvrtc) return load(library, majors);
    if (cudnn.handle != nullptr) cudnn.survey.problem = load(Library::kNvrtc, majors).survey.problem;
    return cudnn;
  }

 private:
  [[nodiscard]] Search search_for(Library library, const std::vector<int>& majors) const {
    Search search{.cuda_majors = majors, .packages = packages_, .system = system_folders()};
    search.packages.push_back(folder_of(folder_of(file_of(reinterpret_cast<void*>(&find_symbol)))));
    for (const std::string& name : file_names(library, majors)) {
      void* handle = dlopen(name.c_str(), kMode | RTLD_NOLOAD);
      if (handle == nullptr) continue;
      const std::string path = file_of(dlsym(handle, version_function(library)));
      if (!path.empty()) search.loaded.push_back({path, Origin::kProcess, version_on_disk(library, path)});
    }
    return search;
  }

  // Returns null, and gives the copy its refusal, if it cannot be used.
  static void* open(Library library, Copy& copy) {
    if (library == Library::kCudnn) copy.refusal = refuse_mixed_cudnn(copy.path);
    if (!copy.refusal.empty()) return nullptr;
    void* handle = dlopen(copy.path.c_str(), kMode);
    copy.refusal = handle != nullptr ? load_parts(library, copy.path) : loader_error();
    if (copy.refusal.empty()) {
      copy.version = ask_version(library, handle);
      copy.refusal = copy.version ? refuse_version(library, *copy.version) : "it does not tell its version";
    }
    if (copy.refusal.empty()) return handle;
    if (handle != nullptr) dlclose(handle);
    return nullptr;
  }

  const Loaded& load(Library library, const std::vector<int>& majors) {
    Loaded& loaded = loaded_.at(static_cast<size_t>(library));
    if (loaded.handle != nullptr) return loaded;
    const Search search = search_for(library, majors);
    Survey& survey = loaded.survey = {find_copies(library, search)};
    for (size_t index = 0; index < survey.copies.size() && loaded.handle == nullptr; ++index) {
      if (survey.copies[index].refusal.empty()) loaded.handle = open(library, survey.copies[index]);
      if (loaded.handle != nullptr) survey.chosen = index;
    }
    if (loaded.handle == nullptr) survey.problem = explain_absence(library, search, survey.copies);
    return loaded;
  }

  std::mutex mutex_;
  std::vector<std::string> packages_;
  std::array<Loaded, kLibraries.size()> loaded_;
};

// Never destroyed: a thread may still be planning while the process exits.
Loader& loader() {
  static auto& shared = *new Loader;
  return shared;
}

}  // namespace

void add_package_folder(const std::string& folder) { loader().add_package_folder(folder); }

Survey survey(Library library) { return loader().get(library).survey; }

void* find_symbol(Library library, const char* name) {
  const auto [handle, survey] = loader().get(library);
  if (!survey.problem.empty()) fail(OCTAVO_UNAVAILABLE, survey.problem);
  void* symbol = dlsym(handle, name);
  if (symbol == nullptr) {
    fail(OCTAVO_UNAVAILABLE, survey.copies.at(*survey.chosen).path, " lacks ", name, ". Install a newer ",
         name_of(library), '.');
  }
  return symbol;
}

}  // namespace octavo
