#include "blocks/experts.h"

#include "blocks/activation.h"
#include "ops/copy.h"

namespace octavo {
namespace {

constexpr int64_t kMostExperts = int64_t{1} << 20;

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
}

GroupedOperand ExpertWeights::load(const Quantization& quantization) {
  Builder& builder = call_.builder();
  const Builder::Scope scope(builder, "weight");
  std::vector<Tensor> parts = parts_;
  for (Tensor& part : parts) part = dense(builder, part, part.dtype);
  return produce_weights(builder, parts, stack_.shape[0], quantization, call_.dtype());
}

GroupedLinear::GroupedLinear(Call& call, std::string name, int64_t in_features)
    : call_(call),
      builder_(call.builder()),
      name_(std::move(name)),
      recipe_(call.options(), name_),
      weights_(call, within(name_, "weight")) {
  require(weights_.stack().columns() == in_features, within(name_, "weight"), " must have ", in_features,
          " columns to fit the input, got shape ", weights_.stack().shape);
  if (recipe_.quantizes()) scaling_ = call.state(within(name_, "scaling"), DType::kFloat32, {2, experts() * kSlots});
  if (recipe_.rounds_stochastically()) rounding_ = call.rounding();
}

Quantization GroupedLinear::quantization(Slot slot) const { return recipe_.quantization(slot, scaling_, rounding_); }

void GroupedLinear::take_copy(const std::string& name, GroupedFactor& copy) {
  if (!call_.has(name) || !is_fp8(copy.data.dtype)) return;
  copy.data = call_.exact(name, copy.data.dtype, copy.data.shape);
  copy.scale_inv = call_.exact(name + ".scale_inv", DType::kFloat32, copy.scale_inv.shape);
}

Tensor GroupedLinear::forward(const Groups& groups, const Source& x, const Gather& gather) {
  const Builder::Scope scope(builder_, name_);
  groups_ = groups;
  weight_ = weights_.load(quantization(Slot::kWeight));
  take_copy(within(name_, "weight.rowwise"), weight_.rowwise);
  take_copy(within(name_, "weight.columnwise"), weight_.columnwise);
  const Tensor bias = call_.optional(within(name_, "bias"), {experts(), out_features()});
  input_ = produce_tokens(builder_, groups, x, quantization(Slot::kInput), gather);
  return multiply_rows(builder_, "fprop", groups, input_.rowwise, weight_.rowwise,
                       {call_.dtype(), out_features(), dense(builder_, bias, DType::kFloat32), recipe_.fast_fprop});
}

GroupedFactor GroupedLinear::backward_factor(const GroupedOperand& operand, const Groups* groups) {
  if (recipe_.backward == Backward::kQuantized || recipe_.calibrates) return operand.columnwise;
  const bool decodes = recipe_.backward == Backward::kDequantized;
  return {(decodes ? decode(builder_, operand, groups, call_.dtype()) : operand.plain).swap_axes(1, 2)};
}

Tensor GroupedLinear::backward(const Source& dy, const Gather& gather) {
  const Builder::Scope scope(builder_, name_);
  const GroupedOperand gradient = produce_tokens(builder_, groups_, dy, quantization(Slot::kGradient), gather);
  parameter_gradients(gradient);
  // An expert sees few rows, so casting its weight again would cost as much as a product. Wider forms are not kept.
  if (recipe_.calibrates || recipe_.backward == Backward::kHighPrecision) {
    weight_ = weights_.load({});
  } else if (!is_fp8(weight_.rowwise.data.dtype)) {
    weight_ = weights_.load(quantization(Slot::kWeight));
  }
  return multiply_rows(builder_, "dgrad", groups_, gradient.rowwise, backward_factor(weight_, nullptr),
                       {call_.dtype(), input_.columns, {}, recipe_.fast_dgrad});
}

void GroupedLinear::parameter_gradients(const GroupedOperand& dy) {
  Tensor receiver = weights_.stack(), residual;
  if (const std::string name = within(name_, "main_grad"); call_.has(name)) {
    receiver = call_.exact(name, call_.floats(name).dtype, receiver.shape);
    if (!call_.options().flag(within(name_, "overwrite_main_grad"))) residual = receiver;
  }
  const GroupedSpec spec{receiver.dtype, input_.columns, {}, recipe_.fast_wgrad};
  call_.gradient(receiver, multiply_over_rows(builder_, "wgrad", groups_, dy.columnwise,
                                              backward_factor(input_, &groups_), out_features(), spec, residual));
  if (!call_.has(within(name_, "bias"))) return;
  const Tensor bias = call_.input(within(name_, "bias"));
  call_.gradient(bias, sum_groups(builder_, groups_, dy, bias.dtype));
}

GroupedMlp::GroupedMlp(Call& call, const std::string& name, const std::string& activation, int64_t hidden_size)
    : activation_(read_activation(call.options(), activation)),
      fc1_(call, within(name, "fc1"), hidden_size),
      fc2_(call, within(name, "fc2"), activated_columns(activation_, fc1_.out_features())) {
  require(fc2_.experts() == fc1_.experts() && fc2_.out_features() == hidden_size, within(name, "fc2.weight"),
          " must have ", fc1_.experts(), " experts of ", hidden_size, " rows, got ", fc2_.experts(), " of ",
          fc2_.out_features());
}

Tensor GroupedMlp::forward(const Groups& groups, const Source& x, const Gather& gather) {
  hidden_ = fc1_.forward(groups, x, gather);
  return fc2_.forward(groups, Source::activated(hidden_, activation_));
}

Tensor GroupedMlp::backward(const Source& dy, const Gather& gather) {
  const Tensor d_activated = fc2_.backward(dy, gather);
  return fc1_.backward(
      {.producer = Producer::kActivationGradient, .x = hidden_, .other = d_activated, .activation = activation_});
}

}  // namespace octavo
