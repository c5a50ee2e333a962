#include "ops/quantize/side_cast.h"

#include <algorithm>

#include "ops/quantize/block_scaled.h"

namespace octavo {
namespace {

bool is_whole_squares(const Tensor& part) {
  return part.dtype == DType::kBFloat16 && part.is_dense() && part.has_aligned_rows() && part.elements() > 0 &&
         part.shape[0] % SideCast::kSide == 0 && part.shape[1] % SideCast::kSide == 0;
}

}  // namespace

std::optional<Kernel<SideCast>> side_cast(Builder& builder, const Source& source, const Quantization& quantization,
                                          const Operand& result) {
  if (builder.target().capability != 90 || source.producer != Producer::kCopy || source.codes) return {};
  if (!quantization.quantizer || quantization.gate.present) return {};
  const Quantizer& quantizer = *quantization.quantizer;
  const bool by_squares = quantizer.scheme == Scheme::kBlock && quantizer.square;
  if (quantizer.format != DType::kE4M3 || (quantizer.scheme != Scheme::kTensor && !by_squares)) return {};
  std::vector parts{source.x};
  parts.insert(parts.end(), source.later.begin(), source.later.end());
  if (!std::ranges::all_of(parts, is_whole_squares) || result.rows * result.columns > INT32_MAX) return {};

  Kernel<SideCast> cast;
  for (size_t index = 0; index < parts.size(); ++index) {
    cast->parts[index].first_row = cast->rows;
    cast->rows += static_cast<int>(parts[index].shape[0]);
    cast.read(cast->parts[index].x, parts[index]);
  }
  cast->columns = static_cast<int>(result.columns);
  cast->source.rule = quantizer.rule;
  cast->by_squares = by_squares;
  cast->overflow_scale = overflow_scale(source.x.dtype);
  cast.offer(cast->rowwise, result.rowwise);
  cast.offer(cast->columnwise, result.columnwise);
  return cast;
}

void offer_side_cast(Builder& builder, Kernel<SideCast>& cast) {
  cast.update(cast->claimed, builder.zeros(DType::kInt32, {1}));
  builder.offer_side_job(cast.as_side_job(int64_t{cast->rows} * cast->columns));
}

}  // namespace octavo
