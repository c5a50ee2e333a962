// The update of delayed scaling. Block (slot, state) shifts that slot's history, a chunk at a time, and sets its scale.
#include "contracts/scaling.h"
#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 1024;

__global__ void __launch_bounds__(kThreads) update_scales_kernel(const __grid_constant__ UpdateScalesArgs args) {
  __shared__ unsigned largest;
  float* const scale = args.states[blockIdx.y] + blockIdx.x;
  auto history = [&](int64_t age) -> float& { return scale[(1 + age) * args.columns]; };
  const float newest = history(0);
  if (threadIdx.x == 0) largest = 0;
  __syncthreads();
  if (threadIdx.x == 0) {
    args.previous[blockIdx.y * args.columns + blockIdx.x] = *scale;
    history(0) = 0;
  }
  if (newest == 0 || !is_finite(newest)) return;

  float amax = newest;
  for (int64_t start = 1; start < args.history; start += kThreads) {
    const int64_t place = start + threadIdx.x;
    if (place < args.history) amax = fmaxf(amax, history(place));
    const float next = place + 1 < args.history ? history(place + 1) : newest;
    __syncthreads();
    if (place < args.history) history(place) = next;
  }
  for (int distance = 16; distance > 0; distance /= 2) amax = fmaxf(amax, __shfl_xor_sync(kFullWarp, amax, distance));
  if (threadIdx.x % 32 == 0) atomicMax(&largest, to_bits(amax));
  __syncthreads();
  if (threadIdx.x == 0)
    *scale = args.rules[blockIdx.x % kSlots].scale_for(args.most_recent ? newest : from_bits(largest));
}

}  // namespace

void run(Cuda cuda, const UpdateScalesArgs& args) {
  launch(cuda, "update_scales", update_scales_kernel, {{blocks_for(args.columns), blocks_for(args.count)}, kThreads},
         args);
}

}  // namespace octavo
