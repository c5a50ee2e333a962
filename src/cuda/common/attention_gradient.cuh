// The producer of contracts/attention_gradient.h. With a the angles, and p the partner of channel c,
//   y[c] = x[c] cos a[c] + x[p] sin a[p] if c < p, and with a minus otherwise.
// Sixteen lanes span 128 columns. Where those hold the partner, its term comes by a shuffle.
#pragma once

#include "cuda/common/producers.cuh"

namespace octavo {

// The sums of eight channels of one query's gradient.
struct DqRun {
  Pack<float> sums;
  uint32_t turns;

  static __device__ __forceinline__ int64_t tile_of(const AttentionGradientSource& source, unsigned query,
                                                    unsigned head) {
    return (query >> source.tile_shift) * source.heads + head;
  }

  static __device__ __forceinline__ const float* place_of(const AttentionGradientSource& source, unsigned query,
                                                          unsigned head, unsigned channel) {
    const unsigned tile_queries = 1U << source.tile_shift;
    return source.dq_sums + tile_of(source, query, head) * source.tile_floats +
           DqPiece::offset_in_tile(query & (tile_queries - 1), channel, tile_queries);
  }

  static __device__ __forceinline__ DqRun load(const AttentionGradientSource& source, unsigned query, unsigned head,
                                               unsigned channel) {
    return {Pack<float>::load(place_of(source, query, head, channel)),
            source.turns[tile_of(source, query, head) * kDqRounds]};
  }

  template <class T>
  __device__ __forceinline__ Pack<T> rounded(const AttentionGradientSource& source) const {
    float values[kPack];
#pragma unroll
    for (int j = 0; j < kPack; ++j) values[j] = sums[j] * source.scale;
    return turns != 0 ? Pack<T>::round(values) : Pack<T>{};
  }
};

struct AttentionGradientProducer {
  static constexpr int kParts = 1, kMainParts = 1;

  template <class T, bool kFarPartners = false>
  static __device__ __forceinline__ void compute(const SourceArgs& args, const Place& place, Patch<T>* out) {
    const AttentionGradientSource& source = args.attention;
    const auto column = static_cast<unsigned>(place.read_column());
    const unsigned size = source.size, queries = source.run_queries, run_heads = queries + 2 * source.run_keys;
    const unsigned channel = column & (size - 1), number = column >> (__ffs(source.size) - 1);
    const unsigned run = number / run_heads, head = number % run_heads;
    const bool of_queries = head < queries;
    TokenPlace tokens[kPatchRows];
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) tokens[i] = source.places[place.read_row(i)];

    auto load = [&](int further, Patch<T>& patch) {
      if (of_queries) load_sums(source, tokens, run * queries + head, channel + further, patch);
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        const T* from = static_cast<const T*>(args.x) + place.read_row(i) * args.x_stride + (column + further);
        if (!of_queries || tokens[i].query < 0) patch[i] = Pack<T>::load(from);
      }
    };
    load(0, out[0]);

    const bool turned = head < queries + source.run_keys && static_cast<int>(channel) < source.width;
    if (!__any_sync(kFullWarp, turned)) return;
    const float* angles = (of_queries ? source.query_angles : source.key_angles) + (turned ? channel : 0);
    if constexpr (kFarPartners) {
      if (!turned) return;
      const int distance = static_cast<int>(channel) < source.width / 2 ? source.width / 2 : -source.width / 2;
      Patch<T> partners;
      load(distance, partners);
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        const float* own_angles = angles + int64_t{tokens[i].angles_row} * source.width;
        out[0][i] = turn_back_with(source, out[0][i], partners[i], own_angles, distance);
      }
    } else {
      // There are registers for the angles of two rows only.
#pragma unroll
      for (int i = kPatchRows / 2; i < kPatchRows; ++i) {
        asm volatile("prefetch.global.L1 [%0];" ::"l"(angles + int64_t{tokens[i].angles_row} * source.width));
      }
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        const auto own_angles = Pack<float>::load(angles + int64_t{tokens[i].angles_row} * source.width);
        const Pack<T> result = turn_back(source, out[0][i], own_angles, channel);
        if (turned) out[0][i] = result;
      }
    }
  }

 private:
  template <class T>
  static __device__ __forceinline__ void load_sums(const AttentionGradientSource& source,
                                                   const TokenPlace (&tokens)[kPatchRows], unsigned head,
                                                   unsigned channel, Patch<T>& dq) {
    DqRun runs[kPatchRows];
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) runs[i] = DqRun::load(source, max(tokens[i].query, 0), head, channel);
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) dq[i] = runs[i].rounded<T>(source);
  }

  // The special function unit is good to 2^-21 from -pi to pi. Two fused steps bring an angle there, with an error that
  // stays below 2^-20 up to angles of 2^28.
  static __device__ __forceinline__ float reduced(float angle) {
    constexpr float kTurn = 6.2831854820251465F, kRestOfTurn = -1.7484555314695172e-7F;
    const float turns = rintf(angle * (1 / kTurn));
    return fmaf(turns, -kRestOfTurn, fmaf(turns, -kTurn, angle));
  }

  // For a partner that lies `distance` channels further on.
  template <class T>
  static __device__ __forceinline__ Pack<T> turn_back_with(const AttentionGradientSource& source, const Pack<T>& x,
                                                           const Pack<T>& partner, const float* angles, int distance) {
    const auto own_angles = Pack<float>::load(angles), partner_angles = Pack<float>::load(angles + distance);
    const float partner_scale = distance > 0 ? source.rope_scale : -source.rope_scale;
    float y[kPack];
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      y[j] = x[j] * source.rope_scale * __cosf(reduced(own_angles[j])) +
             partner[j] * partner_scale * __sinf(reduced(partner_angles[j]));
    }
    return Pack<T>::round(y);
  }

  // The whole warp calls this.
  template <class T>
  static __device__ __forceinline__ Pack<T> turn_back(const AttentionGradientSource& source, const Pack<T>& x,
                                                      const Pack<float>& angles, unsigned channel) {
    float y[kPack], terms[kPack];
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      const float angle = reduced(angles[j]), scaled = x[j] * source.rope_scale;
      y[j] = scaled * __cosf(angle);
      terms[j] = scaled * __sinf(angle);
    }
    if (source.rope_interleaved) {
#pragma unroll
      for (int j = 0; j < kPack; ++j) y[j] += j % 2 == 0 ? terms[j + 1] : -terms[j - 1];
    } else {
      const int half = source.width / 2, sign = static_cast<int>(channel) < half ? 1 : -1;
      const int partner = static_cast<int>(threadIdx.x) + sign * (half / kPack);
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        y[j] = fmaf(__shfl_sync(kFullWarp, terms[j], partner), static_cast<float>(sign), y[j]);
      }
    }
    return Pack<T>::round(y);
  }
};

// The same for partners beyond a shuffle's reach. It loads them, which takes more registers.
struct FarAttentionGradientProducer : AttentionGradientProducer {
  static bool is_needed(const AttentionGradientShape& shape) { return shape.width > 128 && !shape.rope_interleaved; }

  template <class T>
  static __device__ __forceinline__ void compute(const SourceArgs& args, const Place& place, Patch<T>* out) {
    AttentionGradientProducer::compute<T, true>(args, place, out);
  }
};

// Whether a producer holds more than one patch at a time.
template <class Make>
inline constexpr bool kHoldsPatches = Make::kParts > 1 || std::is_same_v<Make, FarAttentionGradientProducer>;

}  // namespace octavo
