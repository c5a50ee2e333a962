// From quantized copies back to plain matrices.
#pragma once

#include "ops/quantize/quantization.h"
#include "plan/builder.h"

namespace octavo {

// The values that a quantized factor stands for, with its padding.
Tensor dequantize(Builder& builder, const Factor& factor, DType dtype);

// product * row_scale * column_scale + bias + residual, from an FP32 matrix with dense rows. A scale is one FP32 number
// or a vector of them. The bias and the residual are dense and of `dtype`. All four may be absent.
Tensor rescale(Builder& builder, const Tensor& product, const Tensor& row_scale, const Tensor& column_scale,
               const Tensor& bias, const Tensor& residual, DType dtype);

}  // namespace octavo
