#include "ops/quantize/dequantize.h"

#include "contracts/dequantize.h"
#include "runtime/error.h"

namespace octavo {
namespace {

template <class Args>
void bind(Kernel<Args>& kernel, OuterScale& scale, const Tensor& values) {
  scale.many = values && values.elements() > 1;
  kernel.read(scale.values, values);
}

}  // namespace

Tensor dequantize(Builder& builder, const Factor& factor, DType dtype) {
  if (!factor.is_quantized()) fail(OCTAVO_FAILED, "a factor of ", factor.data.dtype, " has no codes to decode");
  require_kernels(builder.target(), factor.data.dtype);
  Tensor result = builder.temporary(dtype, {factor.data.shape[0], factor.depth()});
  Kernel<DequantizeArgs> kernel;
  DequantizeArgs& args = *kernel;
  args.quantizer = factor.quantizer;
  args.quantizer.format = factor.data.dtype;
  args.layout = ScaleLayout::of(factor.quantizer, factor.data.shape[0], factor.depth());
  args.dtype = dtype;
  kernel.read(args.codes, factor.data);
  kernel.read(args.block_scales, factor.block_scales);
  bind(kernel, args.scale_inv, factor.scale_inv);
  kernel.write(args.to, result);
  kernel.record(builder, "dequantize");
  return result;
}

Tensor rescale(Builder& builder, const Tensor& product, const Tensor& row_scale, const Tensor& column_scale,
               const Tensor& bias, const Tensor& residual, DType dtype) {
  Tensor result = builder.temporary(dtype, product.shape);
  Kernel<RescaleArgs> kernel;
  RescaleArgs& args = *kernel;
  args.rows = product.shape[0];
  args.columns = product.shape[1];
  args.stride = product.strides[0];
  args.dtype = dtype;
  kernel.read(args.product, product);
  bind(kernel, args.row_scale, row_scale);
  bind(kernel, args.column_scale, column_scale);
  kernel.read(args.bias, bias);
  kernel.read(args.residual, residual);
  kernel.write(args.d, result);
  kernel.record(builder, "rescale");
  return result;
}

}  // namespace octavo
