// RMSNorm and rotation of heads. With u = x * rstd and R the rotation:
//   forward   y = R (u * gain)
//   backward  g = R^T dy,  d_gamma += g * u,  dx = rstd * (g * gain - u * mean(g * gain * u))
//
// A row of blocks takes one part, a block one share of the tokens, and a warp one token at a time. A lane holds the
// same eight channels of every head, and gets their partners by a shuffle.
#include "contracts/normed_rope.h"
#include "cuda/common/attention_gradient.cuh"

namespace octavo {
namespace {

constexpr int kWarps = 4, kThreads = 32 * kWarps, kMostSize = 256;
using Values = float[kPack];

// A lane's place in a head, and what turns its channels.
struct Channels {
  unsigned lanes;  // of a head
  unsigned first, partner_lane;
  bool turned, interleaved;
  Pack<float> cosines, sines;

  __device__ explicit Channels(const RopeArgs& args)
      : lanes(args.size / kPack),
        first(threadIdx.x % lanes * kPack),
        turned(first < args.width),
        interleaved(args.interleaved) {
    const unsigned half = args.width / 2;
    partner_lane = first < half ? threadIdx.x + half / kPack : threadIdx.x - half / kPack;
  }

  // The mean of a * b over the head.
  __device__ __forceinline__ float mean_product(const Values& a, const Values& b) const {
    float sum = 0;
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum = fmaf(a[i], b[i], sum);
#pragma unroll
    for (unsigned distance = 1; distance < 32; distance *= 2) {
      const float other = __shfl_xor_sync(kFullWarp, sum, distance);
      if (distance < lanes) sum += other;
    }
    return sum * (1 / static_cast<float>(kPack * lanes));
  }

  template <class T>
  __device__ __forceinline__ Pack<T> turn(const Pack<T>& x) const {
    Pack<T> partners;
#pragma unroll
    for (int w = 0; w < Pack<T>::kWords; ++w) {
      const uint32_t apart = __shfl_sync(kFullWarp, x.words[w], partner_lane);
      const uint32_t beside = sizeof(T) == 4 ? x.words[w ^ 1] : __byte_perm(x.words[w], 0, 0x1032);
      partners.words[w] = interleaved ? beside : apart;
    }
    Values result;
#pragma unroll
    for (int i = 0; i < kPack; ++i) result[i] = fmaf(x[i], cosines[i], partners[i] * sines[i]);
    return turned ? Pack<T>::round(result) : x;
  }
};

// The group and the head in it that a number stands for. A division for each would outweigh the rest of an address.
struct HeadNumbers {
  static constexpr int kShift = 40;  // exact for up to 2^20 heads
  unsigned per_group;
  uint64_t inverse = (uint64_t{1} << kShift) / per_group + 1;

