// A norm and its parameters. Inputs: <name>.gamma, and optionally <name>.beta.
// Options: <name>.normalization (LayerNorm or RMSNorm), <name>.eps, <name>.zero_centered_gamma.
#pragma once

#include "blocks/call.h"
#include "ops/norm.h"

namespace octavo {

class Norm {
 public:
  Norm(Call& call, std::string name) : call_(call), name_(std::move(name)) {}

  Operand forward(const Tensor& x, const Quantization& quantization = {});
  // The result once more, for the backward pass.
  Operand recompute();
  // dx + residual.
  Tensor backward(const Tensor& dy, const Tensor& residual = {});

 private:
  Call& call_;
  std::string name_;
  Normalized normalized_;
};

}  // namespace octavo
