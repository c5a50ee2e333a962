// Matrix multiplication of plain or quantized operands, at any shape.
#pragma once

#include <string>

#include "ops/quantize/produce.h"
#include "plan/builder.h"

namespace octavo {

// The operand as a factor whose summed axis is its columns, or its rows.
Factor over_columns(const Operand& operand);
Factor over_rows(const Operand& operand);
// Likewise, of a plain matrix.
inline Factor over_columns(const Tensor& matrix) { return {matrix, {}, matrix.shape[0]}; }
inline Factor over_rows(const Tensor& matrix) { return {matrix.swap_axes(0, 1), {}, matrix.shape[1]}; }

// Whose kernel to take where both Octavo and cuBLASLt have one.
enum class Preference : uint8_t { kFaster, kOctavo, kCublas };

struct GemmSpec {
  DType dtype;                     // of the result, the bias and the residual
  Tensor bias, residual;           // dense, or absent
  bool fast_accumulation = false;  // permits FP8 sums without promotion
  Preference preference = Preference::kFaster;
  Tensor destination;  // dense and aligned, or absent for a new tensor; it may be the residual
};

// a * b^T + bias + residual. Both factors are quantized, or both have one plain dtype. What the device cannot multiply
// as it is gets decoded first, and the step's refusal says so.
Tensor gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec);

// That product, and the activation of it. Where it can, one kernel computes both.
std::pair<Tensor, Operand> activated_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b,
                                          const GemmSpec& spec, const Activation& activation,
                                          const Quantization& quantization);

// What activation_backward() takes besides dy.
struct ActivationGradient {
  Tensor x;
  Activation activation;
  Quantization gradient, value;
};

// Its two results where dy is that product, if one kernel computes them faster.
std::optional<std::pair<Operand, Operand>> try_activation_backward_gemm(Builder& builder, const std::string& name,
                                                                        const Factor& a, const Factor& b,
                                                                        const GemmSpec& spec,
                                                                        const ActivationGradient& wanted);

}  // namespace octavo
