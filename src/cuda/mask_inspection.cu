// A warp summarizes each row of a mask, and a block decides for each sequence whether the mask changes it.
#include "contracts/mask_inspection.h"
#include "cuda/common/items.cuh"

namespace octavo {
namespace {

constexpr int kThreads = kItemThreads;

__device__ __forceinline__ Columns shuffle_xor(const Columns& columns, int distance) {
  return {__shfl_xor_sync(kFullWarp, columns.first, distance), __shfl_xor_sync(kFullWarp, columns.last, distance)};
}

__global__ void __launch_bounds__(kThreads) inspect_kernel(const __grid_constant__ InspectMaskArgs args) {
  __shared__ uint32_t block_traits;
  if (threadIdx.x == 0) block_traits = 0;
  __syncthreads();
  for (int64_t b = threadIdx.x; blockIdx.x == 0 && b < args.sequences; b += kThreads) {
    if (args.outgrows_mask(b)) atomicOr(&block_traits, MaskTraits::kTooShort);
  }
  if (const int64_t item = own_item(); item < args.items()) {
    const int lane = threadIdx.x % 32;
    MaskRow summary = args.summarize(item, lane, 32);
    for (int distance = 16; distance > 0; distance /= 2) {
      summary.add({shuffle_xor(summary.hidden, distance), shuffle_xor(summary.visible, distance),
                   __shfl_xor_sync(kFullWarp, summary.hidden_count, distance)});
    }
    if (lane == 0) {
      args.summaries[item] = summary;
      atomicOr(&block_traits, args.traits_of(item, summary));
    }
  }
  __syncthreads();
  if (threadIdx.x == 0) atomicOr(args.traits, block_traits);
}

__global__ void __launch_bounds__(kThreads) mark_refused_kernel(const __grid_constant__ MarkRefusedMaskArgs args) {
  if (args.rule.fault(*args.traits) == MaskFault::kNone) return;
  const int64_t rows = args.lines * args.positions * args.heads;
  for (int64_t row = blockIdx.x; row < rows; row += gridDim.x) {
    const int64_t token = row / args.heads;
    const int64_t first = args.strides.at(token / args.positions, token % args.positions, row % args.heads);
    for (int64_t c = threadIdx.x; c < args.size; c += kThreads)
      store_element(args.dtype, args.o, first + c, kNotANumber);
  }
}

__global__ void __launch_bounds__(kThreads) split_kernel(const __grid_constant__ SplitByMaskArgs args) {
  const Sequence sequence = args.sequence(blockIdx.x);
  const int32_t keys = args.key_count(sequence);
  bool masked = false;
  for (int64_t head = 0; head < args.mask_heads; ++head) {
    for (int64_t query = threadIdx.x; query < sequence.queries.length; query += kThreads) {
      masked |= args.changes(sequence, keys, head, query);
    }
  }
  masked = __syncthreads_or(masked) != 0;
  if (threadIdx.x == 0) args.deal(sequence, keys, masked);
}

}  // namespace

void run(Cuda cuda, const InspectMaskArgs& args) {
  launch(cuda, "inspect_mask", inspect_kernel, warp_per_item(args.items()), args);
}

void run(Cuda cuda, const MarkRefusedMaskArgs& args) {
  launch(cuda, "mark_refused_mask", mark_refused_kernel, {blocks_for(cuda.multiprocessors), kThreads}, args);
}

void run(Cuda cuda, const SplitByMaskArgs& args) {
  launch(cuda, "split_by_mask", split_kernel, {blocks_for(args.problem.batch), kThreads}, args);
}

}  // namespace octavo
