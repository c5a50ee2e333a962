#include "ops/copy.h"

#include "contracts/copy.h"
#include "contracts/shards.h"

namespace octavo {

void copy(Builder& builder, const Tensor& from, const Tensor& to, const Multiplier& multiplier) {
  Kernel<CopyArgs> kernel;
  CopyArgs& args = *kernel;
  args.from_dtype = from.dtype;
  args.to_dtype = to.dtype;
  args.elements = from.elements();
  for (size_t axis = 0; axis < from.rank(); ++axis) {
    const int64_t size = from.shape[axis];
    if (size == 1) continue;
    const bool merges = args.rank > 0 && args.from_strides[args.rank - 1] == size * from.strides[axis] &&
                        args.to_strides[args.rank - 1] == size * to.strides[axis];
    if (!merges) args.shape[args.rank++] = 1;
    args.shape[args.rank - 1] *= size;
    args.from_strides[args.rank - 1] = from.strides[axis];
    args.to_strides[args.rank - 1] = to.strides[axis];
  }
  if (args.rank == 0) args.shape[args.rank++] = 1;
  args.factor = multiplier.factor;
  kernel.read(args.scale, multiplier.scale);
  kernel.read(args.from, from);
  kernel.write(args.to, to);
  kernel.record(builder, "copy");
}

Tensor duplicate(Builder& builder, const Tensor& tensor, DType dtype) {
  Tensor result = builder.temporary(dtype, tensor.shape);
  copy(builder, tensor, result);
  return result;
}

Tensor dense(Builder& builder, const Tensor& tensor, DType dtype) {
  if (!tensor) return tensor;
  const bool fits = tensor.dtype == dtype && tensor.is_dense() && tensor.offset * size_of(dtype) % 16 == 0;
  return fits ? tensor.reshape(tensor.shape) : duplicate(builder, tensor, dtype);
}

Tensor concatenate(Builder& builder, const std::vector<Tensor>& parts, DType dtype) {
  if (parts.size() == 1) return dense(builder, parts[0], dtype);
  Shape shape = parts.at(0).shape;
  shape[0] = 0;
  for (const Tensor& part : parts) shape[0] += part.shape[0];
  Tensor whole = builder.temporary(dtype, shape);
  int64_t start = 0;
  for (const Tensor& part : parts) {
    copy(builder, part, whole.slice(0, start, part.shape[0]));
    start += part.shape[0];
  }
  return whole;
}

Tensor transpose_codes(Builder& builder, const Tensor& codes) {
  Tensor result = builder.temporary(codes.dtype, {codes.shape[1], codes.shape[0]});
  Kernel<TransposeCodesArgs> kernel;
  kernel->rows = codes.shape[0];
  kernel->columns = codes.shape[1];
  kernel.read(kernel->from, codes);
  kernel.write(kernel->to, result);
  kernel.record(builder, "transpose_codes");
  return result;
}

void clear(Builder& builder, const Tensor& tensor) {
  Kernel<ClearArgs> kernel;
  kernel->bytes = tensor.elements() * size_of(tensor.dtype);
  kernel.write(kernel->data, tensor);
  kernel.record(builder, "clear");
}

Tensor sum_rows(Builder& builder, const Tensor& parts, DType dtype) {
  Tensor sums = builder.temporary(dtype, {parts.columns()});
  Kernel<SumRowsArgs> kernel;
  kernel->dtype = dtype;
  kernel->rows = parts.shape[0];
  kernel->columns = parts.columns();
  kernel.read(kernel->parts, parts);
  kernel.write(kernel->sums, sums);
  kernel.record(builder, "sum_rows");
  return sums;
}

}  // namespace octavo
