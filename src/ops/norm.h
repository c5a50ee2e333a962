// LayerNorm and RMSNorm, with plain or quantized output.
#pragma once

#include "ops/quantize/produce.h"

namespace octavo {

struct NormSpec {
  bool centered = true;  // LayerNorm subtracts the mean; RMSNorm does not
  float eps = 0;
  bool zero_centered_gamma = false;
  int sm_margin = 0;  // how many multiprocessors to leave to other streams
};

struct Normalized {
  Operand result;
  Source source;  // computes the result again from the input and its statistics
};

// x is a dense matrix. gamma and the optional beta are dense and of its dtype.
Normalized norm(Builder& builder, const Tensor& x, const Tensor& gamma, const Tensor& beta, const NormSpec& spec,
                const Quantization& quantization);

// The parts are FP32 matrices for sum_rows().
struct NormGradients {
  Tensor dx, gamma_parts, beta_parts;
};

// `residual`, if present, is added to dx.
NormGradients norm_backward(Builder& builder, const Source& forward, const Tensor& dy, const Tensor& residual,
                            int sm_margin = 0);

}  // namespace octavo