  __device__ __forceinline__ int64_t offset(const GroupedStrides& strides, unsigned number) const {
    const auto group = static_cast<unsigned>(number * inverse >> kShift);
    return group * strides.group + (number - group * per_group) * strides.head;
  }
};

template <class T>
__device__ __forceinline__ void unpack(const Pack<T>& pack, Values& values) {
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = pack[i];
}

template <class T>
__device__ __forceinline__ Pack<T> normed_and_turned(const Channels& channels, const Values& gains, float eps,
                                                     const Pack<T>& x) {
  Values values;
  unpack(x, values);
  const float rstd = rsqrtf(channels.mean_product(values, values) + eps);
#pragma unroll
  for (int i = 0; i < kPack; ++i) values[i] = values[i] * rstd * gains[i];
  return channels.turn(Pack<T>::round(values));
}

template <class T>
__device__ __forceinline__ Pack<T> differentiated(const Channels& channels, const Values& gains, float eps,
                                                  const Pack<T>& x, const Pack<T>& dy, bool counts, Values& d_gamma) {
  Values u, g;
  unpack(x, u);
  unpack(channels.turn(dy), g);
  const float rstd = rsqrtf(channels.mean_product(u, u) + eps);
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    u[i] *= rstd;
    if (counts) d_gamma[i] = fmaf(g[i], u[i], d_gamma[i]);
    g[i] *= gains[i];
  }
  const float along = channels.mean_product(g, u);
#pragma unroll
  for (int i = 0; i < kPack; ++i) g[i] = fmaf(-u[i], along, g[i]) * rstd;
  return Pack<T>::round(g);
}

// Adds up the lanes' and then the warps' sums, in a fixed order.
__device__ __forceinline__ void store_sums(const Channels& channels, Values& sums, float (&by_warp)[kWarps][kMostSize],
                                           float* to) {
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    for (unsigned distance = channels.lanes; distance < 32; distance *= 2)
      sums[i] += __shfl_xor_sync(kFullWarp, sums[i], distance);
    if (threadIdx.x % 32 < channels.lanes) by_warp[threadIdx.x / 32][channels.first + i] = sums[i];
  }
  __syncthreads();
  for (unsigned channel = threadIdx.x; channel < kPack * channels.lanes; channel += kThreads) {
    float sum = 0;
    for (const auto& of_warp : by_warp) sum += of_warp[channel];
    to[channel] = sum;
  }
}

template <class T>
__device__ __forceinline__ void measure_part(const RopeArgs& args, const RopePart& part) {
  const HeadNumbers numbers{static_cast<unsigned>(part.heads)};
  const unsigned lanes = args.size / kPack, lane = threadIdx.x % 32, heads = args.groups * part.heads;
  const float amax_seen = peek(args.amax);
  Amax<T> amax;
  for (int64_t token = blockIdx.x * kWarps + threadIdx.x / 32; token < args.batch * args.sequence;
       token += gridDim.x * kWarps) {
    const int64_t b = token / args.sequence, s = token - b * args.sequence;
    const T* from = static_cast<const T*>(part.from) + part.from_strides.at(b, s, 0, 0) + lane % lanes * kPack;
#pragma unroll 4
    for (unsigned head = lane / lanes; head < heads; head += 32 / lanes) {
      amax.add(Pack<T>::load(from + numbers.offset(part.from_strides, head)));
    }
  }
  amax.fold_into(args.amax, amax_seen);
}

