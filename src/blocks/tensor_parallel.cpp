#include "blocks/tensor_parallel.h"

#include "ops/copy.h"
#include "ops/quantize/produce.h"

namespace octavo {
namespace {

constexpr int64_t kBlockRows = 128;              // every layout of block scales repeats after this many
constexpr int64_t kSquareRows = 4 * kBlockRows;  // but that of squares, whose rows are padded to four scales

// The same bytes as wider elements, which a copy moves faster. Rows must be whole multiples of that.
Tensor as_words(const Tensor& matrix, int64_t lines) {
  const int64_t width = lines == 0 ? 0 : matrix.elements() * size_of(matrix.dtype) / lines / 8;
  return {matrix.buffer, DType::kInt64, {lines, width}, {width, 1}};
}

}  // namespace

TensorParallel::TensorParallel(Call& call, const std::string& name)
    : builder_(call.builder()),
      split_(call.options().choice<Split>(within(name, "split"), {{"column", Split::kColumn}, {"row", Split::kRow}},
                                          Split::kNone)) {
  if (split_ == Split::kNone) return;
  group_ = Group::read(call.options(), "tensor_parallel");
  require(static_cast<bool>(group_), "option tensor_parallel.group is required with ", within(name, "split"));
  scatters_ = call.options().flag("sequence_parallel");
  ring_gather_ = call.options().flag("ring.gather");
  const bool forward = call.options().flag("ring.scatter"), backward = call.options().flag("ring.scatter_dgrad");
  ring_scatter_ = is_row() ? forward : backward;
}

Shape TensorParallel::tokens_of_result(Shape shape) const {
  if (!scatters_) return shape;
  if (is_column()) {
    require(shape.size() > 1, "sequence parallelism needs an input with an axis of tokens, got shape ", shape);
    shape[0] = count_elements({shape[0], group_.ranks});
    return shape;
  }
  require(shape.size() > 1 && shape[0] % group_.ranks == 0, "under sequence parallelism the input's first axis must",
          " be its tokens, and a multiple of the ", group_.ranks, " ranks, got shape ", shape);
  shape[0] /= group_.ranks;
  return shape;
}

Pending TensorParallel::reduce(const Tensor& partial) const {
  return scatters_ ? reduce_scatter(builder_, group_, partial) : all_sum(builder_, group_, partial);
}

TensorParallel::Arrival TensorParallel::gather(Slot slot, const Operand& own, const Quantization& quantization) const {
  if (!gathers(slot)) return [own] { return own; };
  return gather_as_fits(own, quantization, true, slot == Slot::kGradient);
}

TensorParallel::Arrival TensorParallel::gather_again(const Operand& own, const Quantization& quantization,
                                                     Backward backward) const {
  if (!gathers(Slot::kInput)) return [own] { return own; };
  return gather_as_fits(own, quantization, backward != Backward::kQuantized, true);
}

// Codes travel if a rank can make its part of exactly those that one device would make of the whole.
TensorParallel::Arrival TensorParallel::gather_as_fits(const Operand& own, const Quantization& quantization,
                                                       bool rowwise, bool columnwise) const {
  if (!quantization.quantizer) return gather_plain(own, quantization, false);
  const Quantizer& quantizer = *quantization.quantizer;
  if (quantizer.scheme == Scheme::kTensor) {
    const bool fits = own.rows % kQuantizedPadding == 0;
    return fits ? gather_tensor_scaled(own, quantization) : gather_plain(own, quantization, true);
  }
  // Two copies are as large as the plain values, and a scale that spans all tokens is known to no rank.
  const bool gains = rowwise != columnwise && quantizer.scheme != Scheme::kNv && !quantizer.square &&
                     (rowwise || quantizer.scheme != Scheme::kRow);
  const int64_t block_rows = quantizer.of_copy(columnwise).square ? kSquareRows : kBlockRows;
  if (!gains || own.rows % (quantizer.has_blocks() ? block_rows : kQuantizedPadding) != 0) {
    return gather_plain(own, quantization, gains);
  }
  return gather_block_scaled(own, quantization, columnwise);
}

TensorParallel::Arrival TensorParallel::gather_plain(const Operand& own, const Quantization& quantization,
                                                     bool could_be_codes) const {
  const char* refusal =
      could_be_codes ? "codes travel only in multiples of 16 tokens, or of 128 with block scales and 512 with squares"
                     : "";
  return [this, own, quantization, plain = all_gather(builder_, group_, own.plain, refusal)] {
    Operand whole = produce(builder_, Source::of(plain.wait()), quantization);
    whole.tile_sums = own.tile_sums;
    return whole;
  };
}

// A delayed scale is agreed on along with the amax, and each rank records that of the whole. The result is then right
// whatever the ranks' states hold, and they stay alike.
Operand TensorParallel::cast_alike(const Tensor& own, Quantization quantization) const {
  Source source = Source::of(own);
  if (quantization.repeated) return produce(builder_, source, quantization);
  const Tensor agreed = builder_.zeros(DType::kFloat32, {1, 2});
  const Tensor amax = agreed.slice(1, 0, 1), scale = agreed.slice(1, 1, 1);
  produce(builder_, source, {.amax = amax});
  if (quantization.scale) copy(builder_, std::exchange(quantization.scale, scale), scale);
  source.measured = all_max(builder_, group_, agreed).wait().slice(1, 0, 1);
  if (quantization.amax)
    produce(builder_, Source::of(amax.reshape({1, 1})), {.amax = std::exchange(quantization.amax, {})});
  return produce(builder_, source, quantization);
}

// Both copies hold the same codes, so one travels.
TensorParallel::Arrival TensorParallel::gather_tensor_scaled(const Operand& own,
                                                             const Quantization& quantization) const {
  const Operand cast = cast_alike(own.plain, quantization);
  return [this, own, cast, codes = all_gather(builder_, group_, cast.rowwise)] {
    return whole_of_codes(own, cast, codes.wait());
  };
}

Operand TensorParallel::whole_of_codes(const Operand& own, const Operand& cast, const Tensor& codes) const {
  Operand whole = cast;
  whole.rows *= group_.ranks;
  whole.tile_sums = own.tile_sums;
  whole.plain = all_gather(builder_, group_, own.plain).wait();
  whole.rowwise = codes;
  whole.columnwise = transpose_codes(builder_, codes);
  return whole;
}

// Each rank's part is `lines` lines. Puts those of all ranks beside each other, in a tensor of this shape.
Tensor TensorParallel::side_by_side(const Tensor& gathered, const Shape& shape, int64_t lines) const {
  Tensor whole = builder_.temporary(gathered.dtype, shape);
  const Tensor parts = as_words(gathered, group_.ranks * lines).split_axis(0, group_.ranks, lines);
  copy(builder_, parts.swap_axes(0, 1), as_words(whole, lines).split_axis(1, group_.ranks, parts.columns()));
  return whole;
}

// Every form is recorded, and only that which is read travels. formats/quantizer.h has the layouts of the scales.
TensorParallel::Arrival TensorParallel::gather_block_scaled(const Operand& own, const Quantization& quantization,
                                                            bool columnwise) const {
  const Operand cast = produce(builder_, Source::of(own.plain), quantization);
  const Scales& of_copy = columnwise ? cast.columnwise_scales : cast.rowwise_scales;
  const Pending codes = all_gather(builder_, group_, columnwise ? cast.columnwise : cast.rowwise);
  const Pending scales = all_gather(builder_, group_, of_copy.blocks ? of_copy.blocks : of_copy.scale_inv);
  return [this, own, cast, codes, scales, columnwise] {
    Operand whole{own.rows * group_.ranks, own.columns, {}, own.tile_sums, cast.quantizer};
    const Scheme scheme = cast.quantizer->scheme;
    const Tensor gathered = scales.wait();
    const int64_t height = gathered.shape[0] / group_.ranks;
    const Shape wide{height, gathered.columns() * group_.ranks};
    if (columnwise) {
      const int64_t features = cast.columnwise.shape[0];
      whole.columnwise = side_by_side(codes.wait(), {features, whole.rows}, features);
      Tensor& blocks = whole.columnwise_scales.blocks = gathered;
      if (scheme == Scheme::kMx) blocks = side_by_side(gathered, wide, height / kBlockRows);
      if (cast.quantizer->square_columnwise) blocks = side_by_side(gathered, wide, height);
    } else {
      whole.rowwise = codes.wait();
      (scheme == Scheme::kRow ? whole.rowwise_scales.scale_inv : whole.rowwise_scales.blocks) =
          scheme == Scheme::kBlock ? side_by_side(gathered, wide, height) : gathered;
    }
    return whole;
  };
}

}  // namespace octavo
