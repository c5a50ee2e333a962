// Runs the light kernels that are written once, with items() and apply(). A warp takes each item.
#pragma once

#include "cuda/common/common.cuh"

namespace octavo {

inline constexpr int kItemThreads = 256, kItemWarps = kItemThreads / 32;

__device__ __forceinline__ int64_t own_item() { return int64_t{blockIdx.x} * kItemWarps + threadIdx.x / 32; }
inline Launch warp_per_item(int64_t items) { return {blocks_for(ceil_div(items, kItemWarps)), kItemThreads}; }

template <class Args>
__global__ void __launch_bounds__(kItemThreads) items_kernel(const __grid_constant__ Args args) {
  if (own_item() < args.items()) args.apply(own_item(), static_cast<int>(threadIdx.x % 32), 32);
}

template <class Args>
void apply_to_items(Cuda cuda, const char* name, const Args& args) {
  launch(cuda, name, items_kernel<Args>, warp_per_item(args.items()), args);
}

}  // namespace octavo
