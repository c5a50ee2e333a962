// Attention: o = dropout(softmax(cap(q * k^T * scale) + terms, masked)) * v. No kernel holds a whole score matrix.
//
// AttentionInputs states once which keys a query sees and what is added to their scores. These kernels touch only
// the tokens of sequences; contracts/attention_rows.h has those that fill in the padding and account for sinks.
#pragma once

#include "contracts/attention_mask.h"
#include "contracts/sequences.h"

namespace octavo {

// Strides of [lines, positions, heads, size]; the last is 1. The first is 0 for packed sequences, which share a line.
struct HeadStrides {
  int64_t batch, position, head;

  [[nodiscard]] OCTAVO_PORTABLE int64_t at(int64_t b, int64_t s, int64_t h) const {
    return b * batch + s * position + h * head;
  }
};

// Query i sees the keys j with i + shift - left <= j <= i + shift + right.
struct Band {
  static constexpr int64_t kUnbounded = int64_t{1} << 50;
  int64_t left = kUnbounded, right = kUnbounded, shift = 0;

  [[nodiscard]] OCTAVO_PORTABLE bool is_bounded() const { return left != kUnbounded || right != kUnbounded; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t first_key(int64_t query) const { return query + shift - left; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t last_key(int64_t query) const { return query + shift + right; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t first_query(int64_t key) const { return key - shift - right; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t last_query(int64_t key) const { return key - shift + left; }
};

enum class Lengths : uint8_t { kFull, kPadded, kPacked };

struct AttentionProblem {
  DType dtype;
  Lengths lengths;
  int64_t batch, queries, keys;  // the sequences, and the positions in a line
  int64_t heads, groups, qk_size, v_size;
  float scale;
  float softcap;  // cap(s) = softcap * tanh(s / softcap); 0 leaves s as it is
  float dropout;
  Band band;               // its shift holds for full lengths
  bool bottom_right;       // the diagonal ends at a sequence's last key instead of starting at its first
  HeadStrides q, k, v, o;  // o's also serve its gradient
  HeadStrides dq, dk, dv;
  HeadStrides rows;  // of all that has one number per query and head
  bool biased, alibi;
  DType bias_dtype;
  float bias_scale;
  ScoreStrides bias;
  int64_t slope_batch_stride;
  int64_t query_tokens, key_tokens;  // only of a packed cuDNN graph: the most that all its sequences hold together

  [[nodiscard]] OCTAVO_PORTABLE bool is_packed() const { return lengths == Lengths::kPacked; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t group_of(int64_t head) const { return head / (heads / groups); }
  [[nodiscard]] OCTAVO_PORTABLE int64_t row_count() const { return (is_packed() ? 1 : batch) * heads * queries; }
};

// One entry of the batch. Queries and keys are numbered from its start.
struct Sequence {
  int64_t index;
  Span queries, keys;
  Band band;
};

struct AttentionInputs {
  AttentionProblem problem;
  const void* q;
  const void* k;
  const void* v;
  const Span* query_spans;  // both null for full lengths
  const Span* key_spans;
  Mask mask;
  const void* bias;     // or null
  const float* slopes;  // null for ALiBi's default slopes
  Dropout dropout;

  [[nodiscard]] OCTAVO_PORTABLE TokenMap query_map() const {
    return {query_spans, problem.batch, problem.queries, problem.is_packed()};
  }
  [[nodiscard]] OCTAVO_PORTABLE TokenMap key_map() const {
    return {key_spans, problem.batch, problem.keys, problem.is_packed()};
  }

  // A bad span has a negative length, so that every loop over it is empty.
  [[nodiscard]] OCTAVO_PORTABLE Sequence sequence(int64_t b) const {
    const Span queries = query_map().span(b), keys = key_map().span(b);
    const int64_t shift = problem.bottom_right ? int64_t{keys.length} - queries.length : 0;
    return {b, queries, keys, {problem.band.left, problem.band.right, shift}};
  }

  [[nodiscard]] OCTAVO_PORTABLE int64_t row(const Sequence& sequence, int64_t head, int64_t query) const {
    return problem.rows.at(sequence.index, sequence.queries.start + query, head);
  }

  // ALiBi's slopes fall geometrically over the largest power of two of heads, and other heads take the halfway steps.
  [[nodiscard]] OCTAVO_PORTABLE float slope(int64_t b, int64_t head) const {
    if (!problem.alibi) return 0;
    if (slopes != nullptr) return slopes[b * problem.slope_batch_stride + head];
    int64_t power = 1;
    while (2 * power <= problem.heads) power *= 2;
    const int64_t half_steps = head < power ? 2 * (head + 1) : 2 * (head - power) + 1;
    return exp2f(-4.0F * static_cast<float>(half_steps) / static_cast<float>(power));
  }

  [[nodiscard]] OCTAVO_PORTABLE bool has_terms() const {
    return mask.hidden != nullptr || problem.biased || problem.alibi;
  }

  [[nodiscard]] OCTAVO_PORTABLE int64_t mask_row(const Sequence& sequence, int64_t query) const {
    return mask.by_token ? sequence.queries.start + query : query;
  }
  [[nodiscard]] OCTAVO_PORTABLE int64_t mask_column(const Sequence& sequence, int64_t key) const {
    return mask.by_token ? sequence.keys.start + key : key;
  }

  // What is added to a scaled score; -Inf hides the key.
  [[nodiscard]] OCTAVO_PORTABLE float term(const Sequence& sequence, int64_t head, float slope, int64_t query,
                                           int64_t key) const {
    if (mask.hides(sequence.index, head, mask_row(sequence, query), mask_column(sequence, key))) return -kInfinity;
    const float linear = -slope * fabsf(static_cast<float>(query + sequence.band.shift - key));
    if (!problem.biased) return linear;
    const float value = load_element(problem.bias_dtype, bias, problem.bias.at(sequence.index, head, query, key));
    return value == -kInfinity ? value : value * problem.bias_scale + linear;
  }
};

// cap(score), for a softcap that may be 0.
OCTAVO_PORTABLE float capped(float score, float softcap) {
  return softcap != 0 ? softcap * tanhf(score / softcap) : score;
}

// Its derivative, from its result. That of a hidden score is 0.
OCTAVO_PORTABLE float cap_derivative(float capped_score, float softcap) {
  const float ratio = capped_score / softcap;
  return fmaxf(1 - ratio * ratio, 0);
}

// A hidden key stays hidden even if its score is NaN.
OCTAVO_PORTABLE float with_term(float score, float term) {
  return term == -kInfinity || score == -kInfinity ? -kInfinity : score + term;
}

// Beside a bias such as -1e9, lse = maximum + log(sum) loses its second term, and exp(score - lse) is then no
// probability. Times this it is one again.
OCTAVO_PORTABLE float lse_correction(float lse, float maximum, float sum) {
  return sum > 0 ? expf(lse - maximum) / sum : 1.0F;
}

struct AttentionArgs : AttentionInputs {
  void* o;
  float* lse;          // each row's log-sum-exp; -Inf for a row that sees no key, whose output is zero
  float* maxima;       // each row's largest score, or null
  float* corrections;  // each row's lse_correction(), or null
};

// With p = exp(score - lse) and m the dropout factors, a score's gradient is p * (m * d_o * v^T - delta). That of
// the product has the further factor cap'(s) = 1 - (cap(s) / softcap)^2.
struct GradientInputs : AttentionInputs {
  const void* d_o;
  const float* lse;
  const float* deltas;
};

struct AttentionBackwardArgs : GradientInputs {
  void* dq;
  void* dk;
  void* dv;
};

// The scores' gradient times bias_scale, summed in a fixed order over the batch or the heads if the bias has only one.
struct BiasGradientArgs : GradientInputs {
  int64_t bias_batch, bias_heads;
  ScoreStrides strides;  // of [bias_batch, bias_heads, queries, keys], all of which is written
  float* d_bias;

  // Calls visit(sequence, head) for all that share this part of the bias.
  template <class Visit>
  OCTAVO_PORTABLE void for_each_sharer(int64_t own_b, int64_t own_head, const Visit& visit) const {
    for (int64_t b = own_b; b < problem.batch; b += bias_batch) {
      for (int64_t head = own_head; head < problem.heads; head += bias_heads) visit(sequence(b), head);
    }
  }
};

void run(Cpu, const AttentionArgs& args);
void run(Cuda, const AttentionArgs& args);
void run(Cpu, const AttentionBackwardArgs& args);
void run(Cuda, const AttentionBackwardArgs& args);
void run(Cpu, const BiasGradientArgs& args);
void run(Cuda, const BiasGradientArgs& args);

}  // namespace octavo
