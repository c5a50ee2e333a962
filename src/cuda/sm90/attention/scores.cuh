// What turns the products of a pair of tiles into scores: masks, soft-capping, biases and ALiBi; and dropout.
//
// A thread holds kCount products of two own rows, in wgmma's layout. All variants but the general ones
// leave the scale to their exponentials. Those branch on what the problem asks for.
#pragma once

#include "cuda/sm90/attention/heads.cuh"
#include "cuda/sm90/attention/tile_scheduler.cuh"

namespace octavo::sm90::attention {

inline constexpr float kLog2E = 1.44269504089F, kLn2 = 0.69314718056F;

__device__ __forceinline__ float power_of_two(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

template <ScoreVariant kVariant>
struct VariantTraits {
  static constexpr bool kGeneral = is_general(kVariant), kMayDrop = kVariant != ScoreVariant::kPlain;
  static constexpr bool kStagesBias = kVariant == ScoreVariant::kStagedBias;

  static __device__ __forceinline__ bool drops(const TiledInputs& args) {
    return kGeneral ? args.dropout.seed != nullptr : kMayDrop;
  }
};

// What the producer tells the consumers about the tile that it has loaded into a stage.
struct Step {
  enum : unsigned { kPartial = 1, kLast = 2, kEnd = 4 };  // of its work, and of all work
  unsigned flags;
  int first;  // of the other side's rows
  int head;   // of the queries
  float slope;
  ScoreDropout dropout;

  template <class C>
  __device__ __forceinline__ void set_head(const TiledInputs& args, int sequence, int query_head) {
    head = query_head;
    if constexpr (C::kGeneral && !C::kStagesBias) slope = args.slope(sequence, query_head);
    if (C::drops(args)) dropout = args.dropout.of_head(sequence, query_head);
  }
};

// A flag for each of a thread's accumulators, at the bit of its column.
template <int kCount>
struct Flags {
  static constexpr int kWords = kCount / 16;
  uint32_t words[2][kWords];

  __device__ __forceinline__ bool has(int i) const {
    return (words[row_of_accumulator(i)][i / 16] >> column_of_accumulator(i % 16) & 1U) != 0;
  }

  // Clears the 16-bit values that lack their flag. prmt spreads the top bit of a byte over the bytes that ask for it.
  __device__ __forceinline__ void select(uint32_t (&pairs)[kCount / 2]) const {
#pragma unroll
    for (int i = 0; i < kCount / 2; ++i) {
      const uint32_t word = words[i % 2][i / 8], byte = i / 2 % 4;
      uint32_t mask;
      asm("prmt.b32 %0, %1, %2, %3;" : "=r"(mask) : "r"(word << 7U), "r"(word << 6U), "r"(0xCC88U + 0x1111U * byte));
      pairs[i] &= mask;
    }
  }
};

// The same in one register, since a thread's columns take two of every eight bits.
template <int kCount>
class PackedFlags {
 public:
  explicit __device__ __forceinline__ PackedFlags(const Flags<kCount>& flags) {
    static_assert(Flags<kCount>::kWords <= 2);
#pragma unroll
    for (int i = 0; i < 2 * Flags<kCount>::kWords; ++i) word_ |= (flags.words[i % 2][i / 2] & 0x03030303U) << 2 * i;
    asm("" : "+r"(word_));  // or the compiler would keep the four
  }

  __device__ __forceinline__ bool has(int i) const {
    return (word_ >> (column_of_accumulator(i % 16) + 2 * (i / 16 * 2 + row_of_accumulator(i))) & 1U) != 0;
  }

 private:
  uint32_t word_ = 0;
};

// A thread's view of the scores of one step.
template <class C, int kCount>
struct Scores {
  const TiledInputs& args;
  const OwnTile& work;
  const Step& step;
  int row, column;         // where the thread's first row, and its warpgroup's first column, lie in the two tiles
  uint32_t bias_tile = 0;  // its address, if the bias is staged

  __device__ __forceinline__ int own(int r) const { return work.first + row + 8 * r; }
  __device__ __forceinline__ int first_other() const { return step.first + column + thread_column(); }

  __device__ __forceinline__ Flags<kCount> visible() const {
    Flags<kCount> flags;
    const int other = first_other();
    // All bits from number `count` on, for any count.
    auto from = [](int count) { return __funnelshift_lc(0U, ~0U, max(count, 0)); };
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int begin = own(r) + work.low - other;
      const int end = own(r) < work.own.length ? min(own(r) + work.high + 1, work.other.length) - other : 0;
#pragma unroll
      for (int w = 0; w < flags.kWords; ++w) flags.words[r][w] = from(begin - 32 * w) & ~from(end - 32 * w);
    }
    if (args.bits.hidden != nullptr) apply_mask(flags);
    return flags;
  }

  // Places past the mask read its edge, which also broadcasts an axis of size 1.
  __device__ __forceinline__ void apply_mask(Flags<kCount>& flags) const {
    const MaskBits& bits = args.bits;
    const int other = first_other() + (args.mask.by_token ? work.other.start : 0), words = bits.words();
    const uint32_t* matrix = bits.hidden + bits.matrix(work.sequence, step.head) * bits.own * words;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const uint32_t* line =
          matrix + int64_t{min(own(r) + (args.mask.by_token ? work.own.start : 0), bits.own - 1)} * words;
      uint32_t low = __ldg(line + min(other / 32, words - 1));
#pragma unroll
      for (int w = 0; w < flags.kWords; ++w) {
        const uint32_t high = __ldg(line + min(other / 32 + w + 1, words - 1));
        flags.words[r][w] &= ~__funnelshift_r(low, high, other);
        low = high;
      }
    }
  }

