// Newton-Schulz orthogonalization. x is divided by its Frobenius norm, and each step is x <- a x + (b r + c r^2) x,
// with the Gram matrix r = x x^T over the long side.
//
// Steps are gathered in runs. Within a run only r and the product q of the steps' factors are updated, both small, and
// x <- q x ends it. Runs of one step are the standard iteration.
#pragma once

#include <string>
#include <vector>

#include "plan/builder.h"

namespace octavo {

struct Polynomial {
  double a, b, c;
};

struct Iteration {
  std::vector<Polynomial> steps;
  bool accurate = false;  // FP32 throughout, not FP16
  float eps = 0;          // the least norm to divide by
};

class NewtonSchulz {
 public:
  // For x of shape [batch, rows, columns]. `tall` says that the rows are the long side, and `gathers` asks for runs.
  NewtonSchulz(Builder& builder, const Iteration& iteration, const Shape& shape, bool tall, bool gathers);

  [[nodiscard]] size_t runs() const { return runs_.size(); }
  // The state is x as the steps keep it: padded, scaled, and of this dtype.
  [[nodiscard]] DType state_dtype() const { return dtype_; }
  [[nodiscard]] const Shape& state_shape() const { return padded_; }
  [[nodiscard]] Shape triangle_shape() const { return {shape_[0], size() * (size() + 1) / 2}; }

  Tensor normalize(const Tensor& x, const Tensor& norms);
  Tensor gram(const Tensor& state);
  // The state after a run, or after the last run the result, in `dtype`.
  Tensor advance(size_t run, const Tensor& state, Tensor gram, DType dtype);
  // Between Gram matrices and their triangles in FP32.
  Tensor pack(const Tensor& gram) { return convert(gram, builder_.temporary(DType::kFloat32, triangle_shape())); }
  Tensor unpack(const Tensor& triangles) { return convert(triangles, square()); }

 private:
  struct Product;

  [[nodiscard]] int64_t size() const { return padded_[tall_ ? 2 : 1]; }
  Tensor square() { return builder_.temporary(dtype_, {shape_[0], size(), size()}); }
  Tensor convert(const Tensor& from, const Tensor& to);
  Tensor multiply(const Product& product);
  Tensor shift(const Tensor& squares, double by);

  Builder& builder_;
  Shape shape_, padded_;
  bool tall_;
  float eps_;
  DType dtype_ = DType::kFloat16;
  std::string refusal_;
  std::vector<std::vector<Polynomial>> runs_;
};

// Of a dense x [batch, rows, columns]. It picks the form by the shape.
Tensor orthogonalize(Builder& builder, const Tensor& x, const Iteration& iteration, DType dtype);

}  // namespace octavo
