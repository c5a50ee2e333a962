#include "blocks/experts.h"

#include "blocks/activation.h"
#include "blocks/kept_copies.h"
#include "ops/copy.h"
#include "ops/quantize/block_scaled.h"
#include "ops/quantize/dequantize.h"

namespace octavo {
namespace {

constexpr int64_t kMostExperts = int64_t{1} << 20;

// Reads each row as a matrix of `height` rows, and transposes that.
Tensor regroup_columns(Builder& builder, const Tensor& matrix, int64_t height) {
  const Tensor rows = matrix.reshape({matrix.rows(), height, matrix.columns() / height});
  return duplicate(builder, rows.swap_axes(1, 2), matrix.dtype).reshape(matrix.shape);
}

// A square's values share its scale, so the other copy has the same codes and scales in another order.
GroupedFactor transpose_squares(Builder& builder, const GroupedFactor& factor) {
  const int64_t count = factor.data.shape[0], height = factor.data.shape[1], width = factor.data.shape[2];
  const int64_t down = height / kGroupTile, across = width / kGroupTile, padded = round_up(down, 4);
  const Tensor codes = transpose_codes(builder, factor.data.reshape({count * height, width}));
  const Tensor squares = factor.scale_inv.reshape({count, down, factor.strides.row}).slice(2, 0, across);
  const Tensor scales = builder.temporary(DType::kFloat32, {count, across, padded});
  copy(builder, squares.swap_axes(1, 2), scales.slice(2, 0, down));
  return {codes.split_axis(1, count, height).swap_axes(0, 1), scales.reshape({scales.elements()}),
          ScaleStrides{across * padded, 1, padded, true}};
}

}  // namespace

ExpertWeights::ExpertWeights(Call& call, const std::string& name) : call_(call) {
  const bool separate = call.has(name + ".0");
  stack_ = separate ? call.floats(name) : call.operand(name);
  require(stack_.rank() == 3 && stack_.elements() > 0 && stack_.shape[0] <= kMostExperts, name,
          " must have shape [experts, out features, in features], with none of them 0 and at most 2^20 experts, got ",
          stack_.shape);
  if (!separate) parts_ = {stack_};
  const Shape shape{stack_.shape[1], stack_.shape[2]};
  for (int64_t expert = 0; separate && expert < stack_.shape[0]; ++expert) {
    const Tensor part = parts_.emplace_back(call.operand(text(name, '.', expert)));
    require(part.shape == shape && part.dtype == parts_[0].dtype, name, '.', expert, " must have shape ", shape,
            " and dtype ", parts_[0].dtype, ", got ", part.shape, " and ", part.dtype);
  }
  if (separate || !call.options().flag(within(name, "quantized_only"))) return;
  stored_ = read_quantized_factor(call, within(name, "rowwise"));
  stored_transposed_ = call.options().flag(within(name, "transposed"));
  const Tensor matrices = as_stored();
  const Shape padded = copy_shapes(stored_->quantizer, matrices.rows(), matrices.columns(), false).codes;
  require(stored_->data.shape == padded, name, ".rowwise must have shape ", padded, ", got ", stored_->data.shape);
}

// Squares that no two experts share lie as those of a grouped copy do.
std::optional<GroupedFactor> ExpertWeights::stored_codes() const {
  if (!stored_ || stack_.shape[1] % kGroupTile != 0 || stack_.shape[2] % kGroupTile != 0) return {};
  const Quantizer& quantizer = stored_->quantizer;
  if (quantizer.scheme != Scheme::kBlock || !quantizer.square) return {};
  const Tensor& scales = stored_->block_scales;
  return GroupedFactor{stored_->data.reshape(as_stored().shape), scales.reshape({scales.elements()}),
                       ScaleStrides{scales.elements() / stack_.shape[0], 1, scales.columns(), true}};
}

Tensor ExpertWeights::stored_values(const Quantization& quantization, const Groups* used) {
  Builder& builder = call_.builder();
  const std::optional<GroupedFactor> codes = stored_codes();
  if (codes && !quantization.quantizer && used != nullptr && 2 * used->rows <= used->count) {
    const Tensor values = decode(builder, {.rowwise = *codes}, nullptr, call_.dtype(), used);
    return stored_transposed_ ? values.swap_axes(1, 2) : values;
  }
  const bool fits_bfloat16 = stored_->quantizer.scheme == Scheme::kBlock && stored_->quantizer.rule.power_of_two;
  const DType exact = fits_bfloat16 ? DType::kBFloat16 : DType::kFloat32;
  const Tensor matrices = as_stored();
  const Tensor values = dequantize(builder, *stored_, quantization.quantizer ? exact : call_.dtype())
                            .slice(0, 0, matrices.rows())
                            .slice(1, 0, matrices.columns())
                            .split_axis(0, matrices.shape[0], matrices.shape[1]);
  return stored_transposed_ ? values.swap_axes(1, 2) : values;
}

GroupedOperand ExpertWeights::load(const Quantization& quantization, const Shortcuts& shortcuts) {
  Builder& builder = call_.builder();
  const Builder::Scope scope(builder, "weight");
  const std::optional<Quantizer>& quantizer = quantization.quantizer;
  std::vector<Tensor> parts = stored_ ? std::vector{stored_values(quantization, shortcuts.used)} : parts_;
  // Each quantized copy of a matrix is the other one of its transpose, so a transposed stack is read where it lies.
  const bool transposed = parts[0].rank() == 3 && parts[0].strides[1] == 1 && parts[0].strides[2] != 1 &&
                          (!quantizer || keeps_codes(*quantizer));
  for (Tensor& part : parts) part = dense(builder, transposed ? part.swap_axes(1, 2) : part, part.dtype);
  GroupedOperand operand = produce_weights(builder, parts, stack_.shape[0], quantization, call_.dtype(), shortcuts);
  if (transposed) {
    operand.columns = stack_.columns();
    operand.plain = operand.plain.swap_axes(1, 2);
    std::swap(operand.rowwise, operand.columnwise);
  }
  const std::optional<GroupedFactor> codes = stored_codes();
  if (codes && quantizer && quantizer->scheme == Scheme::kBlock && quantizer->square &&
      quantizer->format == codes->data.dtype) {
    operand.rowwise = *codes;
    operand.columnwise = transpose_squares(builder, *codes);
    if (stored_transposed_) std::swap(operand.rowwise, operand.columnwise);
  }
  return operand;
}

GroupedLinear::GroupedLinear(Call& call, std::string name, int64_t in_features, bool adds_bias)
    : call_(call),
      builder_(call.builder()),
      name_(std::move(name)),
      recipe_(call.options(), name_),
      weights_(call, within(name_, "weight")),
      recasts_(call.options().flag(within(name_, "recast")) || weights_.is_stored()),
      adds_bias_(adds_bias) {
  require(weights_.stack().columns() == in_features, within(name_, "weight"), " must have ", in_features,
          " columns to fit the input, got shape ", weights_.stack().shape);
  if (recipe_.quantizes()) scaling_ = call.state(within(name_, "scaling"), DType::kFloat32, {2, experts() * kSlots});
  if (recipe_.rounds_stochastically()) rounding_ = call.rounding();
  const Builder::Scope scope(builder_, name_);
  refresh_copies(call, within(name_, "weight"), weights_.parts(), weight_quantization(),
                 [&](const Quantization& gated, const Tensor& /*amax*/) {
                   require(keeps_codes(*gated.quantizer), "kept copies need the scheme tensor, row or block");
                   return weights_.load(gated);
                 });
}

Quantization GroupedLinear::quantization(Slot slot, const Chunk& chunk) const {
  const Tensor states = scaling_ ? scaling_.slice(1, chunk.first * kSlots, chunk.groups.count * kSlots) : scaling_;
  return recipe_.quantization(slot, states, chunk.rounding);
}

Tensor GroupedLinear::part_of(const Tensor& whole, const Chunk& chunk) const {
  if (!whole) return whole;
  const int64_t each = whole.shape[0] / experts();
  return whole.slice(0, chunk.first * each, chunk.groups.count * each);
}

GroupedFactor GroupedLinear::weights_of(GroupedFactor factor, const Chunk& chunk) {
  factor.data = part_of(factor.data, chunk);
  if (const int64_t skipped = chunk.first * factor.strides.group; skipped > 0) {
    const Tensor scales = factor.scale_inv.reshape({factor.scale_inv.elements()});
    factor.scale_inv = dense(builder_, scales.slice(0, skipped, scales.elements() - skipped), DType::kFloat32);
  }
  return factor;
}

void GroupedLinear::take_copy(const std::string& name, GroupedFactor& copy) {
  if (!call_.has(name) || !is_8_bit_code(copy.data.dtype) || weights_.is_stored()) return;
  copy.data = call_.exact(name, copy.data.dtype, copy.data.shape);
  copy.scale_inv = call_.exact(name + ".scale_inv", DType::kFloat32, copy.scale_inv.shape);
}

void GroupedLinear::load(const Groups& all) {
  const Builder::Scope scope(builder_, name_);
  // A few tokens, as in generation, meet few of the experts.
  weight_ = weights_.load(weight_quantization(), {.used = call_.differentiable() ? nullptr : &all});
  take_copy(within(name_, "weight.rowwise"), weight_.rowwise);
  take_copy(within(name_, "weight.columnwise"), weight_.columnwise);
  bias_ = call_.optional(within(name_, "bias"), {experts(), out_features()});
}

Tensor GroupedLinear::forward(const Groups& groups, const Source& x, const Gather& gather) {
  if (!weight_.rowwise.data) load(groups);
  const Builder::Scope scope(builder_, name_);
  Chunk chunk{0, groups, rounding_};
  if (!chunks_.empty()) {
    chunk.first = chunks_.back().first + chunks_.back().groups.count;
    if (recipe_.rounds_stochastically()) chunk.rounding = call_.rounding();
  }
  chunk.input = produce_tokens(builder_, groups, x, quantization(Slot::kInput, chunk), gather);
  chunks_.push_back(chunk);
  const Tensor bias = adds_bias_ ? dense(builder_, part_of(bias_, chunk), DType::kFloat32) : Tensor{};
  return multiply_rows(builder_, "fprop", groups, chunk.input.rowwise, weights_of(weight_.rowwise, chunk),
                       {call_.dtype(), out_features(), bias, recipe_.fast_fprop});
}

GroupedFactor GroupedLinear::backward_factor(Backward form, const GroupedOperand& operand, const Groups* groups) {
  if (form == Backward::kQuantized) return operand.columnwise;
  const bool decodes = form == Backward::kDequantized;
  // Of a stack that is stored transposed, the other copy is the dense one, and has the same values.
  if (decodes && is_8_bit_code(operand.rowwise.data.dtype) && !operand.rowwise.data.is_dense()) {
    return {decode(builder_, {.rowwise = operand.columnwise}, groups, call_.dtype())};
  }
  return {(decodes ? decode(builder_, operand, groups, call_.dtype()) : operand.plain).swap_axes(1, 2)};
}

// An expert sees few rows, so casting its weight again would cost as much as a product. Wider forms are not kept.
void GroupedLinear::load_for_backward() {
  if (recipe_.calibrates || recipe_.backward == Backward::kHighPrecision) {
    weight_ = weights_.load({});
  } else if (!is_8_bit_code(weight_.rowwise.data.dtype)) {
    weight_ = weights_.load(weight_quantization());
  } else if (recasts_ && (weights_.is_stored() || !call_.has(within(name_, "weight.columnwise")))) {
    Quantization again = weight_quantization();
    again.amax = {};
    weight_ = weights_.load(again, {.amaxes = weight_.amaxes});
  }
  transposed_weight_ = backward_factor(recipe_.backward, weight_, nullptr);
}

Tensor GroupedLinear::backward(const Source& dy, const Gather& gather, const EarlyUse& early) {
  const Chunk& chunk = chunks_.at(differentiated_++);
  GroupedOperand gradient;
  Tensor dx;
  {
    const Builder::Scope scope(builder_, name_);
    gradient = produce_tokens(builder_, chunk.groups, dy, quantization(Slot::kGradient, chunk), gather);
    if (!early) parameter_gradients(gradient, chunk);
    if (chunk.first == 0) load_for_backward();
    dx = multiply_rows(builder_, "dgrad", chunk.groups, gradient.rowwise, weights_of(transposed_weight_, chunk),
                       {call_.dtype(), chunk.input.columns, {}, recipe_.fast_dgrad});
  }
  if (!early) return dx;
  early(dx);
  const Builder::Scope scope(builder_, name_);
  parameter_gradients(gradient, chunk);
  return dx;
}

void GroupedLinear::join_gradient(const Tensor& input, Tensor& whole, const Tensor& part, const Chunk& chunk) {
  if (chunk.groups.count == experts()) return call_.gradient(input, part);
  if (!whole) whole = builder_.temporary(part.dtype, {input.rows(), input.columns()});
  if (part.buffer != whole.buffer) copy(builder_, part, part_of(whole, chunk));
  if (chunk.first + chunk.groups.count == experts()) call_.gradient(input, whole);
}

void GroupedLinear::parameter_gradients(const GroupedOperand& dy, const Chunk& chunk) {
  const Groups& groups = chunk.groups;
  Tensor receiver = weights_.stack(), residual;
  if (const std::string name = within(name_, "main_grad"); call_.has(name)) {
    receiver = call_.exact(name, call_.floats(name).dtype, receiver.shape);
    if (!call_.options().flag(within(name_, "overwrite_main_grad"))) {
      residual = dense(builder_, part_of(receiver, chunk), receiver.dtype);
    }
  }
  GroupedSpec spec{receiver.dtype, chunk.input.columns, {}, recipe_.fast_wgrad};
  if (groups.count < experts() && receiver.columns() % 8 == 0) {  // so that each part is aligned
    if (!weight_gradient_) weight_gradient_ = builder_.temporary(receiver.dtype, {receiver.rows(), receiver.columns()});
    spec.destination = part_of(weight_gradient_, chunk);
  }
  const GroupedFactor gradient =
      recipe_.wgrad == recipe_.backward ? dy.columnwise : backward_factor(recipe_.wgrad, dy, &groups);
  const GroupedFactor input = backward_factor(recipe_.wgrad, chunk.input, &groups);
  join_gradient(receiver, weight_gradient_,
                multiply_over_rows(builder_, "wgrad", groups, gradient, input, out_features(), spec, residual), chunk);
  if (!bias_) return;
  const Tensor bias = call_.input(within(name_, "bias"));
  join_gradient(bias, bias_gradient_, sum_groups(builder_, groups, dy, bias.dtype), chunk);
}

GroupedMlp::GroupedMlp(Call& call, const std::string& name, const std::string& activation, int64_t hidden_size,
                       bool adds_bias)
    : builder_(call.builder()),
      activation_(read_activation(call.options(), activation)),
      fc1_(call, within(name, "fc1"), hidden_size),
      fc2_(call, within(name, "fc2"), activated_columns(activation_, fc1_.out_features()), adds_bias),
      interleaved_(activation_.gated && call.options().flag(within(name, "interleaved"))) {
  require(fc2_.experts() == fc1_.experts() && fc2_.out_features() == hidden_size, within(name, "fc2.weight"),
          " must have ", fc1_.experts(), " experts of ", hidden_size, " rows, got ", fc2_.experts(), " of ",
          fc2_.out_features());
}

void GroupedMlp::load(const Groups& all) {
  fc1_.load(all);
  fc2_.load(all);
}

Tensor GroupedMlp::forward(const Groups& groups, const Source& x, const Gather& gather) {
  Tensor& hidden = hidden_.emplace_back(fc1_.forward(groups, x, gather));
  if (interleaved_) hidden = regroup_columns(builder_, hidden, hidden.columns() / 2);
  return fc2_.forward(groups, Source::activated(hidden, activation_));
}

Tensor GroupedMlp::backward(const Source& dy, const Gather& gather, const EarlyUse& early) {
  const Tensor hidden = hidden_.front(), d_activated = fc2_.backward(dy, gather);
  hidden_.pop_front();
  if (interleaved_) {
    const Tensor d_hidden = activation_backward(builder_, d_activated, hidden, activation_).first.plain;
    return fc1_.backward(Source::of(regroup_columns(builder_, d_hidden, 2)), {}, early);
  }
  return fc1_.backward(
      {.producer = Producer::kActivationGradient, .x = hidden, .other = d_activated, .activation = activation_}, {},
      early);
}

}  // namespace octavo