  // Those that dropout keeps. Both first rows of a draw have the bit of 8 clear.
  __device__ __forceinline__ Flags<kCount> kept() const {
    Flags<kCount> flags{};
    const ScoreDropout dropout = step.dropout;
    const uint32_t own_row = own(0), first = first_other(), threshold = args.dropout.threshold;
#pragma unroll
    for (int pair = 0; pair < kCount / 4; ++pair) {
      const int along = pair / 2 * 16 + pair % 2;
      const auto draw = C::kOwnsKeys ? dropout.draw(first + along, own_row) : dropout.draw(own_row, first + along);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        const bool later_own = i % 2 != 0, later_other = i / 2 != 0;
        const uint32_t bits = C::kOwnsKeys ? draw.bits(later_other, later_own) : draw.bits(later_own, later_other);
        if (bits >= threshold) flags.words[i % 2][along / 32] |= 1U << (along % 32 + i / 2 * 8);
      }
    }
    return flags;
  }

  static constexpr int kChunk = 8;

  // Turns the kChunk products from number `first` on into scores, and gives the derivative of their cap.
  __device__ __forceinline__ void finish(float* products, int first, float (&derivatives)[kChunk]) const {
    const AttentionProblem& p = args.problem;
    float* s = products + first;
    if (!C::kStagesBias && p.softcap != 0) {
      const float steepness = 2 * kLog2E * args.scale_over_cap;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        // tanh.approx would be off by 2^-11 of the score, which is more than rounding its probability.
        const float tanh = 1 - __fdividef(2, 1 + power_of_two(s[i] * steepness));
        s[i] = tanh * p.softcap;
        derivatives[i] = fmaxf(fmaf(-tanh, tanh, 1), 0);  // finite for a hidden NaN
      }
    } else {
#pragma unroll
      for (int i = 0; i < kChunk; ++i) s[i] = __fmul_rn(s[i], p.scale), derivatives[i] = 1;
    }
    if constexpr (C::kStagesBias) {
      add_staged_bias(s, first);
    } else {
      if (p.alibi) add_alibi(s, first);
      if (p.biased) add_bias(s, first);
    }
  }

  __device__ __forceinline__ void add_alibi(float* s, int first) const {
    const int diagonal = args.problem.bottom_right ? work.other.length - work.own.length : 0;
    const auto distance = static_cast<float>(first_other() - own(0) - diagonal);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const auto further = static_cast<float>(column_of_accumulator(first + i) - 8 * row_of_accumulator(i));
      s[i] = fmaf(-step.slope, fabsf(distance + further), s[i]);
    }
  }

  // A chunk is four matrices of ldmatrix. The tile's rows are queries in both passes.
  __device__ __forceinline__ void add_staged_bias(float* s, int first) const {
    const unsigned lane = threadIdx.x % 32, own = row - row_in_warp() + lane / 8 % 2 * 8;
    const unsigned other = column + column_of_accumulator(first) + lane / 16 * 8;
    const unsigned query = (C::kOwnsKeys ? other : own) + lane % 8, key = C::kOwnsKeys ? own : other;
    const uint32_t from =
        bias_tile + key / kBoxColumns * (C::kQueries * kRowBytes) + swizzled_offset(query, key % kBoxColumns / kPack);
    uint32_t pairs[kChunk / 2];
    C::kOwnsKeys ? ldmatrix_x4_trans(from, pairs) : ldmatrix_x4(from, pairs);
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const float bias = Pack<typename C::T>::decode(i % 2 == 0 ? pairs[i / 2] : pairs[i / 2] >> 16U);
      s[i] = with_bias(s[i], bias);
    }
  }

  // Rows past the end of a sequence read its last one. The addresses are worked out anew for each chunk, since there
  // are no registers to keep them.
  __device__ __forceinline__ void add_bias(float* s, int first) const {
    const AttentionProblem& p = args.problem;
    const bool wide = p.bias_dtype == DType::kFloat32;
    const int bytes = wide ? 4 : 2, stride = bytes * static_cast<int>(C::kOwnsKeys ? p.bias.query : p.bias.key);
    const int other = opaque(first_other()), last = work.other.length - 1;
    uint32_t words[kChunk];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t start =
          p.bias.at(opaque(work.sequence), opaque(step.head), 0, 0) +
          min(opaque(own(0)) + 8 * r, work.own.length - 1) * (C::kOwnsKeys ? p.bias.key : p.bias.query);
      const char* line = static_cast<const char*>(args.bias) + start * bytes;
#pragma unroll
      for (int i = 0; i < kChunk; ++i) {
        if (row_of_accumulator(i) != r) continue;
        const char* at = line + int64_t{min(other + column_of_accumulator(first + i), last)} * stride;
        words[i] = wide ? __ldg(reinterpret_cast<const uint32_t*>(at)) : __ldg(reinterpret_cast<const uint16_t*>(at));
      }
    }
#pragma unroll
    for (int i = 0; i < kChunk; ++i) {
      const bool half = p.bias_dtype == DType::kFloat16;
      const float bias = half ? Pack<__half>::decode(words[i]) : from_bits(words[i] << (32 - 8 * bytes));
      s[i] = with_bias(s[i], bias);
    }
  }

  // Not fused, so that every kernel gets the same scores, however large the bias.
  __device__ __forceinline__ float with_bias(float score, float bias) const {
    return bias == -kInfinity ? bias : __fadd_rn(score, __fmul_rn(bias, args.problem.bias_scale));
  }

  // Hides from the compiler that it has seen this value before.
  static __device__ __forceinline__ int opaque(int value) {
    asm volatile("" : "+r"(value));
    return value;
  }
};

}  // namespace octavo::sm90::attention
