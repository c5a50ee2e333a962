// The checksum and the gated copy. Each thread block walks over all parts, 16 bytes a thread.
#include "contracts/checksum.h"

#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 512, kResidentBlocks = 2;
constexpr int kLoadsInFlight = 4;
// With one wave of blocks, a multiprocessor that another kernel holds would double the time.
constexpr int kWaves = 8;

template <class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks)
    checksum_kernel(const __grid_constant__ ChecksumArgs args) {
  __shared__ unsigned long long total;
  if (threadIdx.x == 0) total = 0;
  __syncthreads();
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x, step = int64_t{gridDim.x} * kThreads;
  uint64_t sum = 0;
  Amax<T> amax;
  auto add = [&](const ChecksumArgs::Part& part, uint64_t word, int64_t index) {
    sum += part.term(word, index);
    amax.add(static_cast<uint32_t>(word));
    amax.add(static_cast<uint32_t>(word >> 32U));
  };
  for (int number = 0; number < args.count; ++number) {
    const ChecksumArgs::Part part = args.parts[number];
    const int64_t pairs = part.size / 16;
    for (int64_t start = first; start < pairs; start += kLoadsInFlight * step) {
      ulonglong2 words[kLoadsInFlight] = {};
#pragma unroll
      for (int turn = 0; turn < kLoadsInFlight; ++turn) {
        const int64_t pair = start + turn * step;
        if (pair < pairs) words[turn] = __ldcs(reinterpret_cast<const ulonglong2*>(part.bytes) + pair);
      }
#pragma unroll
      for (int turn = 0; turn < kLoadsInFlight; ++turn) {
        const int64_t pair = start + turn * step;
        if (pair >= pairs) continue;
        add(part, words[turn].x, 2 * pair);
        add(part, words[turn].y, 2 * pair + 1);
      }
    }
    if (const int64_t index = 2 * pairs + first; 8 * index < part.size) add(part, part.last_word(index), index);
  }
  if (args.amax != nullptr) amax.fold_into(args.amax, peek(args.amax));
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(kFullWarp, sum, distance);
  if (threadIdx.x % 32 == 0) atomicAdd(&total, sum);
  __syncthreads();
  if (threadIdx.x == 0) atomicAdd(reinterpret_cast<unsigned long long*>(args.sum), total);
}

__global__ void __launch_bounds__(kThreads) gated_copy_kernel(const __grid_constant__ GatedCopyArgs args) {
  if (__syncthreads_or(args.gate.is_shut()) != 0) return;  // another stream may shut it meanwhile
  const int64_t first = int64_t{blockIdx.x} * kThreads + threadIdx.x, step = int64_t{gridDim.x} * kThreads;
  for (int number = 0; number < args.count; ++number) {
    const auto [from, to, size] = args.parts[number];
    for (int64_t pack = first; pack < size / 16; pack += step) {
      reinterpret_cast<uint4*>(to)[pack] = reinterpret_cast<const uint4*>(from)[pack];
    }
    if (const int64_t byte = size / 16 * 16 + first; byte < size) to[byte] = from[byte];
  }
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0 && atomicAdd(args.finished, 1U) == gridDim.x - 1) {
    __threadfence();
    *args.checksum = *args.gate.present;
  }
}

template <class Args>
Launch over_parts(Cuda cuda, const Args& args) {
  int64_t largest = 1;
  for (int number = 0; number < args.count; ++number) largest = greater(largest, args.parts[number].size);
  const int64_t most = int64_t{kWaves} * kResidentBlocks * cuda.multiprocessors;
  return {blocks_for(lesser(ceil_div(largest, int64_t{16} * kLoadsInFlight * kThreads), most)), kThreads};
}

}  // namespace

void run(Cuda cuda, const ChecksumArgs& args) {
  with_float_type(args.dtype,
                  [&]<class T>() { launch(cuda, "checksum", checksum_kernel<T>, over_parts(cuda, args), args); });
}

void run(Cuda cuda, const GatedCopyArgs& args) {
  launch(cuda, "gated_copy", gated_copy_kernel, over_parts(cuda, args), args);
}

}  // namespace octavo
