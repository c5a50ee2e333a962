// A norm and its parameters. Inputs: <name>.gamma, and optionally <name>.beta.
// Options: <name>.normalization (LayerNorm or RMSNorm), <name>.eps, <name>.zero_centered_gamma.
// The normalization L2Normalization is x / sqrt(sum(x^2) + eps), and has no parameters.
#pragma once

#include "blocks/block.h"
#include "ops/norm.h"

namespace octavo {

class NormBlock : public Block {
 public:
  NormBlock(Call& call, const std::string& name, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  LazyMatrix backward(const LazyMatrix& dy) override;

  // For a block that does the work of a plain RMSNorm in a kernel of its own.
  [[nodiscard]] bool is_plain_rms() const { return kind_ == Kind::kRms && !call_.has(scoped("beta")); }
  [[nodiscard]] const NormSpec& spec() const { return spec_; }
  Tensor gamma() { return call_.optional(scoped("gamma"), {shape_.back()}); }
  // `parts` are FP32 rows that add up to it.
  void give_gradient(const char* parameter, const Tensor& parts);

 private:
  enum class Kind : uint8_t { kLayer, kRms, kL2 };

  Operand normalize(const Tensor& x, const Quantization& quantization);
  Operand to_unit_length(const Tensor& x, const Quantization& quantization);
  // dx + residual.
  Tensor differentiate(const Tensor& dy, const Tensor& residual);

  Kind kind_;
  NormSpec spec_;
  int backward_sm_margin_ = 0;
  Source source_;
};

}  // namespace octavo
