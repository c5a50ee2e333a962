// Matrix multiplication of plain or quantized operands, at any shape.
#pragma once

#include <string>

#include "ops/quantization.h"
#include "plan/builder.h"

namespace octavo {

// One side of a product: [rows, k], dense along one of the two axes.
struct Factor {
  Tensor data;       // FP8 data is dense and padded with zeros on both axes
  Tensor scale_inv;  // for FP8 data
  int64_t rows;      // without padding
};

// The operand as a factor whose summed axis is its columns, or its rows.
Factor over_columns(const Operand& operand);
Factor over_rows(const Operand& operand);

struct GemmSpec {
  DType dtype;            // of the result, the bias and the residual
  Tensor bias, residual;  // dense, or absent
  bool fast_accumulation = false;
};

// a * b^T + bias + residual. Both factors are FP8, or both have one plain dtype.
Tensor gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec);

}  // namespace octavo
