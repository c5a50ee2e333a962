// Copies, conversions and sums of parts.
#pragma once

#include <vector>

#include "plan/builder.h"

namespace octavo {

// What a copy of floats multiplies them by.
struct Multiplier {
  float factor = 1;
  Tensor scale;  // one FP32 value, or absent
};

// Between tensors of one shape.
void copy(Builder& builder, const Tensor& from, const Tensor& to, const Multiplier& multiplier = {});
// A new dense tensor with the same values.
Tensor duplicate(Builder& builder, const Tensor& tensor, DType dtype);
// The tensor itself if it is absent, or dense, aligned and of `dtype`; otherwise a duplicate.
Tensor dense(Builder& builder, const Tensor& tensor, DType dtype);
// Joins tensors along their first axis.
Tensor concatenate(Builder& builder, const std::vector<Tensor>& parts, DType dtype);
// Of a dense matrix of one-byte codes, whose sizes are multiples of 16.
Tensor transpose_codes(Builder& builder, const Tensor& codes);
void clear(Builder& builder, const Tensor& tensor);
// The column sums of a dense FP32 matrix.
Tensor sum_rows(Builder& builder, const Tensor& parts, DType dtype);

}  // namespace octavo
