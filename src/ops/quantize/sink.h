// Ties the forms of a result to a kernel that has the sinks of contracts/produce.h.
#pragma once

#include "contracts/produce.h"
#include "ops/copy.h"
#include "ops/quantize/quantization.h"

namespace octavo {

// `plain` and `rowwise` are those forms if they have a place already, and `measured` the amax of a measuring pass.
template <class Args>
Operand bind_sink(Builder& builder, Kernel<Args>& kernel, const SourceArgs& source, Sink& sink, int64_t columns,
                  const Quantization& quantization, const Tensor& plain = {}, const Tensor& measured = {},
                  const Tensor& rowwise = {}) {
  const int64_t rows = source.rows;
  Operand operand{rows, columns, plain};
  sink.columns = columns;
  if (!plain) {
    operand.plain = builder.temporary(source.dtype, {rows, columns});
    kernel.offer(sink.plain, operand.plain);
  }
  operand.tile_sums = builder.temporary(DType::kFloat32, {ceil_div(rows, kTileRows), columns});
  kernel.offer(sink.tile_sums, operand.tile_sums);
  if (!quantization.quantizer) return operand;

  operand.quantizer = quantization.quantizer;
  sink.format = quantization.quantizer->format;
  sink.source.rule = quantization.quantizer->rule;
  const int64_t padded_rows = round_up(rows, kQuantizedPadding);
  const int64_t padded_columns = round_up(columns, kQuantizedPadding);
  operand.rowwise = rowwise ? rowwise : builder.temporary(sink.format, {padded_rows, padded_columns});
  operand.columnwise = builder.temporary(sink.format, {padded_columns, padded_rows});
  operand.scale = builder.temporary(DType::kFloat32, {1});
  operand.scale_inv = builder.temporary(DType::kFloat32, {1});
  if (padded_columns != columns) {  // rare, unlike ragged rows, which the kernel pads itself
    clear(builder, operand.rowwise);
    clear(builder, operand.columnwise.slice(0, columns, padded_columns - columns));
  }
  kernel.read(sink.source.known, quantization.scale);
  kernel.read(sink.source.measured, measured);
  kernel.update(sink.amax, quantization.amax);
  kernel.offer(sink.rowwise, operand.rowwise);
  kernel.offer(sink.columnwise, operand.columnwise);
  kernel.offer(sink.scale, operand.scale);
  kernel.offer(sink.scale_inv, operand.scale_inv);
  return operand;
}

}  // namespace octavo
