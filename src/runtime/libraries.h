// Finds and loads NVIDIA's libraries at first use. Octavo links none of them.
#pragma once

#include <array>
#include <cstdint>
#include <string>

namespace octavo {

enum class Library : uint8_t { kCublasLt, kCudnn, kNvrtc };
inline constexpr std::array kLibraries{Library::kCublasLt, Library::kCudnn, Library::kNvrtc};

// Adds a folder in which pip may have put NVIDIA's wheels. It has no effect on a library that is in use already.
void add_package_folder(const std::string& folder);

// Loads the library if it can, and tells which copies there are and which is used.
struct Survey;
Survey survey(Library library);

// Throws if the library or the symbol cannot be had.
void* find_symbol(Library library, const char* name);

}  // namespace octavo

// A typed pointer to a function of one of those libraries, looked up once.
#define OCTAVO_IMPORT(library, function)                                                                   \
  ([] {                                                                                                    \
    static auto* const pointer =                                                                           \
        reinterpret_cast<decltype(&(function))>(octavo::find_symbol(octavo::Library::library, #function)); \
    return pointer;                                                                                        \
  }())
