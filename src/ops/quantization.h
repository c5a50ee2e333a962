// How a matrix is quantized, and the forms in which it then exists.
#pragma once

#include <optional>

#include "formats/scale.h"
#include "plan/tensor.h"

namespace octavo {

struct Quantizer {
  DType format;
  ScaleRule rule;
};

// A quantizer together with the state of one tensor. The default leaves a matrix unquantized.
struct Quantization {
  std::optional<Quantizer> quantizer;
  Tensor scale;           // a scale to use instead of measuring, unless it holds 0
  Tensor amax;            // where to record the amax
  bool repeated = false;  // `scale` is that of an earlier cast, so it cannot be 0
};

// A matrix in every form that its producer can write. Forms that nothing reads are never computed.
struct Operand {
  int64_t rows = 0, columns = 0;
  Tensor plain;
  Tensor tile_sums;  // sum_rows() of this gives the column sums, as a bias's gradient needs
  // These are present only with a quantizer.
  std::optional<Quantizer> quantizer;
  Tensor rowwise, columnwise;
  Tensor scale, scale_inv;

  // Casts the same values to the same bytes again. The backward pass does that rather than keep them.
  [[nodiscard]] Quantization again() const { return {quantizer, scale, {}, true}; }
};

}  // namespace octavo
