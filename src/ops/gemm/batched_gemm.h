// Products of batches of plain matrices, which may be known to be symmetric, as in Newton-Schulz.
#pragma once

#include <string>

#include "plan/builder.h"

namespace octavo {

// d = alpha * a * b^T + beta * c. All are [batch, rows, columns] of one dtype, with sides that are multiples of 8.
struct BatchedProduct {
  std::string name;  // of its step
  Tensor a, b;       // dense or transposed; a only if b is too and d is symmetric
  Tensor c;          // dense, or absent
  float alpha = 1, beta = 0;
  bool symmetric = false;  // whether d is, so that a kernel may compute one triangle
  DType wanted;            // d has this dtype if the kernel can round to it, and otherwise a's
};

Tensor batched_gemm(Builder& builder, const BatchedProduct& product);

}  // namespace octavo
