#include "cuda/common/shared_memory.h"

#include <map>
#include <mutex>

#include "runtime/cuda_status.h"

namespace octavo {

void allow_shared_bytes(const char* name, const void* kernel, size_t bytes) {
  static auto& limits = *new std::map<std::pair<const void*, int>, size_t>;
  static std::mutex mutex;
  int device = 0;
  check_cuda(cudaGetDevice(&device), name);
  const std::lock_guard lock(mutex);
  size_t& limit = limits[{kernel, device}];
  if (bytes <= limit) return;
  check_cuda(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(bytes)), name);
  limit = bytes;
}

}  // namespace octavo
