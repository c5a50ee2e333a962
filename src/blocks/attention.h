// Multi-head self attention: proj(attention(rope(qkv(norm(x))))).
// Inputs: those of the projection qkv and of the linear layer proj, and optionally query_angles and key_angles.
// Options: heads, groups, head_size, interleaved, rope_interleaved, and those of read_attention().
#pragma once

#include <optional>

#include "blocks/branch.h"
#include "ops/attention.h"

namespace octavo {

// From the options softmax_scale, window_left, window_right, bottom_right, attention_dropout and deterministic.
AttentionSpec read_attention(Call& call);

// The order of a tensor's first two axes, from the option `layout`: sbhd or bshd.
struct TokenOrder {
  explicit TokenOrder(Options& options);
  // The view whose first two axes are batch and sequence.
  [[nodiscard]] Tensor batch_first(const Tensor& tensor) const { return sequence_first ? tensor.swap_axes(0, 1) : tensor; }

  bool sequence_first;
};

class SelfAttention {
 public:
  SelfAttention(Call& call, const Shape& shape);

  Tensor forward(const Tensor& x, const Residual& residual = {});
  [[nodiscard]] const Tensor& normed() const { return qkv_.normed(); }
  Tensor backward(const Tensor& dy, const Bypass& bypass);

 private:
  // A [tokens, features] matrix as [batch, sequence, features].
  [[nodiscard]] Tensor by_position(const Tensor& matrix) const;
  [[nodiscard]] Tensor by_head(const Tensor& matrix) const;
  // Views of a packed matrix, each [batch, sequence, groups, heads per group, size].
  [[nodiscard]] Heads unpack(const Tensor& packed) const;
  Heads separate_heads();
  void repack(const Heads& packed, const Heads& separate, octavo_pass pass);

  Call& call_;
  Builder& builder_;
  Shape shape_;
  TokenOrder order_;
  int64_t heads_, groups_, head_size_;
  bool interleaved_, rope_interleaved_;
  Projection qkv_;
  Linear proj_;
  Tensor query_angles_, key_angles_;
  bool repacks_ = false;
  Tensor context_, d_packed_;
  Heads d_heads_;
  Operand quantized_context_;
  std::optional<Attention> attention_;
};

}  // namespace octavo
