// What lets short kernels hide their latency: an early start, and copies that run in the background.
#pragma once

#include "cuda/common/common.cuh"

namespace octavo {

// Lets the next kernel start, if that is one of launch_early().
__device__ __forceinline__ void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// Up to so many rows, as in decoding, a kernel's time is mostly its latency.
inline constexpr int64_t kFewRows = 128;

// Lets a thin GEMM set itself up while a kernel on few rows runs.
__device__ __forceinline__ void allow_thin_gemm(int64_t rows) {
  if (rows <= kFewRows) allow_next_kernel();
}

// A kernel of launch_early() calls this before it writes, and before it reads what may still be written.
__device__ __forceinline__ void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// From compute capability 9.0 on, the kernel may start while the one before it still runs.
template <class... Parameters>
void launch_early(Cuda cuda, const char* name, void (*kernel)(Parameters...), const Launch& shape,
                  const std::type_identity_t<Parameters>&... arguments) {
  if (shape.grid.x == 0 || shape.grid.y == 0 || shape.grid.z == 0) return;
  cudaFuncAttributes built{};
  check_cuda(cudaFuncGetAttributes(&built, kernel), name);
  if (static_cast<int>(shape.shared_bytes) > built.maxDynamicSharedSizeBytes) {
    allow_shared_bytes(name, reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  }
  // A newer GPU may be running code that was built for an older one, which does not wait.
  submit(cuda, name, kernel, shape, built.ptxVersion >= 90, arguments...);
}

// Starts to copy 4 or 16 bytes to shared memory. Unless `present`, it writes zeros and reads nothing.
template <int kBytes>
__device__ __forceinline__ void cp_async(void* to, const void* from, bool present) {
#if __CUDA_ARCH__ >= 800
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(to));
  const int size = present ? kBytes : 0;
  if constexpr (kBytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(address), "l"(from), "r"(size)
                 : "memory");
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], 4, %2;" ::"r"(address), "l"(from), "r"(size) : "memory");
  }
#else
  using Word = std::conditional_t<kBytes == 16, uint4, uint32_t>;
  *static_cast<Word*>(to) = present ? *static_cast<const Word*>(from) : Word{};
#endif
}

// Closes a group of the thread's copies.
__device__ __forceinline__ void cp_async_commit() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

// Waits for all but the thread's latest kPending groups.
template <int kPending>
__device__ __forceinline__ void cp_async_wait() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
#endif
}

}  // namespace octavo
