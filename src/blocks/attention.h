// Attention between its projections: rotary embeddings, a norm on each head of q and k, and softmax(q k^T) v.
//
// In self attention x holds q, k and v. In cross attention it holds q, and the block's branch makes k and v of the
// input encoder_output, which may also come without the block's prefix. The result has its heads merged. Optional
// inputs: query_angles, key_angles and the norms q_norm and k_norm. Options: heads, groups, head_size, interleaved,
// rope_interleaved, rope_scale, angles_by_token, qk_l2_eps, qk_norm_before_rope, qk_norm_across_heads.
// read_attention() takes more. With the inputs of read_cache(), self attention runs over a KV cache and has no backward
// pass.
#pragma once

#include <optional>

#include "blocks/attention_spec.h"
#include "blocks/containers.h"
#include "blocks/context_parallel.h"
#include "blocks/norm.h"
#include "ops/attention/closing.h"
#include "ops/attention/rope.h"

namespace octavo {

// The norm of each head of queries or keys: one with parameters, or division by the head's length. One with parameters
// may also take all of a token's heads together.
class HeadNorm {
 public:
  HeadNorm(Call& call, const std::string& block, const std::string& name, int64_t heads, int64_t head_size);

  explicit operator bool() const { return norm_ || l2_eps_; }
  // Whether the result is sqrt(size) times too large, which attention's scale makes up for.
  [[nodiscard]] bool is_l2() const { return l2_eps_.has_value(); }
  // These take and give matrices with a row for each head.
  Tensor forward(const Tensor& x);
  Tensor backward(const Tensor& dy);

  // The rotation's kernel can apply such a norm. It then takes the parameters, and hands back their gradient.
  [[nodiscard]] bool is_rms_of(int64_t head_size) const {
    return norm_ && norm_->is_plain_rms() && width_ == head_size;
  }
  HeadRmsNorm parameters();
  void give_gradient(const Tensor& gamma_parts);

 private:
  [[nodiscard]] Tensor regrouped(const Tensor& x) const { return x.reshape({x.elements() / width_, width_}); }

  Builder& builder_;
  int64_t width_;  // of what is normalized together
  std::optional<NormBlock> norm_;
  std::optional<double> l2_eps_;
  Source l2_source_;
};

class AttentionBlock : public Block {
 public:
  // `key_value` makes it cross attention.
  AttentionBlock(Call& call, const std::string& name, const Shape& shape, const Descriptions* key_value = nullptr);

  LazyMatrix forward(const LazyMatrix& x) override;
  void add_outputs() override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  // What the projections give. In self attention both are one matrix.
  struct Projected {
    Tensor q, kv;
  };

  void expect_features(const char* what, const Shape& shape, int64_t heads) const;
  void read_angles();
  // The plain values, which rotary embeddings may overwrite.
  Tensor take_projection(const LazyMatrix& projection);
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
  // Both at once, from the projection. Its values stay where they are.
  [[nodiscard]] bool can_norm_while_turning(const Heads& projected) const;
  Heads normed_and_turned();
  void differentiate_norms_and_turns(const std::optional<DqSums>& dq);
  void zero_padding(const Heads& heads);
  [[nodiscard]] PackedHeads packed_gradients() const;
  // Each fills context_.
  [[nodiscard]] bool can_close_backward() const;
  void attend(const Projected& projected);
  void attend_over_cache(Heads heads);

  TokenOrder order_;
  Tensor memory_;  // encoder_output; absent in self attention
  Shape query_tokens_, key_tokens_;
  int64_t heads_, groups_, head_size_;
  bool interleaved_, rope_interleaved_, cached_;
  ContextParallel spread_{call_};
  AttentionSpec spec_;
  std::optional<SequentialBlock> key_value_;
  HeadNorm q_norm_, k_norm_;
  Tensor query_angles_, key_angles_;
  float rope_scale_ = 1;
  bool turns_last_ = false, repacks_ = false;
  bool disposable_ = true;  // nothing else reads the projections
  std::optional<std::array<HeadRmsNorm, 2>> fused_norms_;
  Heads projected_heads_;  // with those
  Tensor context_;
  Projected d_projected_;
  Heads d_heads_;
  std::optional<SpreadAttention> attention_;
};

class CrossAttentionBlock : public AttentionBlock {
 public:
  CrossAttentionBlock(Call& call, const Description& description, const Shape& shape)
      : AttentionBlock(call, description.name, shape, &description.branches.front()) {}
};

}  // namespace octavo
