// The light kernels around attention. They are the same whichever implementation does the heavy work.
// Those with items() and apply() are written once, as in contracts/sequences.h.
#pragma once

#include "contracts/attention.h"

namespace octavo {

// The log-sum-exp of padding. It gives every key and sink a weight of zero, and stays finite in any base.
inline constexpr float kPaddingLse = 1e30F;

// Fills the tokens that attention leaves out: padding, and sequences whose other side is empty. Bad spans give NaN.
struct FillPaddingArgs {
  static constexpr int kParts = 3;
  struct Part {
    void* data;  // null for an unused part
    DType dtype;
    HeadStrides strides;
    int64_t heads, size;
    float value;
  };

  TokenMap map;
  const Span* other_spans;
  Part parts[kParts];

  [[nodiscard]] OCTAVO_PORTABLE int64_t items() const { return map.tokens(); }
  OCTAVO_PORTABLE void apply(int64_t token, int lane, int lanes) const {
    const TokenMap::Place place = map.locate(token);
    const Span other = other_spans[place.sequence];
    if (place.index >= 0 && other.length > 0) return;
    const bool bad = other.is_bad() || map.span(place.sequence).is_bad();
    for (const Part& part : parts) {
      if (part.data == nullptr) continue;
      for (int64_t head = 0; head < part.heads; ++head) {
        const int64_t first = part.strides.at(token / map.length, token % map.length, head);
        for (int64_t c = lane; c < part.size; c += lanes) {
          store_element(part.dtype, part.data, first + c, bad ? kNotANumber : part.value);
        }
      }
    }
  }
};

// Copies tensors of heads into other strides. Padding, and keys that a per-key mask hides, get a value of their own:
// tensor cores multiply whole tiles, where a weight of zero does not stop a NaN.
struct CopyHeadsArgs {
  static constexpr int kParts = 3, kChunkBytes = 16;
  struct Part {
    TokenMap map;  // of no tokens for an unused part
    Mask mask;
    DType dtype;
    const void* from;
    void* to;
    HeadStrides from_strides, to_strides;
    int64_t heads, size;
    float padding;
    bool keeps_finite;  // only Inf and NaN are replaced by `padding`
    bool in_chunks;     // every head is whole, aligned chunks, and `padding` is 0

    [[nodiscard]] OCTAVO_PORTABLE bool is_kept(int64_t token) const {
      const TokenMap::Place place = map.locate(token);
      return place.index >= 0 && !mask.hides(place.sequence, 0, 0, mask.by_token ? token : place.index);
    }

    OCTAVO_PORTABLE void copy_token(int64_t token, int lane, int lanes) const {
      struct alignas(kChunkBytes) Chunk {
        uint32_t words[4];
      };
      const bool kept = is_kept(token);
      const int64_t line = token / map.length, position = token % map.length, bytes = size_of(dtype);
      const bool by_chunks = in_chunks && (kept || !keeps_finite);
      const int64_t step = by_chunks ? kChunkBytes / bytes : 1;
      const auto per_head = static_cast<uint32_t>(size / step), count = static_cast<uint32_t>(heads) * per_head;
      for (uint32_t index = lane; index < count; index += lanes) {
        const int64_t head = index / per_head, channel = index % per_head * step;
        const int64_t source = from_strides.at(line, position, head) + channel;
        const int64_t target = to_strides.at(line, position, head) + channel;
        if (by_chunks) {
          const auto* chunk = reinterpret_cast<const Chunk*>(static_cast<const char*>(from) + source * bytes);
          Chunk values{};
          if (kept) values = *chunk;
          *reinterpret_cast<Chunk*>(static_cast<char*>(to) + target * bytes) = values;
        } else {
          const float value = kept || keeps_finite ? load_element(dtype, from, source) : padding;
          store_element(dtype, to, target, kept || fabsf(value) <= kLargestFloat ? value : padding);
        }
      }
    }
  };

  Part parts[kParts];

  [[nodiscard]] OCTAVO_PORTABLE int64_t items() const {
    int64_t tokens = 0;
    for (const Part& part : parts) tokens += part.map.tokens();
    return tokens;
  }
  OCTAVO_PORTABLE void apply(int64_t token, int lane, int lanes) const {
    const Part* part = parts;
    for (; token >= part->map.tokens(); ++part) token -= part->map.tokens();
    part->copy_token(token, lane, lanes);
  }
};

// Where row `row` of lines * heads * queries, in that order, lies.
OCTAVO_PORTABLE int64_t place_of_row(const AttentionProblem& problem, const HeadStrides& strides, int64_t row) {
  const int64_t head = row / problem.queries;
  return strides.at(head / problem.heads, row % problem.queries, head % problem.heads);
}

// A sink is a key with a fixed score and a value of zero. It joins after the fact: lse' = log(e^lse + e^sink) and
// o' = o * e^(lse - lse'). The usual backward pass on o' and lse' then gives the right dq, dk and dv.
struct SinkArgs {
  AttentionProblem problem;
  const float* sinks;  // [heads], or null for zeros
  const float* lse;
  float* joint_lse;
  void* o;

