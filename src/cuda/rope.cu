// Rotary position embedding. A block takes one token: it computes the position's sines and cosines once, and then
// each thread moves two runs of kRun channels of a head, chosen so that every channel's partner is among them.
#include "contracts/rope.h"
#include "cuda/common/common.cuh"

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
__device__ __forceinline__ void store_run(T* to, const float (&values)[kRun], bool stores, Amax<T>& amax) {
  if constexpr (kRun == 1) {
    amax.add(sizeof(T) == 4 ? to_bits(values[0]) : round_pair<T>(values[0], 0));
    if (stores) *to = static_cast<T>(values[0]);
  } else {
    const auto pack = Pack<T>::round(values);
    amax.add(pack);
    if (stores) pack.store(to);
  }
}

template <class T, int kRun>
__device__ __forceinline__ void move_part(const RopeArgs& args, const RopePart& part, int64_t b, int64_t s,
                                          const float* cosines, const float* sines, Amax<T>& amax) {
  const bool stores = part.angles != nullptr || part.from != part.to;
  if (!stores && args.amax == nullptr) return;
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
      if (channels[run] < size) store_run(to + channels[run], y, stores, amax);
    }
  }
}

template <class T, int kRun>
__global__ void __launch_bounds__(kThreads, 8) rope_kernel(const __grid_constant__ RopeArgs args) {
  extern __shared__ __align__(16) float factors[];  // cosines, then sines
  const int64_t b = blockIdx.x / args.sequence, s = blockIdx.x - b * args.sequence;
  const float* table = nullptr;
  const float amax_seen = peek(args.amax);
  Amax<T> amax;
  // The heads are on their way while the sines are worked out.
  for (const RopePart& part : args.parts) {
    const auto heads = static_cast<unsigned>(part.heads);
    if (part.angles == nullptr && part.from == part.to && args.amax == nullptr) continue;
    for (unsigned head = threadIdx.x; head < args.groups * heads; head += kThreads) {
      const T* from = static_cast<const T*>(part.from) + part.from_strides.at(b, s, head / heads, head % heads);
#pragma unroll 1
      for (unsigned channel = 0; channel < args.size; channel += 128 / sizeof(T)) prefetch(from + channel);
    }
  }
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
    move_part<T, kRun>(args, part, b, s, factors, factors + args.width, amax);
  }
  if (args.amax != nullptr) amax.fold_into(args.amax, amax_seen);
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
