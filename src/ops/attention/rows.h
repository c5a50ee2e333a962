// Layouts, copies and padding of tensors of heads, which are [lines, positions, heads, size].
#pragma once

#include "contracts/attention_rows.h"
#include "ops/attention/spec.h"

namespace octavo {

HeadStrides strides_of(const Tensor& heads, bool packed);
// Whether no heads overlap and all start at multiples of 16 bytes.
bool is_aligned(const Tensor& heads);

// New tensors with the same strides. Those that share a buffer share the new one.
Tensor laid_out_like(Builder& builder, const Tensor& heads);
Heads laid_out_like(Builder& builder, const Heads& heads);

struct HeadCopy {
  Tensor from, to;      // nothing is done if they are the same
  Sequences sequences;  // if it has spans, other tokens become `padding`
  AttentionMask mask;   // if it is per key, so do the tokens that it hides
  float padding = 0;
  bool keeps_finite = false;  // only their Inf and NaN do
};

// Up to three in one launch.
void copy_heads(Builder& builder, std::initializer_list<HeadCopy> copies);

// Fills the padding of `own`, and its sequences that are empty in `other`, in up to three tensors, each with its value.
void fill_padding(Builder& builder, const Sequences& own, const Sequences& other,
                  std::initializer_list<std::pair<Tensor, float>> parts);
// Likewise for q, k and v, or their gradients.
void fill_padding_with_zeros(Builder& builder, const AttentionSpec& spec, const Heads& heads);

}  // namespace octavo