template <class T, bool kBackward>
__global__ void __launch_bounds__(kThreads, sizeof(T) == 4 ? 3 : (kBackward ? 4 : 6))
    normed_rope_kernel(const __grid_constant__ NormedRopeArgs args) {
  constexpr int kTogether = kBackward ? 2 : 4;  // of a lane's heads, whose loads are in flight at once
  __shared__ __align__(16) float cosines[kWarps][kMostSize], sines[kWarps][kMostSize];
  const RopePart& part = args.parts[blockIdx.y];
  if (kBackward && blockIdx.y == 2) return measure_part<T>(args, part);
  const NormedRopeArgs::Norm& norm = args.norms[blockIdx.y];
  const HeadNumbers numbers{static_cast<unsigned>(part.heads)};
  Channels channels(args);
  const unsigned warp = threadIdx.x / 32, lane = threadIdx.x % 32, heads = args.groups * part.heads;
  const unsigned heads_of_turn = 32 / channels.lanes, own_head = lane / channels.lanes;
  const bool has_sums = kBackward && blockIdx.y == 0 && args.dq.dq_sums != nullptr;
  const float amax_seen = peek(args.amax);
  Values gains, d_gamma = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    gains[i] = static_cast<float>(static_cast<const T*>(norm.gamma)[channels.first + i]) + norm.gamma_offset;
  }

  Amax<T> amax;
  // The last tokens come first, since they may still be in the L2 cache.
  for (int64_t token = args.batch * args.sequence - 1 - (int64_t{blockIdx.x} * kWarps + warp); token >= 0;
       token -= int64_t{gridDim.x} * kWarps) {
    const int64_t b = token / args.sequence, s = token - b * args.sequence;
    const T* from = static_cast<const T*>(part.from) + part.from_strides.at(b, s, 0, 0) + channels.first;
    const T* input = static_cast<const T*>(norm.x) + norm.x_strides.at(b, s, 0, 0) + channels.first;
    T* to = static_cast<T*>(part.to) + part.to_strides.at(b, s, 0, 0) + channels.first;
    const int query = has_sums ? args.dq.places[token].query : -1;
    // Lanes past the last head repeat it, since all must take part in the sums.
    auto head_of = [&](unsigned first, int turn) { return min(first + turn * heads_of_turn + own_head, heads - 1); };
#pragma unroll 1
    for (unsigned first = 0; first < heads; first += kTogether * heads_of_turn) {
      Pack<T> given[kTogether], x[kTogether];
      DqRun sums[kTogether];
#pragma unroll
      for (int turn = 0; turn < kTogether; ++turn) {
        const unsigned head = head_of(first, turn);
        if (kBackward) x[turn] = Pack<T>::load(input + numbers.offset(norm.x_strides, head));
        if (query >= 0) {
          sums[turn] = DqRun::load(args.dq, static_cast<unsigned>(query), head, channels.first);
        } else {
          given[turn] = Pack<T>::load(from + numbers.offset(part.from_strides, head));
        }
      }
      if (kBackward && first + kTogether * heads_of_turn < heads) {  // registers hold too few to keep the memory busy
#pragma unroll
        for (int turn = kTogether; turn < 2 * kTogether; ++turn) {
          const unsigned head = head_of(first, turn);
          prefetch(input + numbers.offset(norm.x_strides, head));
          if (query >= 0) prefetch(DqRun::place_of(args.dq, static_cast<unsigned>(query), head, channels.first));
        }
      }
      if (first == 0) {  // while those are on their way
        __syncwarp();
        for (unsigned channel = lane; channel < args.width; channel += 32) {
          args.factors(part.angles + b * part.angles_batch_stride + s * args.width, channel, cosines[warp][channel],
                       sines[warp][channel]);
        }
        __syncwarp();
        channels.cosines = Pack<float>::load(cosines[warp] + (channels.turned ? channels.first : 0));
        channels.sines = Pack<float>::load(sines[warp] + (channels.turned ? channels.first : 0));
      }
#pragma unroll
      for (int turn = 0; turn < kTogether; ++turn) {
        const unsigned head = first + turn * heads_of_turn + own_head;
        if (query >= 0) given[turn] = sums[turn].template rounded<T>(args.dq);
        const Pack<T> result =
            kBackward ? differentiated(channels, gains, norm.eps, x[turn], given[turn], head < heads, d_gamma)
                      : normed_and_turned(channels, gains, norm.eps, given[turn]);
        if (kBackward) amax.add(result);
        if (head < heads) result.store_global(to + numbers.offset(part.to_strides, head));
      }
    }
  }
  if constexpr (kBackward) {
    if (args.amax != nullptr) amax.fold_into(args.amax, amax_seen);
    if (norm.gamma_parts != nullptr) store_sums(channels, d_gamma, cosines, norm.gamma_parts + blockIdx.x * args.size);
  }
}

}  // namespace

void run(Cuda cuda, const NormedRopeArgs& args) {
  // Only the gradient of gamma ties a pass to its shares.
  const int64_t blocks = args.backward ? args.shares : ceil_div(args.batch * args.sequence, kWarps);
  const Launch shape{{blocks_for(blocks), args.amax != nullptr ? 3U : 2U}, kThreads};
  with_float_type(args.dtype, [&]<class T>() {
    launch(cuda, "normed_rope", args.backward ? normed_rope_kernel<T, true> : normed_rope_kernel<T, false>, shape,
           args);
  });
}

}  // namespace octavo
