// Rotary position embedding. A block takes one token: it computes the position's sines and cosines once, and then
// each thread moves two runs of kRun channels of a head, chosen so that every channel's partner is among them.
#include "cuda/common.cuh"
#include "kernels/rope.h"

namespace octavo {
namespace {

constexpr int kThreads = 128;

template <int kRun, class T>
__device__ __forceinline__ void load_run(const T* from, float* values) {
  if constexpr (kRun == 1) {
    values[0] = static_cast<float>(*from);
  } else {
    const auto pack = Pack<T>::load(from);
#pragma unroll
    for (int j = 0; j < kRun; ++j) values[j] = pack[j];
  }
}

template <int kRun, class T>
__device__ __forceinline__ void store_run(T* to, const float (&values)[kRun]) {
  if constexpr (kRun == 1) {
    *to = static_cast<T>(values[0]);
  } else {
    Pack<T>::round(values).store(to);
  }
}

template <class T, int kRun>
__device__ __forceinline__ void move_part(const RopeArgs& args, const RopePart& part, int64_t b, int64_t s,
                                          const float* cosines, const float* sines) {
  const auto size = static_cast<unsigned>(args.size), heads = static_cast<unsigned>(part.heads);
  const auto width = static_cast<unsigned>(part.angles != nullptr ? args.width : 0);
  const unsigned per_head = (size + 2 * kRun - 1) / (2 * kRun);
  for (unsigned item = threadIdx.x; item < args.groups * heads * per_head; item += kThreads) {
    const unsigned head = item / per_head, pair = item - head * per_head, group = head / heads;
    const bool turned = pair * 2 * kRun < width, apart = turned && !args.interleaved;
    const unsigned first = pair * (apart ? kRun : 2 * kRun), channels[] = {first, first + (apart ? width / 2 : kRun)};
    const T* from = static_cast<const T*>(part.from) + part.from_strides.at(b, s, group, head - group * heads);
    T* to = static_cast<T*>(part.to) + part.to_strides.at(b, s, group, head - group * heads);
    float x[2 * kRun];
#pragma unroll
    for (int run = 0; run < 2; ++run)
      load_run<kRun>(from + (channels[run] < size ? channels[run] : first), x + run * kRun);
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      float y[kRun], cosine[kRun], sine[kRun];
      if (turned) {
        load_run<kRun>(cosines + channels[run], cosine);
        load_run<kRun>(sines + channels[run], sine);
      }
#pragma unroll
      for (int j = 0; j < kRun; ++j) {
        const int at = run * kRun + j;
        y[j] = turned ? x[at] * cosine[j] + (apart ? x[at ^ kRun] : x[at ^ 1]) * sine[j] : x[at];
      }
      if (channels[run] < size) store_run(to + channels[run], y);
    }
  }
}

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads) rope_kernel(const __grid_constant__ RopeArgs args) {
  extern __shared__ __align__(16) float factors[];  // cosines, then sines
  const int64_t b = blockIdx.x / args.sequence, s = blockIdx.x - b * args.sequence;
  const float* table = nullptr;
  for (const RopePart& part : args.parts) {
    if (part.angles != nullptr && part.angles != table) {  // queries and keys mostly share theirs
      if (table != nullptr) __syncthreads();
      table = part.angles;
      for (int64_t channel = threadIdx.x; channel < args.width; channel += kThreads) {
        args.factors(table + b * part.angles_batch_stride + s * args.width, channel, factors[channel],
                     factors[args.width + channel]);
      }
      __syncthreads();
    }
    move_part<T, kRun>(args, part, b, s, factors, factors + args.width);
  }
}

}  // namespace

void run(Cuda cuda, const RopeArgs& args) {
  const int64_t tokens = args.batch * args.sequence;
  const Launch shape{blocks_for(tokens), kThreads, 2 * args.width * sizeof(float)};
  with_float_type(args.dtype, [&]<class T>() {
    launch(cuda, "rope", args.aligned ? rope_kernel<T, kPack> : rope_kernel<T, 1>, shape, args);
  });
}

}  // namespace octavo
