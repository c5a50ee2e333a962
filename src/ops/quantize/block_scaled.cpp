#include "ops/quantize/block_scaled.h"

#include "contracts/block_scaled.h"
#include "ops/copy.h"
#include "ops/quantize/side_cast.h"

namespace octavo {
namespace {

// The measuring pass, which is dropped if no scheme has an outer scale, and the casting pass.
struct Passes {
  Kernel<BlockArgs> measure, cast;
};

std::pair<Tensor, Scales> bind_copy(Builder& builder, Passes& passes, size_t sink, bool columnwise,
                                    const Operand& operand, const Tensor& given_amax) {
  const Quantizer quantizer = operand.quantizer->of_copy(columnwise);
  const int64_t rows = columnwise ? operand.columns : operand.rows;
  const int64_t columns = columnwise ? operand.rows : operand.columns;
  BlockCopy& measuring = passes.measure->sinks[sink].copies[columnwise ? 1 : 0];
  BlockCopy& casting = passes.cast->sinks[sink].copies[columnwise ? 1 : 0];
  measuring = casting = {.layout = ScaleLayout::of(quantizer, rows, columns),
                         .scales_rows = quantizer.scales_rows(columnwise),
                         .hadamard = quantizer.hadamard && columnwise,
                         .square = quantizer.square};
  const CopyShapes shapes = copy_shapes(quantizer, rows, columns, columnwise);
  const Tensor codes = builder.temporary(quantizer.format, shapes.codes);
  Scales scales;
  if (shapes.block_scales) scales.blocks = builder.temporary(quantizer.block_scale_dtype(), *shapes.block_scales);
  if (shapes.scale_inv) scales.scale_inv = builder.temporary(DType::kFloat32, *shapes.scale_inv);
  if (rows == 0 || columns == 0) {  // no tile would write it
    if (scales.scale_inv) clear(builder, scales.scale_inv);
  } else if (shapes.scale_inv) {
    const Tensor amax = given_amax ? given_amax : builder.zeros(DType::kFloat32, *shapes.scale_inv);
    passes.measure.write(measuring.amax, amax);
    passes.cast.read(casting.measured, amax);
  }
  // Whatever reads the codes reads their scales too, so the three are wanted together.
  passes.cast.offer(casting.codes, codes);
  passes.cast.offer(casting.block_scales, scales.blocks);
  passes.cast.offer(casting.scale_inv, scales.scale_inv);
  return {codes, scales};
}

}  // namespace

CopyShapes copy_shapes(const Quantizer& quantizer, int64_t rows, int64_t columns, bool columnwise) {
  const ScaleLayout layout = ScaleLayout::of(quantizer.of_copy(columnwise), rows, columns);
  CopyShapes shapes{{layout.rows, layout.columns / quantizer.values_per_byte()}};
  if (quantizer.has_outer_scale()) shapes.scale_inv = Shape{quantizer.scales_rows(columnwise) ? layout.rows : 1};
  if (quantizer.has_blocks()) shapes.block_scales = Shape{layout.height, layout.width};
  return shapes;
}

bool fuses_with_blocks(const Target& target, const Source& source, const Quantization& quantization) {
  if (!quantization.has_many_scales()) return false;
  if (source.producer == Producer::kCopy) return true;
  if (!target.is_cuda() || source.x.dtype == DType::kFloat32 || source.producer == Producer::kCombine) return false;
  if (quantization.quantizer->scheme == Scheme::kNv) return false;
  if (source.producer != Producer::kActivationGradient) return true;
  // It stages two or three tiles of 32 KiB and a little more, and before 8.0 a thread block has 64 KiB.
  return target.capability >= 80 && (!source.activation.gated || source.other.shape[1] % kTileRows == 0);
}

void quantize_blocks(Builder& builder, const Source& source, std::span<Operand> results,
                     std::span<const Quantization> quantizations) {
  Passes passes;
  source.bind(passes.measure);
  source.bind(passes.cast);
  quantizations[0].gate.bind(passes.measure);
  quantizations[0].gate.bind(passes.cast);
  passes.measure->measure = true;
  passes.cast->site = quantizations[0].rounding.site;
  passes.cast.read(passes.cast->seed, quantizations[0].rounding.seed);
  for (size_t index = 0; index < results.size(); ++index) {
    Operand& operand = results[index];
    operand.quantizer = quantizations[index].quantizer;
    require_kernels(builder.target(), operand.quantizer->format);
    passes.measure->sinks[index] = passes.cast->sinks[index] = {
        .quantizer = *operand.quantizer, .overflow_scale = overflow_scale(source.x.dtype), .columns = operand.columns};
    operand.tile_sums = builder.temporary(DType::kFloat32, {ceil_div(operand.rows, kTileRows), operand.columns});
    passes.cast.offer(passes.cast->sinks[index].tile_sums, operand.tile_sums);
    std::tie(operand.rowwise, operand.rowwise_scales) =
        bind_copy(builder, passes, index, false, operand, quantizations[index].rowwise_amax);
    std::tie(operand.columnwise, operand.columnwise_scales) =
        bind_copy(builder, passes, index, true, operand, quantizations[index].columnwise_amax);
  }
  passes.measure.record(builder, "measure");
  passes.cast.record(builder, name_of(source.producer));
  if (auto side = side_cast(builder, source, quantizations[0], results[0])) {
    side->offer((*side)->square_scales[0], results[0].rowwise_scales.blocks);
    side->offer((*side)->square_scales[1], results[0].columnwise_scales.blocks);
    offer_side_cast(builder, *side);
  }
}

}  // namespace octavo
