#include "blocks/linear.h"

#include "ops/copy.h"
#include "ops/thin_gemm.h"

namespace octavo {

Linear::Linear(Call& call, std::string name, int64_t in_features)
    : call_(call),
      builder_(call.builder()),
      name_(std::move(name)),
      recipe_(call.options(), name_),
      weight_(call, within(name_, "weight"), in_features),
      biases_(call.parts(within(name_, "bias"), {})),
      out_features_(weight_.rows()) {
  require(biases_.empty() || count_rows(biases_) == out_features_, within(name_, "bias"), " must have ", out_features_,
          " elements, got ", count_rows(biases_));
  if (recipe_.quantizes()) scaling_ = call.state(within(name_, "scaling"), DType::kFloat32, {2, kSlots});
  if (recipe_.rounds_stochastically()) rounding_ = call.rounding();
}

void Linear::expect_out_features(int64_t expected) const {
  require(out_features_ == expected, within(name_, "weight"), " must have ", expected, " rows, got ", out_features_);
}

std::pair<Operand, Factor> Linear::factors(const Operand& own) {
  if (const std::string name = within(name_, "input_tap"); call_.has(name)) {
    copy(builder_, own.plain, call_.exact(name, call_.dtype(), {own.rows, own.columns}));
  }
  const auto arrival = parallel_.gather(Slot::kInput, own, quantization_of_whole(Slot::kInput));
  const Factor weight = weight_.forward(quantization(Slot::kWeight));
  const Operand x = arrival();
  input_again_ = x.again();
  return {x, weight};
}

GemmSpec Linear::forward_spec(const Tensor& residual) {
  return {.dtype = call_.dtype(),
          .bias = biases_.empty() ? Tensor{} : concatenate(builder_, biases_, call_.dtype()),
          .residual = residual,
          .fast_accumulation = recipe_.fast_fprop};
}

Tensor Linear::try_thin(const Operand& x, const GemmSpec& spec, const Activation& activation) {
  const std::optional<Factor> stored = call_.differentiable() ? std::nullopt : weight_.stored();
  return stored ? try_thin_gemm(builder_, "fprop", over_columns(x), *stored, spec, activation) : Tensor{};
}

std::pair<Tensor, Operand> Linear::forward(const Operand& own, const Activation& activation, const Quantization& next) {
  require(!parallel_.is_row(), "option ", within(name_, "split"), " must be column, got row");
  const Builder::Scope scope(builder_, name_);
  const auto [x, weight] = factors(own);
  const GemmSpec spec = forward_spec({});
  if (const Tensor y = try_thin(x, spec, activation)) {
    if (!activation.gated) return {y, produce(builder_, Source::activated(y, activation), next)};
    // Only a backward pass would read the product, and there is none.
    return {builder_.temporary(spec.dtype, {x.rows, out_features_}), produce(builder_, Source::of(y), next)};
  }
  return activated_gemm(builder_, "fprop", over_columns(x), weight, spec, activation, next);
}

Tensor Linear::forward(const Operand& own, const Tensor& residual, const DropoutSite& dropout) {
  const Builder::Scope scope(builder_, name_);
  dropout_ = dropout;
  const auto [x, weight] = factors(own);
  const GemmSpec spec = forward_spec(dropout ? Tensor{} : residual);
  if (parallel_.is_row()) {
    const GemmSpec bare{.dtype = spec.dtype, .fast_accumulation = spec.fast_accumulation};
    const Tensor sum = parallel_.reduce(gemm(builder_, "fprop", over_columns(x), weight, bare)).wait();
    return produce(builder_, Source::combination(sum, spec.bias, dropout, residual)).plain;
  }
  Tensor y = try_thin(x, spec);
  if (!y) y = gemm(builder_, "fprop", over_columns(x), weight, spec);
  return dropout ? produce(builder_, Source::combination(y, {}, dropout, residual)).plain : y;
}

Operand Linear::output_gradient(const Tensor& gradient) {
  const Builder::Scope scope(builder_, within(name_, "gradient"));
  const Operand own = produce(builder_, Source::combination(gradient, {}, dropout_, {}), quantization(Slot::kGradient));
  return parallel_.gather(Slot::kGradient, own, quantization_of_whole(Slot::kGradient))();
}

// In a column layer, x travels during the first product and dx during the second.
Tensor Linear::backward(const Operand& dy, const Operand& x, const Tensor& residual) {
  if (!parallel_.is_column()) {
    parameter_gradients(dy, x);
    return input_gradient(dy, residual);
  }
  const auto arrival = parallel_.gather_again(x, input_again_, recipe_.backward);
  const Pending dx = parallel_.reduce(input_gradient(dy));
  parameter_gradients(dy, arrival());
  return produce(builder_, Source::combination(dx.wait(), {}, {}, residual)).plain;
}

Tensor Linear::input_gradient(const Operand& dy, const Tensor& residual) {
  const Builder::Scope scope(builder_, name_);
  return gemm(builder_, "dgrad", over_columns(dy), weight_.backward(recipe_),
              {.dtype = call_.dtype(), .residual = residual, .fast_accumulation = recipe_.fast_dgrad});
}

void Linear::parameter_gradients(const Operand& dy, const Operand& x) {
  const Builder::Scope scope(builder_, name_);
  GemmSpec spec{.dtype = widest_dtype(weight_.parts()), .fast_accumulation = recipe_.fast_wgrad};
  std::vector<Tensor> receivers = weight_.parts();
  if (const std::string name = within(name_, "main_grad"); call_.has(name)) {
    const Tensor main_grad = call_.floats(name);
    const Shape shape{out_features_, x.columns};
    require(main_grad.shape == shape && main_grad.is_dense(), name, " must be contiguous and of shape ", shape,
            ", got ", main_grad.shape, " with strides ", main_grad.strides);
    spec.dtype = main_grad.dtype;
    if (!call_.options().flag(within(name_, "overwrite_main_grad"))) spec.residual = main_grad;
    receivers = {main_grad};
  }
  if (const std::string name = within(name_, "gradient_tap"); call_.has(name)) {
    const Tensor tap = call_.floats(name);
    require(tap.shape == dy.plain.shape, name, " must have shape ", dy.plain.shape, ", got ", tap.shape);
    call_.gradient(tap, duplicate(builder_, dy.plain, tap.dtype));
  }
  const Factor input = recipe_.backward_factor(builder_, x, call_.dtype());
  if (weight_.transposed()) {
    require(!call_.has(within(name_, "main_grad")), "option transposed_weights cannot be combined with main_grad");
    call_.gradient(receivers[0], gemm(builder_, "wgrad", input, over_rows(dy), spec));
  } else {
    call_.gradient(receivers, gemm(builder_, "wgrad", over_rows(dy), input, spec));
  }
  if (!biases_.empty()) call_.gradient(biases_, sum_rows(builder_, dy.tile_sums, widest_dtype(biases_)));
}

}  // namespace octavo
