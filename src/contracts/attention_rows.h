// The light kernels around attention. They are the same whether cuDNN or Octavo's own kernel does the heavy work.
// Those with items() and apply() are written once, as in kernels/sequences.h.
#pragma once

#include "kernels/attention.h"

namespace octavo {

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

// Turns spans into cuDNN's lengths and offsets, for a graph whose batch may be larger.
//
// cuDNN gives NaN for a sequence that is empty on one side only. A packed one is therefore emptied on both, and a
// padded one gets a token on both; FillPaddingArgs overwrites what comes of it.
struct CudnnSequencesArgs {
  AttentionProblem problem;
  int64_t graph_batch;
  const Span* query_spans;
  const Span* key_spans;
  CudnnSequences<int32_t, int64_t> sequences;

  [[nodiscard]] OCTAVO_PORTABLE int64_t items() const { return graph_batch + 1; }
  OCTAVO_PORTABLE void apply(int64_t b, int lane, int /*lanes*/) const {
    if (lane != 0) return;
    const bool real = b < problem.batch;
    const int64_t line = real ? b : problem.batch - 1;
    const Span queries = TokenMap{query_spans, problem.batch, problem.queries, false}.span(line);
    const Span keys = TokenMap{key_spans, problem.batch, problem.keys, false}.span(line);
    const bool packed = problem.is_packed() || problem.as_packed;
    const bool works = real && queries.length > 0 && keys.length > 0;
    const int32_t idle = packed ? 0 : 1;
    sequences.lengths[0][b] = works ? queries.length : idle;
    sequences.lengths[1][b] = works ? keys.length : idle;
    if (!packed) return;
    const int64_t query = queries.start + (real ? 0 : greater(queries.length, 0));
    const int64_t key = keys.start + (real ? 0 : greater(keys.length, 0));
    sequences.offsets[0][b] = problem.q.at(line, query, 0);
    sequences.offsets[1][b] = problem.k.at(line, key, 0);
    sequences.offsets[2][b] = problem.v.at(line, key, 0);
    sequences.offsets[3][b] = problem.o.at(line, query, 0);
    sequences.offsets[4][b] = problem.rows.at(line, query, 0);
  }
};

void run(Cpu, const FillPaddingArgs& args);
void run(Cuda, const FillPaddingArgs& args);
void run(Cpu, const SinkArgs& args);
void run(Cuda, const SinkArgs& args);
void run(Cpu, const DeltasArgs& args);
void run(Cuda, const DeltasArgs& args);
void run(Cpu, const PerHeadArgs& args);
void run(Cuda, const PerHeadArgs& args);
void run(Cuda, const CudnnSequencesArgs& args);

}  // namespace octavo
