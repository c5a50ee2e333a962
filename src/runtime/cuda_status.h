// Turns the CUDA runtime's status codes into errors.
#pragma once

#include <cuda_runtime_api.h>

#include "runtime/error.h"

namespace octavo {

inline void check_cuda(cudaError_t status, const char* what) {
  if (status == cudaSuccess) return;
  cudaGetLastError();  // or the next launch would report this error as its own
  const bool unavailable = status == cudaErrorInsufficientDriver || status == cudaErrorNoDevice ||
                           status == cudaErrorStubLibrary || status == cudaErrorNoKernelImageForDevice;
  fail(unavailable ? OCTAVO_UNAVAILABLE : OCTAVO_FAILED, what, ": ", cudaGetErrorString(status));
}

}  // namespace octavo
