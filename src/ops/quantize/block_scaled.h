// Quantization with more than one scale, as produce() and activation_backward() use it.
#pragma once

#include <span>

#include "ops/quantize/produce.h"

namespace octavo {

// What replaces a block's scale that is too large for FP32, for values of this dtype.
inline float overflow_scale(DType dtype) { return dtype == DType::kBFloat16 ? 0x1.FEp127F : kLargestFloat; }

// Whether the quantizer's kernel can compute the source on its way. If not, the source must be stored first.
bool fuses_with_blocks(const Target& target, const Source& source, const Quantization& quantization);

// Adds the quantized copies to each of the source's results, which come in plain form.
void quantize_blocks(Builder& builder, const Source& source, std::span<Operand> results,
                     std::span<const Quantization> quantizations);

// The shapes of one copy of a matrix with these rows and columns. For the column-wise copy, swap them.
struct CopyShapes {
  Shape codes;
  std::optional<Shape> scale_inv, block_scales;
};
CopyShapes copy_shapes(const Quantizer& quantizer, int64_t rows, int64_t columns, bool columnwise);

}  // namespace octavo
