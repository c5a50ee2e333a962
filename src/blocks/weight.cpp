#include "blocks/weight.h"

#include "blocks/kept_copies.h"
#include "ops/copy.h"
#include "ops/gemm/gemm.h"
#include "ops/quantize/block_scaled.h"
#include "ops/quantize/dequantize.h"
#include "ops/quantize/produce.h"

namespace octavo {
namespace {

bool decodes_alike(const Quantizer& a, const Quantizer& b) {
  return a.format == b.format && a.scheme == b.scheme && a.square == b.square && a.row_scaled == b.row_scaled &&
         a.rule.power_of_two == b.rule.power_of_two;
}

Tensor read_transposed(Call& call, const std::string& name, int64_t columns) {
  const Tensor weight = call.operand(name);
  require(weight.rank() == 2 && weight.shape[0] == columns, name, " must be a matrix with ", columns,
          " rows to fit the input, got shape ", weight.shape);
  return weight.swap_axes(0, 1);
}

// Each quantized copy of a matrix is the other one of its transpose.
Operand transpose(Operand operand) {
  std::swap(operand.rows, operand.columns);
  std::swap(operand.rowwise, operand.columnwise);
  std::swap(operand.rowwise_scales, operand.columnwise_scales);
  operand.plain = operand.plain.swap_axes(0, 1);
  operand.tile_sums = {};
  return operand;
}

}  // namespace

int64_t count_rows(const std::vector<Tensor>& parts) {
  int64_t rows = 0;
  for (const Tensor& part : parts) rows += part.shape[0];
  return rows;
}

DType widest_dtype(const std::vector<Tensor>& parts) {
  for (const Tensor& part : parts) {
    if (part.dtype != parts[0].dtype) return DType::kFloat32;
  }
  return parts[0].dtype;
}

Weight::Weight(Call& call, const std::string& name, int64_t columns)
    : call_(call),
      name_(name),
      columns_(columns),
      transposed_(call.options().flag("transposed_weights")),
      parts_(transposed_ ? std::vector{read_transposed(call, name, columns)} : call.parts(name, {columns})),
      last_scale_(call.state(within(name, "last_scale"), DType::kFloat32, {1})) {
  require(!parts_.empty(), "input ", name, " is required");
  rowwise_ = read_copy(within(name, "rowwise"), rows(), columns);
  if (!rowwise_) return;
  columnwise_ = read_copy(within(name, "columnwise"), columns, rows());
  quantized_only_ = call.options().flag(within(name, "quantized_only"));
}

std::optional<Factor> Weight::read_copy(const std::string& name, int64_t rows, int64_t columns) const {
  if (!call_.has(name)) return {};
  Factor copy = read_quantized_factor(call_, name);
  const Shape shape = copy_shapes(copy.quantizer, rows, columns, false).codes;
  require(copy.data.shape == shape, name, " must have shape ", shape, ", got ", copy.data.shape);
  copy.rows = rows;
  return copy;
}

Operand Weight::load(const Quantization& quantization) {
  Builder& builder = call_.builder();
  const Builder::Scope scope(builder, "weight");
  if (!quantized_only_ || !rowwise_) {
    const DType dtype = quantization.quantizer ? widest_dtype(parts_) : call_.dtype();
    if (transposed_ && !(quantization.quantizer && quantization.quantizer->row_scaled)) {
      return transpose(produce(builder, Source::of(dense(builder, parts_[0].swap_axes(0, 1), dtype)), quantization));
    }
    if (quantization.quantizer) return produce(builder, Source::joined(builder, parts_, dtype), quantization);
    return produce(builder, Source::of(concatenate(builder, parts_, dtype)), quantization);
  }
  const DType dtype = quantization.quantizer ? DType::kFloat32 : call_.dtype();
  const Tensor values = dequantize(builder, *rowwise_, dtype).slice(0, 0, rows()).slice(1, 0, columns_);
  return produce(builder, Source::of(dense(builder, values, dtype)), quantization);
}

void Weight::refresh(const Quantization& quantization) {
  refresh_copies(call_, name_, parts_, quantization, [&](const Quantization& gated, const Tensor& amax) {
    require(decodes_alike(rowwise_->quantizer, *gated.quantizer), name_, ".checksum needs copies of the recipe's kind");
    return cast_weight(call_.builder(), parts_, gated, amax);
  });
}

Factor Weight::forward(const Quantization& quantization) {
  if (rowwise_ && quantization.quantizer && decodes_alike(rowwise_->quantizer, *quantization.quantizer)) {
    takes_copies_ = true;
    return *rowwise_;
  }
  Quantization guessing = quantization;
  if (quantization.quantizer && !quantization.scale) guessing.guess = last_scale_;
  loaded_ = load(guessing);
  return over_columns(loaded_);
}

// Only a plain weight that had to be converted is kept. Any other is cast again.
Factor Weight::backward(const Recipe& recipe) {
  if (takes_copies_ && columnwise_ && recipe.backward == Backward::kQuantized) return *columnwise_;
  const Quantization again = takes_copies_ ? recipe.quantization(Slot::kWeight, {}) : loaded_.again();
  const Operand weight = again.quantizer || quantized_only_ ? load(again) : loaded_;
  return recipe.backward_factor(call_.builder(), weight, call_.dtype());
}

}  // namespace octavo
