// Finds and loads NVIDIA's libraries at first use. Octavo links none of them.
#pragma once

#include <cstdint>

namespace octavo {

enum class Library : uint8_t { kCublasLt, kCudnn, kNvrtc };

// Throws if the library or the symbol cannot be had.
void* find_symbol(Library library, const char* name);

}  // namespace octavo

// A typed pointer to a function of one of those libraries, looked up once.
#define OCTAVO_IMPORT(library, function)                                                               \
  ([] {                                                                                                \
    static auto* const pointer =                                                                       \
        reinterpret_cast<decltype(&(function))>(octavo::find_symbol(octavo::Library::library, #function)); \
    return pointer;                                                                                    \
  }())
