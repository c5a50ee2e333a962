// Queries, keys or values in E4M3, with one scale that is measured from them.
//
// The scale is a power of two, so decoded heads are exactly what FP8 tensor cores multiply. A backward pass on them
// thus recomputes the very scores that the forward pass normalized.
#pragma once

#include "ops/quantize/quantization.h"
#include "plan/builder.h"

namespace octavo {

// Heads are [lines, positions, heads, size]. This is their matrix with a row for each token, in the order of memory,
// or absent if their strides allow none.
Tensor token_matrix(const Tensor& heads);
// The heads of such a matrix, which may be padded, with the shape and order of `like`.
Tensor heads_like(const Tensor& like, const Tensor& matrix);

class QuantizedHeads {
 public:
  QuantizedHeads(Builder& builder, const std::string& name, const Tensor& heads);

  [[nodiscard]] const Tensor& scale() const { return operand_.scale; }
  [[nodiscard]] const Tensor& scale_inv() const { return operand_.scale_inv; }
  // These three have the same strides.
  [[nodiscard]] Tensor codes() const { return heads_like(heads_, operand_.rowwise); }
  Tensor decode(Builder& builder) const;
  Tensor new_gradient(Builder& builder) const;

  // Decodes other codes that have this scale. Both are dense matrices, with a multiple of 16 columns.
  void decode_into(Builder& builder, const Tensor& codes, const Tensor& to) const;

 private:
  std::string name_;
  Tensor heads_;
  Operand operand_;
};

}  // namespace octavo
