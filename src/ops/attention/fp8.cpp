#include "ops/attention/fp8.h"

#include "contracts/dequantize.h"
#include "ops/copy.h"
#include "ops/gemm/gemm.h"
#include "ops/quantize/dequantize.h"
#include "ops/quantize/produce.h"

namespace octavo {
namespace {

bool is_sequence_first(const Tensor& heads) { return heads.strides[0] < heads.strides[1]; }
Tensor in_order_of(const Tensor& like, const Tensor& heads) {
  return is_sequence_first(like) ? heads.swap_axes(0, 1) : heads;
}
Shape matrix_shape(const Shape& heads) { return {heads[0] * heads[1], heads[2] * heads[3]}; }

}  // namespace

Tensor token_matrix(const Tensor& heads) {
  Tensor matrix = in_order_of(heads, heads);
  const Shape shape = matrix.shape, strides = matrix.strides;
  if (heads.elements() == 0) return matrix.reshape(matrix_shape(shape));
  const bool even = shape[0] == 1 || shape[1] == 1 || strides[0] == shape[1] * strides[1];
  if (!even || (shape[2] != 1 && strides[2] != shape[3])) return {};
  matrix.shape = matrix_shape(shape);
  matrix.strides = {strides[shape[1] == 1 ? 0 : 1], 1};
  return matrix;
}

Tensor heads_like(const Tensor& like, const Tensor& matrix) {
  const Shape shape = in_order_of(like, like).shape, whole = matrix_shape(shape);
  const Tensor unpadded = matrix.slice(0, 0, whole[0]).slice(1, 0, whole[1]);
  return in_order_of(like, unpadded.split_axis(1, shape[2], shape[3]).split_axis(0, shape[0], shape[1]));
}

QuantizedHeads::QuantizedHeads(Builder& builder, const std::string& name, const Tensor& heads)
    : name_(name), heads_(heads) {
  const Builder::Scope scope(builder, name);
  Tensor matrix = token_matrix(heads);
  if (!matrix || !matrix.has_aligned_rows()) {
    matrix = dense(builder, in_order_of(heads, heads), heads.dtype).reshape(matrix_shape(heads.shape));
  }
  Quantizer quantizer{DType::kE4M3};
  quantizer.rule = {.target = largest_value(DType::kE4M3), .power_of_two = true};
  operand_ = produce(builder, Source::of(matrix), {quantizer});
}

Tensor QuantizedHeads::decode(Builder& builder) const {
  const Builder::Scope scope(builder, name_);
  return heads_like(heads_, dequantize(builder, over_columns(operand_), heads_.dtype));
}

Tensor QuantizedHeads::new_gradient(Builder& builder) const {
  return heads_like(heads_, builder.temporary(heads_.dtype, operand_.rowwise.shape));
}

void QuantizedHeads::decode_into(Builder& builder, const Tensor& codes, const Tensor& to) const {
  Kernel<DequantizeArgs> kernel;
  kernel->quantizer = *operand_.quantizer;
  kernel->layout = ScaleLayout::of(kernel->quantizer, codes.shape[0], codes.shape[1]);
  kernel->layout.rows = codes.shape[0];  // these are not padded
  kernel->dtype = to.dtype;
  kernel.read(kernel->codes, codes);
  kernel.read(kernel->scale_inv.values, scale_inv());
  kernel.write(kernel->to, to);
  kernel.record(builder, "output.dequantize");
}

}  // namespace octavo
