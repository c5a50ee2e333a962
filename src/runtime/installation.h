// A description of the build and of what it finds on this machine.
#pragma once

#include <string>

namespace octavo {

// As JSON; docs/c-api.md gives the keys. Each problem is the message of the error that planning would give.
std::string describe_installation();

}  // namespace octavo
