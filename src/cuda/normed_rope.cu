// RMSNorm and rotation of heads. With u = x * rstd and R the rotation:
//   forward   y = R (u * gain)
//   backward  g = R^T dy,  d_gamma += g * u,  dx = rstd * (g * gain - u * mean(g * gain * u))
//
// A row of blocks takes one part, a block one share of the tokens, and a warp one token at a time. A lane holds the
// same two runs of eight channels in every head, chosen so that each channel's partner is among them.
#include "contracts/normed_rope.h"
#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kMostSize = 256;
constexpr unsigned kTurnsAhead = 2;  // of the loop over heads, for prefetches
using Values = float[2 * kPack];

// A lane's place in a head.
struct Channels {
  unsigned lanes;  // of a head
  unsigned starts[2];
  bool turned, apart;

  __device__ explicit Channels(const RopeArgs& args) : lanes(args.size / (2 * kPack)) {
    const unsigned pair = threadIdx.x % lanes, width = args.width;
    turned = pair * 2 * kPack < width;
    apart = turned && !args.interleaved;
    starts[0] = pair * (apart ? kPack : 2 * kPack);
    starts[1] = starts[0] + (apart ? width / 2 : kPack);
  }

  __device__ __forceinline__ unsigned at(int i) const { return starts[i / kPack] + i % kPack; }

  template <class T>
  __device__ __forceinline__ void load(const T* head, Values& values) const {
#pragma unroll
    for (int run = 0; run < 2; ++run) {
      const auto pack = Pack<T>::load(head + starts[run]);
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[run * kPack + i] = pack[i];
    }
  }

  // The mean of a * b over the head.
  __device__ __forceinline__ float mean_product(const Values& a, const Values& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < 2 * kPack; ++i) sum = fmaf(a[i], b[i], sum);
    for (unsigned distance = 1; distance < lanes; distance *= 2) sum += __shfl_xor_sync(kFullWarp, sum, distance);
    return sum / static_cast<float>(2 * kPack * lanes);
  }

  __device__ __forceinline__ void turn(const float* cosines, const float* sines, Values& values) const {
    if (!turned) return;
    Values cosine, sine, result;
    load(cosines, cosine);
    load(sines, sine);
#pragma unroll
    for (int i = 0; i < 2 * kPack; ++i)
      result[i] = values[i] * cosine[i] + (apart ? values[i ^ kPack] : values[i ^ 1]) * sine[i];
#pragma unroll
    for (int i = 0; i < 2 * kPack; ++i) values[i] = result[i];
  }
};

template <class T>
__device__ __forceinline__ Pack<T> rounded_run(const Values& values, int run) {
  float eight[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) eight[i] = values[run * kPack + i];
  return Pack<T>::round(eight);
}

template <class T>
__device__ __forceinline__ void round_values(Values& values) {
#pragma unroll
  for (int run = 0; run < 2; ++run) {
    const Pack<T> pack = rounded_run<T>(values, run);
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[run * kPack + i] = pack[i];
  }
}

