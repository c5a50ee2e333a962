// An activation. A gated one applies its function to the first half of the features and multiplies by the second.
// With the option <name>.save_hidden_in_fp8, the backward pass sees the input rounded to E4M3 in blocks.
#pragma once

#include <optional>

#include "blocks/block.h"

namespace octavo {

// From the option <block>.activation, and for clamped_swiglu <block>.limit, .alpha and .glu_linear_offset.
Activation read_activation(Options& options, const std::string& block);
// The width of the activation's result for an input of `columns`.
int64_t activated_columns(const Activation& activation, int64_t columns);

class ActivationBlock : public Block {
 public:
  ActivationBlock(Call& call, const std::string& name, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  Operand apply(const LazyMatrix& x, const Quantization& quantization);
  Operand differentiate(const LazyMatrix& dy, const Quantization& quantization);
  // x as the backward pass sees it.
  const Tensor& saved_input();

  Activation activation_;
  bool saves_fp8_;
  Tensor x_;
  std::optional<Factor> quantized_x_;
  Quantization repeated_cast_;
  LazyMatrix::Use use_result_;
};

}  // namespace octavo
