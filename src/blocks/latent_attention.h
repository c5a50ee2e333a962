// Multi-head latent attention (MLA), up to its output projection. Three branches make the heads:
//
//   query        of x: each head's q, whose last rope_size channels are turned
//   compression  of x: the latent, and then rope_size channels that are turned and end every head's k
//   expansion    of the latent: each head's other channels of k, and then its v
//
// The result has its heads merged. Optional input: angles. Options: heads, head_size, rope_size, value_size,
// rope_interleaved, rope_scale, angles_by_token. read_attention() takes more.
#pragma once

#include <optional>

#include "blocks/attention_spec.h"
#include "blocks/containers.h"

namespace octavo {

class LatentAttentionBlock : public Block {
 public:
  LatentAttentionBlock(Call& call, const Description& description, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  void add_outputs() override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  // Matrices with a row for each token.
  struct Matrices {
    Tensor q, k, v;
  };

  void refuse_unsupported() const;
  void expect_result(const char* branch, const Block& block, int64_t head_size) const;
  [[nodiscard]] Tensor read_angles(const Sequences& sequences, bool by_token) const;
  Tensor new_heads(int64_t size);
  // A matrix as [lines, positions, heads, size].
  [[nodiscard]] Tensor as_heads(const Tensor& matrix) const;
  [[nodiscard]] Heads as_heads(const Matrices& matrices) const;
  // The last rope_size channels of a matrix's heads, as rope() takes them.
  [[nodiscard]] Tensor turned_part(const Tensor& matrix, int64_t heads) const;
  // Between the result of the expansion and the heads, whose turned channels it leaves alone.
  void move_expanded(const Tensor& expanded, const Matrices& heads, octavo_pass pass);
  // The gradient of the channels that all keys share, before they were turned: FP32 [tokens, rope_size].
  Tensor shared_key_gradient();

  TokenOrder order_;
  Shape token_axes_;
  int64_t tokens_, heads_, head_size_, rope_size_, value_size_;
  int64_t latent_size_ = 0;
  bool rope_interleaved_;
  float rope_scale_ = 1;
  std::optional<SequentialBlock> query_, compression_, expansion_;
  AttentionSpec spec_;
  Tensor query_angles_, key_angles_;
  std::optional<SharedMatrix> x_;
  Matrices gradients_;
  std::optional<Attention> attention_;
};

}  // namespace octavo
