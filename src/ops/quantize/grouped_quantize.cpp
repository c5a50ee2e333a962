#include "ops/copy.h"
#include "ops/gemm/gemm.h"
#include "ops/gemm/groups.h"
#include "ops/quantize/dequantize.h"

namespace octavo {
namespace {

using Quantize = Kernel<GroupedQuantizeArgs>;

// Where the scales of a copy of [rows, depth] go, and how many there are. A group of tokens is a range of `rows` in
// the row-wise copy and of `depth` in the other, so a scale that spans less than that range needs no axis for groups.
std::pair<ScaleStrides, int64_t> place_scales(const Quantizer& quantizer, int64_t groups, bool tokens, bool columnwise,
                                              int64_t rows, int64_t depth) {
  const int64_t blocks = depth / kGroupTile;
  if (quantizer.scheme == Scheme::kTensor) return {{.group = 1}, groups};
  if (quantizer.scheme == Scheme::kRow) {
    if (tokens && !columnwise) return {{.row = 1}, rows};
    return {{.group = rows, .row = 1}, groups * rows};
  }
  const int64_t width = round_up(blocks, 4), each = rows / kGroupTile * width;
  if (tokens && columnwise && quantizer.square_columnwise) return {{0, 1, width, true}, each};
  // Other squares of tokens are a product's first factor, which has a scale for each row.
  if (tokens) return {{.block = rows, .row = 1}, blocks * rows};
  if (!quantizer.square) return {{blocks * rows, rows, 1}, groups * blocks * rows};
  return {{each, 1, width, true}, groups * each};
}

// The padded values go through the dense quantizer, whose blocks never straddle two groups.
void emulate(Builder& builder, const Quantization& quantization, GroupedOperand& operand) {
  const int64_t matrices = operand.plain.shape[0], height = operand.plain.shape[1], width = operand.plain.shape[2];
  const Operand whole = produce(builder, Source::of(operand.plain.reshape({matrices * height, width})), quantization);
  auto decoded = [&](Factor factor, bool columnwise) {
    GroupedFactor result{.scale_inv = std::exchange(factor.scale_inv, {}),
                         .emulation = "emulated in bfloat16: grouped products have no MXFP8 or NVFP4 kernel"};
    const Tensor values = dequantize(builder, factor, DType::kBFloat16);
    result.data =
        columnwise ? values.split_axis(1, matrices, height).swap_axes(0, 1) : values.split_axis(0, matrices, height);
    if (factor.quantizer.scales_rows(columnwise)) result.strides = {.group = matrices > 1 ? height : 0, .row = 1};
    return result;
  };
  operand.rowwise = decoded(over_columns(whole), false);
  operand.columnwise = decoded(over_rows(whole), true);
}

// `bind` ties a kernel to its source, and sets the shape of the result.
template <class Bind>
GroupedOperand quantize(Builder& builder, int64_t groups, bool tokens, int64_t columns,
                        const Quantization& quantization, const Bind& bind, const Tensor& amaxes = {}) {
  constexpr float kLargestBFloat16 = 0x1.FEp127F;
  const std::optional<Quantizer>& quantizer = quantization.quantizer;
  const bool casts = quantizer && keeps_codes(*quantizer);
  if (quantizer) require_kernels(builder.target(), quantizer->format);
  Quantize measure, cast;
  for (Quantize* pass : {&measure, &cast}) {
    GroupedQuantizeArgs& args = **pass;
    args.slots = 1;
    args.width = round_up(columns, kGroupTile);
    bind(*pass);
    args.overflow_scale = args.dtype == DType::kBFloat16 ? kLargestBFloat16 : kLargestFloat;
    if (casts) args.quantizer = *quantizer;
    pass->read(args.known, quantization.scale);
    quantization.gate.bind(*pass);
  }
  const int64_t matrices = cast->matrices, height = cast->height, width = cast->width;
  require(matrices * height < (int64_t{1} << 31), "the groups must have fewer than 2^31 rows with their padding, got ",
          matrices * height);
  measure->measure = true;
  cast->fills = quantizer && !casts;
  GroupedOperand operand{columns, builder.temporary(cast->dtype, {matrices, height, width}),
                         builder.temporary(DType::kFloat32, {height / kGroupTile, width})};
  operand.rowwise = {operand.plain};
  operand.columnwise = {operand.plain.swap_axes(1, 2)};
  cast.offer(cast->plain, operand.plain);
  cast.offer(cast->tile_sums, operand.tile_sums);
  if (casts) {
    cast.update(cast->recorded, quantization.amax);
  } else {
    measure.write(measure->recorded, quantization.amax);
  }

  Tensor measured = amaxes;
  for (int direction = 0; direction < 2 && casts; ++direction) {
    const int64_t rows = direction == 0 ? height : width, depth = direction == 0 ? width : height;
    const auto [strides, scales] = place_scales(*quantizer, groups, tokens, direction == 1, rows, depth);
    GroupedFactor& factor = direction == 0 ? operand.rowwise : operand.columnwise;
    factor = {builder.temporary(quantizer->format, {matrices, rows, depth}),
              builder.temporary(DType::kFloat32, {scales}), strides};
    GroupedCopy& copy = cast->copies[direction];
    copy.strides = measure->copies[direction].strides = strides;
    if (quantizer->scheme == Scheme::kRow || (quantizer->scheme == Scheme::kTensor && direction == 0 && !amaxes)) {
      measured = builder.zeros(DType::kFloat32, {scales});
      measure.write(measure->copies[direction].amax, measured);
    }
    cast.read(copy.measured, measured);
    cast.offer(copy.codes, factor.data);
    cast.offer(copy.scale_inv, factor.scale_inv);
  }
  measure.record(builder, "measure");
  if (casts && quantizer->scheme == Scheme::kTensor) operand.amaxes = duplicate(builder, measured, DType::kFloat32);
  cast.record(builder, name_of(cast->producer));
  if (cast->fills) emulate(builder, quantization, operand);
  return operand;
}

bool fuses(const Target& target, const Source& source) {
  if (source.producer == Producer::kCopy) return true;
  const bool gated = source.activation.gated, split = gated && source.producer == Producer::kActivationGradient;
  const int64_t columns = source.x.columns() / (gated ? 2 : 1);
  return target.is_cuda() && source.x.dtype != DType::kFloat32 && source.x.rows() > 0 &&
         columns % (split ? kGroupTile : 8) == 0;
}

Tensor list_addresses(Builder& builder, const std::vector<Tensor>& parts) {
  const auto count = static_cast<int64_t>(parts.size());
  Tensor list = builder.temporary(DType::kInt64, {count});
  for (int64_t start = 0; start < count; start += ListAddressesArgs::kMost) {
    Kernel<ListAddressesArgs> kernel;
    kernel->tasks = lesser<int64_t>(count - start, ListAddressesArgs::kMost);
    kernel.write(kernel->list, list.slice(0, start, kernel->tasks));
    for (int64_t i = 0; i < kernel->tasks; ++i) kernel.read(kernel->addresses[i], parts[start + i]);
    kernel.record(builder, "list");
  }
  return list;
}

}  // namespace

bool keeps_codes(const Quantizer& quantizer) { return quantizer.scheme <= Scheme::kBlock; }

GroupedOperand produce_tokens(Builder& builder, const Groups& groups, const Source& source,
                              const Quantization& quantization, const Gather& gather) {
  if (!fuses(builder.target(), source)) {
    const Operand stored = source.producer == Producer::kActivationGradient
                               ? activation_backward(builder, source.other, source.x, source.activation).first
                               : produce(builder, source);
    return produce_tokens(builder, groups, Source::of(stored.plain), quantization);
  }
  const bool halves = source.producer == Producer::kActivation && source.activation.gated;
  return quantize(builder, groups.count, true, source.x.columns() / (halves ? 2 : 1), quantization,
                  [&](Quantize& kernel) {
                    source.bind(kernel);
                    kernel->matrices = 1;
                    kernel->height = groups.tiles.shape[0] * kGroupTile;
                    kernel->slots = gather.slots;
                    kernel.read(kernel->tiles, groups.tiles);
                    kernel.read(kernel->entries, gather.entries);
                    kernel.read(kernel->factors, gather.factors);
                  });
}

GroupedOperand produce_weights(Builder& builder, const std::vector<Tensor>& parts, int64_t count,
                               const Quantization& quantization, DType dtype, const Shortcuts& shortcuts) {
  const Tensor& first = parts[0];
  const int64_t columns = first.columns(), rows = first.rows() / (parts.size() == 1 ? count : 1);
  const Tensor list = parts.size() == 1 ? Tensor{} : list_addresses(builder, parts);
  GroupedOperand operand = quantize(
      builder, count, false, columns, quantization,
      [&](Quantize& kernel) {
        Source::of(first.reshape({first.rows(), columns})).bind(kernel);
        kernel->rows = rows;
        kernel->matrices = count;
        kernel->height = round_up(rows, kGroupTile);
        kernel.read(kernel->parts, list);
        if (shortcuts.used != nullptr && quantization.quantizer && keeps_codes(*quantization.quantizer) &&
            !quantization.amax) {
          kernel.read(kernel->used, shortcuts.used->starts);
        }
      },
      shortcuts.amaxes);
  // A stack whose rows are aligned can be multiplied where it is.
  if (!list && columns % 8 == 0) operand.plain = first.reshape({count, rows, columns});
  operand.plain = dense(builder, operand.plain, dtype);
  if (!quantization.quantizer) {
    operand.rowwise = {operand.plain};
    operand.columnwise = {operand.plain.swap_axes(1, 2)};
  }
  return operand;
}

Tensor decode(Builder& builder, const GroupedOperand& operand, const Groups* groups, DType dtype, const Groups* used) {
  const GroupedFactor& copy = operand.rowwise;
  const Tensor rows = copy.data.reshape({copy.data.rows(), copy.data.columns()});
  if (rows.dtype == DType::kInt8) {  // its scales are one for each of these rows, as a dense copy's are
    const Quantizer quantizer{.format = rows.dtype, .scheme = Scheme::kRow};
    return dequantize(builder, {rows, copy.scale_inv, rows.shape[0], {}, quantizer}, dtype).reshape(copy.data.shape);
  }
  if (!copy.emulation.empty()) {
    const Tensor wide = dense(builder, rows, DType::kFloat32);
    return rescale(builder, wide, copy.scale_inv, {}, {}, {}, dtype).reshape(copy.data.shape);
  }
  Tensor values = builder.temporary(dtype, copy.data.shape);
  Kernel<GroupedDecodeArgs> kernel;
  *kernel = {.tasks = rows.shape[0],
             .height = copy.data.shape[1],
             .width = rows.shape[1],
             .strides = copy.strides,
             .format = rows.dtype,
             .dtype = dtype};
  if (groups != nullptr) kernel.read(kernel->tiles, groups->tiles);
  if (used != nullptr) kernel.read(kernel->used, used->starts);
  kernel.read(kernel->codes, rows);
  kernel.read(kernel->scale_inv, copy.scale_inv);
  kernel.write(kernel->to, values);
  kernel.record(builder, "dequantize");
  return values;
}

}  // namespace octavo
