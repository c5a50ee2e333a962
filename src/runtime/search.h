// Finds the copies of NVIDIA's libraries on disk and ranks them. Nothing is loaded here: a copy that was loaded to
// learn its version would stay in the process and stand in for the right one.
#pragma once

#include <compare>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "runtime/libraries.h"

namespace octavo {

struct Version {
  int major = 0, minor = 0;

  auto operator<=>(const Version&) const = default;
};
std::string name_of(Version version);

// In order of preference.
enum class Origin : uint8_t { kProcess, kWheel, kSystem };

struct Copy {
  std::string path;
  Origin origin;
  std::optional<Version> version;  // absent if only loading it would tell
  std::string refusal;             // why it cannot be used, or ""
};

struct Search {
  std::vector<int> cuda_majors;       // the CUDA releases whose libraries will do, the preferred one first
  std::vector<Copy> loaded;           // the copies that are in the process already
  std::vector<std::string> packages;  // folders that may hold the nvidia/ folder of NVIDIA's wheels
  std::vector<std::string> system;    // folders that may hold the library itself
};

struct Survey {
  std::vector<Copy> copies;
  std::optional<size_t> chosen;
  std::string problem;  // the message of the error that using the library gives, or ""
};

const char* name_of(Library library);
const char* name_of(Origin origin);
std::vector<std::string> file_names(Library library, const std::vector<int>& cuda_majors);

// The dynamic loader's folders, then the usual places of the CUDA toolkit.
std::vector<std::string> system_folders();

// Every distinct copy, best first.
std::vector<Copy> find_copies(Library library, const Search& search);
std::optional<Version> version_on_disk(Library library, const std::string& path);
// Why this version cannot be used, or "".
std::string refuse_version(Library library, Version version);

// The files beside a copy that it opens by name at run time, in the order in which to load them.
std::vector<std::string> find_parts(Library library, const std::string& path);

// For when every copy has a refusal: the cause, and the command that mends it.
std::string explain_absence(Library library, const Search& search, const std::vector<Copy>& copies);

}  // namespace octavo
