// What each kernel of this program needs, as cuobjdump read it from the machine code.
#pragma once

#include <map>
#include <string>

namespace octavo::limits {

struct Resources {
  int registers = 0;     // of a thread
  int shared_bytes = 0;  // static
};

// By mangled name, and then by the compute capability that it was compiled for.
const std::map<std::string, std::map<int, Resources>>& all_resources();

// Of the code that a GPU would run. Where the build has none for it, of the nearest that it has.
Resources resources_of(const std::string& kernel, int capability);

}  // namespace octavo::limits
