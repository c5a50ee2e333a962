// Lets a kernel skip work on bytes that have not changed. The device decides, so the host never waits.
#pragma once

#include "formats/dtype.h"

namespace octavo {

// Without checksums it is open.
struct Gate {
  const uint64_t* present;
  const uint64_t* earlier;

  [[nodiscard]] OCTAVO_PORTABLE bool is_shut() const { return present != nullptr && *present == *earlier; }
};

}  // namespace octavo