  [[nodiscard]] OCTAVO_PORTABLE int64_t items() const { return problem.row_count(); }
  OCTAVO_PORTABLE void apply(int64_t row, int lane, int lanes) const {
    const int64_t at = place_of_row(problem, problem.rows, row), first = place_of_row(problem, problem.o, row);
    const float sink = sinks != nullptr ? sinks[row / problem.queries % problem.heads] : 0.0F;
    const float shift = greater(greater(lse[at], sink), -kLargestFloat);
    const float keys = exponential(lse[at] - shift), total = keys + exponential(sink - shift);
    if (lane == 0) joint_lse[at] = shift + logf(total);
    const float factor = total == 0 ? 0.0F : keys / total;
    for (int64_t c = first + lane; c < first + problem.v_size; c += lanes) {
      store_element(problem.dtype, o, c, load_element(problem.dtype, o, c) * factor);
    }
  }
};

// Every gradient is linear in a row's probabilities as it is in the row's d_o. So the backward pass may take
// exp(score - lse) as it is, if d_o is multiplied by the row's lse_correction().
struct CorrectGradientArgs {
  AttentionProblem problem;
  const float* lse;
  const float* corrections;
  const void* d_o;
  void* corrected;

  [[nodiscard]] OCTAVO_PORTABLE float factor(int64_t at) const {
    return lse[at] == kPaddingLse || lse[at] == -kInfinity ? 1 : corrections[at];
  }

  [[nodiscard]] OCTAVO_PORTABLE int64_t items() const { return problem.row_count(); }
  OCTAVO_PORTABLE void apply(int64_t row, int lane, int lanes) const {
    const int64_t first = place_of_row(problem, problem.o, row);
    const float of_row = factor(place_of_row(problem, problem.rows, row));
    for (int64_t c = first + lane; c < first + problem.v_size; c += lanes) {
      const float value = load_element(problem.dtype, d_o, c);
      store_element(problem.dtype, corrected, c, value == 0 ? value : value * of_row);
    }
  }
};

// Finds the lines, which must be full, that have a row whose lse is huge or not finite. They get their whole spans and
// the others empty ones. Every row's correction becomes 1.
struct FindHugeScoresArgs {
  static constexpr float kHugeLse = 1 << 14;  // below it, its rounding changes a probability by less than 0.05%

  AttentionProblem problem;
  const float* lse;
  float* corrections;  // or null
  Span* queries;
  Span* keys;
};

// deltas = the sum of d_o * o over each row.
struct DeltasArgs {
  AttentionProblem problem;
  const void* o;
  const void* d_o;
  float* deltas;
};

// One number for each head, from its rows in a fixed order: the largest of `values`, or if there are sinks their
// gradient, -sum(e^(sink - lse) * values) for values that are deltas.
struct PerHeadArgs {
  AttentionProblem problem;
  const float* values;
  const float* sinks;
  const float* lse;
  float* results;

  [[nodiscard]] OCTAVO_PORTABLE int64_t count() const { return problem.row_count() / problem.heads; }
  [[nodiscard]] OCTAVO_PORTABLE float neutral() const { return sinks != nullptr ? 0.0F : -kInfinity; }
  [[nodiscard]] OCTAVO_PORTABLE float term(int64_t head, int64_t token) const {
    const int64_t at = problem.rows.at(token / problem.queries, token % problem.queries, head);
    if (sinks == nullptr) return values[at];
    const float weight = exponential(sinks[head] - greater(lse[at], -kLargestFloat));
    return weight == 0 ? 0.0F : -weight * values[at];  // padding has no weight, whatever its gradient holds
  }
  // NaN wins the maximum.
  template <class T>
  [[nodiscard]] OCTAVO_PORTABLE T combine(T a, T b) const {
    return sinks != nullptr ? a + b : (a != a || a > b ? a : b);  // NOLINT(misc-redundant-expression)
  }
};

void run(Cpu, const CopyHeadsArgs& args);
void run(Cuda, const CopyHeadsArgs& args);
void run(Cpu, const FillPaddingArgs& args);
void run(Cuda, const FillPaddingArgs& args);
void run(Cpu, const SinkArgs& args);
void run(Cuda, const SinkArgs& args);
void run(Cpu, const CorrectGradientArgs& args);
void run(Cuda, const CorrectGradientArgs& args);
void run(Cuda, const FindHugeScoresArgs& args);
void run(Cpu, const DeltasArgs& args);
void run(Cuda, const DeltasArgs& args);
void run(Cpu, const PerHeadArgs& args);
void run(Cuda, const PerHeadArgs& args);

}  // namespace octavo
