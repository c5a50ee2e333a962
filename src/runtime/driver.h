// Functions of NVIDIA's driver, which Octavo does not link against.
#pragma once

#include <cuda.h>

#include "runtime/cuda_status.h"

namespace octavo {

template <class Function>
Function* driver_function(const char* name) {
  void* function = nullptr;
  check_cuda(cudaGetDriverEntryPointByVersion(name, &function, 12000, cudaEnableDefault, nullptr), name);
  if (function == nullptr) fail(OCTAVO_UNAVAILABLE, "the NVIDIA driver lacks ", name, "; install a newer one");
  return reinterpret_cast<Function*>(function);
}

}  // namespace octavo
