// What an attention is asked to do.
#pragma once

#include <optional>

#include "ops/attention/mask.h"
#include "ops/attention/sequences.h"

namespace octavo {

struct AttentionSpec {
  Sequences queries, keys;        // both have spans, or neither
  std::optional<float> scale;     // by default 1 / sqrt(query size)
  float product_scale = 1;        // a further factor on q * k^T alone
  float softcap = 0;              // as in AttentionProblem
  int64_t left = -1, right = -1;  // the window around the diagonal; -1 is unbounded, and causal is right = 0
  bool bottom_right = false;      // the diagonal ends at the last key instead of starting at the first
  AttentionMask mask;
  Tensor bias;  // [batch, heads, queries, keys], where any size may be 1; or absent
  bool bias_before_scale = false;
  bool alibi = false;
  Tensor slopes;  // dense FP32 [heads] or [batch, heads]; absent for the default
  bool sink = false;
  Tensor sinks;  // dense FP32 [heads]; absent for zeros
  bool max_logits = false;
  DropoutSite dropout;
  bool deterministic = false;
  bool fp8 = false;  // q, k and v are cast to E4M3, and kept so; the backward pass works on their decoded values
  bool varying_lengths = false;  // later calls may have other lengths, which should not each build a cuDNN graph
  bool differentiable = true;    // false spares the planning of a fast backward pass
  bool zeroed_padding = false;   // q, k and v are known to hold zeros in their padding
  bool takes_dq_sums = false;    // the caller can do without dq, if it gets DqSums

  [[nodiscard]] bool has_same_lengths() const { return queries.spans.buffer == keys.spans.buffer; }
};

// Each is [lines, positions, heads, size] with a dense last axis.
struct Heads {
  Tensor q, k, v;
};

}  // namespace octavo
