#include "ops/attention/sequences.h"

#include <limits>

#include "runtime/error.h"

namespace octavo {

Sequences Sequences::full(int64_t batch, int64_t length) {
  require(length <= std::numeric_limits<int32_t>::max(), "a sequence must have fewer than 2^31 tokens, got ", length);
  return {.batch = batch, .length = length};
}

Sequences measure_sequences(Builder& builder, Sequences lines, const GivenLengths& given) {
  Kernel<MeasureArgs> kernel;
  MeasureArgs& args = *kernel;
  if (given.sums) {
    args.entries = given.sums.elements();
    if (lines.packed) lines.batch = std::max<int64_t>(args.entries - 1, 1);
  } else if (given.padding) {
    args.needs_a_token = given.of_queries && lines.length > 1;
    args.padding_batch_stride = given.padding.strides[0];
    args.padding_stride = given.padding.strides[1];
  }
  lines.spans = builder.temporary(DType::kInt32, {lines.batch, 2});
  args.side = given.side;
  args.batch = lines.batch;
  args.length = lines.length;
  args.packed = lines.packed;
  kernel.read(args.sums, given.sums);
  kernel.read(args.offsets, given.offsets);
  kernel.read(args.padding, given.padding);
  kernel.write(args.spans, lines.spans);
  kernel.record(builder, "measure_sequences");
  return lines;
}

Tensor drop_path(Builder& builder, const Sequences& sequences, bool sequence_first, const Tensor& x,
                 const DropoutSite& dropout, const Tensor& residual) {
  Tensor y = builder.temporary(x.dtype, x.shape);
  Kernel<DropPathArgs> kernel;
  sequences.bind(kernel);
  dropout.bind(kernel);
  kernel->sequence_first = sequence_first;
  kernel->dtype = x.dtype;
  kernel->columns = x.columns();
  kernel.read(kernel->x, x);
  kernel.read(kernel->residual, residual);
  kernel.write(kernel->y, y);
  kernel.record(builder, "drop_path");
  return y;
}

}  // namespace octavo
