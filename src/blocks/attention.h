// Multi-head attention: proj(attention(q, k, v)), with rotary embeddings and a norm on each head of q and k.
//
// Self attention takes q, k and v from the projection qkv of x. Cross attention takes q from the projection query of
// x, and k and v from the projection key_value of the input encoder_output.
// Further inputs: the linear layer proj, and optionally query_angles, key_angles and the norms q_norm and k_norm.
// Options: heads, groups, head_size, interleaved, rope_interleaved, qk_l2_eps, qk_norm_before_rope.
// Every name but encoder_output has the block's as a prefix. read_attention() takes more.
// With the inputs of read_cache(), self attention runs over a KV cache and has no backward pass.
#pragma once

#include <optional>

#include "blocks/attention_spec.h"
#include "blocks/branch.h"
#include "blocks/context_parallel.h"

namespace octavo {

// The norm of each head of queries or keys: one with parameters, or division by the head's length.
class HeadNorm {
 public:
  HeadNorm(Call& call, const std::string& block, const std::string& name);

  explicit operator bool() const { return norm_ || l2_eps_; }
  // Whether the result is sqrt(size) times too large, which attention's scale makes up for.
  [[nodiscard]] bool is_l2() const { return l2_eps_.has_value(); }
  // These take and give matrices with a row for each head.
  Tensor forward(const Tensor& x);
  Tensor backward(const Tensor& dy);

 private:
  Builder& builder_;
  std::optional<Norm> norm_;
  std::optional<double> l2_eps_;
  Source l2_source_;
};

class MultiheadAttention {
 public:
  enum class Kind : uint8_t { kSelf, kCross };

  MultiheadAttention(Call& call, std::string name, const Shape& shape, Kind kind);

  Tensor forward(const Tensor& x, const Residual& residual = {});
  [[nodiscard]] const Tensor& normed() const { return first_.normed(); }
  Tensor backward(const Tensor& dy, const Bypass& bypass);

  [[nodiscard]] const TokenOrder& order() const { return order_; }
  [[nodiscard]] const Sequences& sequences() const { return spec_.queries; }

 private:
  // What the projections give. In self attention both are one matrix.
  struct Projected {
    Tensor q, kv;
  };

  void read_angles();
  // Heads here are [lines, positions, groups, heads per group, size].
  [[nodiscard]] Heads unpack(const Projected& projected) const;
  // Those of a dense tensor of queries or keys alone, and that tensor with a row for each head.
  [[nodiscard]] Tensor as_heads(const Tensor& dense, bool of_keys) const;
  [[nodiscard]] Tensor as_rows(const Tensor& heads) const;
  Tensor new_heads(bool of_keys);
  // Copies q, k and v, or the first two if `to.v` is `from.v`, and turns q and k on the way if `turn`.
  void move(const Heads& from, const Heads& to, bool turn, octavo_pass pass);
  // The norms, and the rotation if it follows them.
  Heads normalize(const Heads& heads);
  Heads normalize_backward(Heads gradients);
  Heads turned(const Heads& heads, octavo_pass pass);
  // Each fills context_.
  void attend(const Projected& projected);
  void attend_over_cache(Heads heads);

  Call& call_;
  Builder& builder_;
  std::string name_;
  TokenOrder order_;
  Tensor memory_;  // encoder_output; absent in self attention
  Shape query_tokens_, key_tokens_;
  int64_t heads_, groups_, head_size_;
  bool interleaved_, rope_interleaved_, cached_;
  ContextParallel spread_{call_};
  AttentionSpec spec_;
  Projection first_;  // qkv or query
  std::optional<Projection> key_value_;
  Linear proj_;
  HeadNorm q_norm_, k_norm_;
  Tensor query_angles_, key_angles_;
  bool turns_last_ = false, repacks_ = false;
  Tensor context_;
  Projected d_projected_;
  Heads d_heads_;
  Operand quantized_context_;
  std::optional<SpreadAttention> attention_;
};

}  // namespace octavo
