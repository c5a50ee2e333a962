// fc2(activation(fc1(norm(x)))). Inputs: those of the projection fc1 and of the linear layer fc2.
// With the option save_hidden_in_fp8, the backward pass sees fc1's result rounded to E4M3 in blocks.
#pragma once

#include "blocks/branch.h"

namespace octavo {

// From the option `activation`, and for clamped_swiglu `limit`, `alpha` and `glu_linear_offset`.
Activation read_activation(Options& options);
// The width of the activation's result for an input of `columns`.
int64_t activated_columns(const Activation& activation, int64_t columns);

class Mlp {
 public:
  Mlp(Call& call, int64_t hidden_size);

  Tensor forward(const Tensor& x, const Residual& residual = {});
  [[nodiscard]] const Tensor& normed() const { return fc1_.normed(); }
  Tensor backward(const Tensor& dy, const Bypass& bypass);

 private:
  Builder& builder_;
  Activation activation_;
  Projection fc1_;
  Linear fc2_;
  bool saves_fp8_;
  Tensor hidden_;
  Factor quantized_hidden_{};
  Operand activated_;
};

}  // namespace octavo
