// The limit of a kernel's dynamic shared memory.
#pragma once

#include <cstddef>

namespace octavo {

// It stays with the kernel on its device, and is only ever raised, since another thread may be about to launch.
void allow_shared_bytes(const char* name, const void* kernel, size_t bytes);

}  // namespace octavo