// Adds up the lanes' and then the warps' sums, in a fixed order.
__device__ __forceinline__ void store_sums(const Channels& channels, Values& sums, float (&by_warp)[kWarps][kMostSize],
                                           float* to) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < 2 * kPack; ++i) {
    for (unsigned distance = channels.lanes; distance < 32; distance *= 2)
      sums[i] += __shfl_xor_sync(kFullWarp, sums[i], distance);
    if (threadIdx.x % 32 < channels.lanes) by_warp[threadIdx.x / 32][channels.at(i)] = sums[i];
  }
  __syncthreads();
  for (unsigned channel = threadIdx.x; channel < 2 * kPack * channels.lanes; channel += kThreads) {
    float sum = 0;
    for (const auto& of_warp : by_warp) sum += of_warp[channel];
    to[channel] = sum;
  }
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads) normed_rope_kernel(const __grid_constant__ NormedRopeArgs args) {
  __shared__ __align__(16) float cosines[kWarps][kMostSize], sines[kWarps][kMostSize], gains[kMostSize];
  const RopePart& part = args.parts[blockIdx.y];
  const bool is_normed = blockIdx.y < 2;
  const NormedRopeArgs::Norm& norm = args.norms[is_normed ? blockIdx.y : 0];
  const Channels channels(args);
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, per_group = part.heads,
                 heads = args.groups * per_group;
  const unsigned heads_of_turn = 32 / channels.lanes;
  const float amax_seen = peek(args.amax);
  for (unsigned channel = threadIdx.x; channel < args.size; channel += kThreads) {
    gains[channel] = static_cast<float>(static_cast<const T*>(norm.gamma)[channel]) + norm.gamma_offset;
  }
  __syncthreads();

  Values d_gamma = {};
  Amax<T> amax;
  for (int64_t token = blockIdx.x * kWarps + warp; token < args.batch * args.sequence; token += gridDim.x * kWarps) {
    const int64_t b = token / args.sequence, s = token - b * args.sequence;
    // A warp's own loads are too few to keep the memory busy.
    auto prefetch_turn = [&](unsigned first) {
      const unsigned head = first + lane / channels.lanes, g = head / per_group, h = head - g * per_group;
      if (head >= heads) return;
      const unsigned start = lane % channels.lanes * 2 * kPack;
      prefetch(static_cast<const T*>(part.from) + part.from_strides.at(b, s, g, h) + start);
      if (kBackward && is_normed) prefetch(static_cast<const T*>(norm.x) + norm.x_strides.at(b, s, g, h) + start);
    };
    for (unsigned turn = 0; turn < kTurnsAhead; ++turn) prefetch_turn(turn * heads_of_turn);
    __syncwarp();
    for (unsigned channel = lane; is_normed && channel < args.width; channel += 32) {
      args.factors(part.angles + b * part.angles_batch_stride + s * args.width, channel, cosines[warp][channel],
                   sines[warp][channel]);
    }
    __syncwarp();
    // Lanes past the last head repeat it, since all must take part in the sums.
    for (unsigned first = 0; first < heads; first += heads_of_turn) {
      prefetch_turn(first + kTurnsAhead * heads_of_turn);
      const unsigned wanted = first + lane / channels.lanes, head = min(wanted, heads - 1);
      const unsigned g = head / per_group, h = head - g * per_group;
      Values values, x, gain;
      channels.load(static_cast<const T*>(part.from) + part.from_strides.at(b, s, g, h), values);
      if (is_normed) {
        channels.load(gains, gain);
        if constexpr (kBackward) {
          channels.load(static_cast<const T*>(norm.x) + norm.x_strides.at(b, s, g, h), x);
          channels.turn(cosines[warp], sines[warp], values);
          round_values<T>(values);
          const float rstd = 1 / sqrtf(channels.mean_product(x, x) + norm.eps);
#pragma unroll
          for (int i = 0; i < 2 * kPack; ++i) {
            x[i] *= rstd;
            if (wanted < heads) d_gamma[i] = fmaf(values[i], x[i], d_gamma[i]);
            values[i] *= gain[i];
          }
          const float along = channels.mean_product(values, x);
#pragma unroll
          for (int i = 0; i < 2 * kPack; ++i) values[i] = fmaf(-x[i], along, values[i]) * rstd;
        } else {
          const float rstd = 1 / sqrtf(channels.mean_product(values, values) + norm.eps);
#pragma unroll
          for (int i = 0; i < 2 * kPack; ++i) values[i] = values[i] * rstd * gain[i];
          round_values<T>(values);
          channels.turn(cosines[warp], sines[warp], values);
        }
      }
#pragma unroll
      for (int run = 0; run < 2; ++run) {
        const Pack<T> pack = rounded_run<T>(values, run);
        if constexpr (kBackward) amax.add(pack);
        if (is_normed && wanted < heads)
          pack.store_global(static_cast<T*>(part.to) + part.to_strides.at(b, s, g, h) + channels.starts[run]);
      }
    }
  }
  if constexpr (kBackward) {
    if (args.amax != nullptr) amax.fold_into(args.amax, amax_seen);
    if (is_normed && norm.gamma_parts != nullptr)
      store_sums(channels, d_gamma, cosines, norm.gamma_parts + blockIdx.x * args.size);
  }
}

}  // namespace

void run(Cuda cuda, const NormedRopeArgs& args) {
  const Launch shape{{blocks_for(args.shares), args.amax != nullptr ? 3U : 2U}, kThreads};
  with_float_type(args.dtype, [&]<class T>() {
    launch(cuda, "normed_rope", args.backward ? normed_rope_kernel<T, true> : normed_rope_kernel<T, false>, shape,
           args);
  });
}

}  // namespace octavo
