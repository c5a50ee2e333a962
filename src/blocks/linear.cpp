#include "blocks/linear.h"

#include <algorithm>

#include "ops/copy.h"
#include "ops/gemm/thin_gemm.h"

namespace octavo {
namespace {

// Whether a GEMM for each part's gradient beats one for all and a copy of each part: it must take no more waves of
// tiles, unless each part fills the device twice.
bool multiplies_by_parts(const Target& target, const std::vector<Tensor>& parts, const Factor& dy) {
  const Quantizer& quantizer = dy.quantizer;
  const bool can_cut = quantizer.scheme == Scheme::kTensor || (quantizer.scheme == Scheme::kBlock && !quantizer.square);
  if (parts.size() == 1 || !dy.is_quantized() || !can_cut) return false;
  const int64_t wave = std::max(target.multiprocessors, 1);
  int64_t all = 0, waves = 0, fewest = kMaxElements;
  for (const Tensor& part : parts) {
    if (part.shape[0] % kQuantizedPadding != 0) return false;
    const int64_t tiles = ceil_div(part.shape[0], 128) * ceil_div(part.columns(), 256);
    all += tiles;
    waves += ceil_div(tiles, wave);
    fewest = std::min(fewest, tiles);
  }
  return fewest >= 2 * wave || (fewest > 0 && waves == ceil_div(all, wave));
}

}  // namespace

LinearBlock::LinearBlock(Call& call, const std::string& name, const Shape& shape)
    : Block(call, name, shape),
      recipe_(call.options(), name),
      weight_(call, scoped("weight"), shape.back()),
      lora_(call, name, weight_.rows(), shape.back()),
      biases_(call.parts(scoped("bias"), {})) {
  require(biases_.empty() || count_rows(biases_) == weight_.rows(), scoped("bias"), " must have ", weight_.rows(),
          " elements, got ", count_rows(biases_));
  if (lora_ && (parallel_.is_row() || parallel_.is_column())) {
    fail(OCTAVO_UNSUPPORTED, scoped("lora"), " cannot be combined with tensor parallelism");
  }
  if (recipe_.quantizes()) scaling_ = call.state(scoped("scaling"), DType::kFloat32, {2, kSlots});
  if (recipe_.rounds_stochastically()) rounding_ = call.rounding();
  shape_ = parallel_.tokens_of_result(shape);
  shape_.back() = weight_.rows();
  const Builder::Scope scope(builder_, name_);
  weight_.refresh(quantization(Slot::kWeight));
}

std::pair<Operand, Factor> LinearBlock::factors() {
  if (const std::string name = scoped("input_tap"); call_.has(name)) {
    copy(builder_, own_input_.plain, call_.exact(name, call_.dtype(), {own_input_.rows, own_input_.columns}));
  }
  const auto arrival = parallel_.gather(Slot::kInput, own_input_, quantization_of_whole(Slot::kInput));
  const Factor weight = weight_.forward(quantization(Slot::kWeight));
  const Operand x = arrival();
  whole_cast_ = x.again();
  return {x, weight};
}

GemmSpec LinearBlock::forward_spec(const Tensor& residual) {
  return {.dtype = call_.dtype(),
          .bias = biases_.empty() ? Tensor{} : concatenate(builder_, biases_, call_.dtype()),
          .residual = lora_ ? lora_.forward(own_input_.plain) : residual,
          .fast_accumulation = recipe_.fast_fprop};
}

Tensor LinearBlock::try_thin(const Operand& x, const GemmSpec& spec, const Activation& activation) {
  const std::optional<Factor> stored = call_.differentiable() ? std::nullopt : weight_.stored();
  return stored ? try_thin_gemm(builder_, "fprop", over_columns(x), *stored, spec, activation) : Tensor{};
}

Tensor LinearBlock::multiply(const Tensor& residual) {
  const Builder::Scope scope(builder_, name_);
  if (multiplies_in_ring()) {
    const Factor weight = weight_.forward(quantization(Slot::kWeight));
    const auto [y, x] = parallel_.gather_and_multiply(
        "fprop", Slot::kInput, own_input_, quantization_of_whole(Slot::kInput), weight, forward_spec(residual));
    whole_cast_ = x.again();
    return y;
  }
  const auto [x, weight] = factors();
  const GemmSpec spec = forward_spec(residual);
  const Tensor y = try_thin(x, spec);
  return y ? y : gemm(builder_, "fprop", over_columns(x), weight, spec);
}

std::pair<Tensor, Operand> LinearBlock::multiply_and_activate(const Activation& activation, const Quantization& next) {
  const Builder::Scope scope(builder_, name_);
  const auto [x, weight] = factors();
  const GemmSpec spec = forward_spec({});
  if (const Tensor y = try_thin(x, spec, activation)) {
    if (!activation.gated) return {y, produce(builder_, Source::activated(y, activation), next)};
    // Only a backward pass would read the product, and there is none.
    return {builder_.temporary(spec.dtype, {x.rows, weight_.rows()}), produce(builder_, Source::of(y), next)};
  }
  return activated_gemm(builder_, "fprop", over_columns(x), weight, spec, activation, next);
}

Operand LinearBlock::multiply_and_reduce(const Consumer& consumer) {
  Tensor sum, bias;
  {
    const Builder::Scope scope(builder_, name_);
    const auto [x, weight] = factors();
    GemmSpec spec = forward_spec({});
    bias = std::exchange(spec.bias, {});
    sum = parallel_.multiply_and_reduce("fprop", over_columns(x), weight, spec)();
  }
  return finish(builder_, sum, consumer, bias);
}

LazyMatrix LinearBlock::adding(std::function<Tensor(const Tensor&)> product) const {
  if (!lora_) return LazyMatrix::adding(builder_, std::move(product));
  return {[this, product = std::move(product)](const Consumer& consumer) {
    return finish(builder_, product({}), consumer);
  }};
}

LazyMatrix LinearBlock::forward(const LazyMatrix& x) {
  x_ = x;
  own_input_ = x.compute({.quantization = quantization(Slot::kInput), .name = scoped("input")});
  LazyMatrix y;
  if (parallel_.is_row()) {
    y.compute = [this](const Consumer& consumer) { return multiply_and_reduce(consumer); };
  } else {
    y = adding([this](const Tensor& residual) { return multiply(residual); });
    y.activate = [this](const Activation& activation, const Quantization& next) {
      return multiply_and_activate(activation, next);
    };
    if (multiplies_in_ring()) y.activate = {};
  }
  y.disposable = true;
  return y;
}

Operand LinearBlock::input_again() const { return x_.recompute ? x_.recompute(own_input_.again()) : own_input_; }

LazyMatrix LinearBlock::backward(const LazyMatrix& dy) {
  Operand gradient = dy.compute({.quantization = quantization(Slot::kGradient), .name = scoped("gradient")});
  Tensor ring_dx;
  if (const Quantization whole = quantization_of_whole(Slot::kGradient);
      parallel_.gathers_in_ring(Slot::kGradient, gradient, whole)) {
    const Builder::Scope scope(builder_, name_);
    const auto product = parallel_.gather_and_multiply("dgrad", Slot::kGradient, gradient, whole,
                                                       weight_.backward(recipe_), input_gradient_spec());
    ring_dx = product.result;
    gradient = product.whole;
  } else {
    const Builder::Scope scope(builder_, scoped("gradient"));
    gradient = parallel_.gather(Slot::kGradient, gradient, whole)();
  }
  if (parallel_.is_column()) return column_backward(gradient);
  if (lora_) {
    const Builder::Scope scope(builder_, name_);
    lora_.backward(gradient.plain);
  }
  if (x_.recompute_with_gradient) {
    x_.recompute_with_gradient([this, gradient](const Operand& x) { parameter_gradients(gradient, x); });
  } else {
    parameter_gradients(gradient, input_again());
  }
  if (ring_dx) return LazyMatrix::of(builder_, ring_dx);
  LazyMatrix dx = adding([this, gradient](const Tensor& residual) { return input_gradient(gradient, residual); });
  if (lora_ || recipe_.wgrad != recipe_.backward) return dx;
  dx.differentiate = [this, gradient](const ActivationGradient& wanted) {
    const Builder::Scope scope(builder_, name_);
    return try_activation_backward_gemm(builder_, "dgrad", over_columns(gradient), weight_.backward(recipe_),
                                        input_gradient_spec(), wanted);
  };
  return dx;
}

// x travels during the first product, and dx during the second.
LazyMatrix LinearBlock::column_backward(const Operand& dy) {
  const auto arrival = parallel_.gather_again(input_again(), whole_cast_, recipe_.wgrad);
  const Factor weight = [&] {
    const Builder::Scope scope(builder_, name_);
    return weight_.backward(recipe_);
  }();
  const auto dx = parallel_.multiply_and_reduce(scoped("dgrad"), over_columns(dy), weight, input_gradient_spec());
  parameter_gradients(dy, arrival());
  return LazyMatrix::of(builder_, dx());
}

Tensor LinearBlock::input_gradient(const Operand& dy, const Tensor& residual) {
  const Builder::Scope scope(builder_, name_);
  const Tensor term = lora_ ? lora_.input_gradient() : residual;
  return gemm(builder_, "dgrad", over_columns(dy), weight_.backward(recipe_), input_gradient_spec(term));
}

void LinearBlock::parameter_gradients(const Operand& dy, const Operand& x) {
  const Builder::Scope scope(builder_, name_);
  GemmSpec spec{.dtype = widest_dtype(weight_.parts()), .fast_accumulation = recipe_.fast_wgrad};
  std::vector<Tensor> receivers = weight_.parts();
  if (const std::string name = scoped("main_grad"); call_.has(name)) {
    const Tensor main_grad = call_.floats(name);
    const Shape shape{weight_.rows(), x.columns};
    require(main_grad.shape == shape && main_grad.is_dense(), name, " must be contiguous and of shape ", shape,
            ", got ", main_grad.shape, " with strides ", main_grad.strides);
    spec.dtype = main_grad.dtype;
    if (!call_.options().flag(scoped("overwrite_main_grad"))) spec.residual = main_grad;
    receivers = {main_grad};
  }
  if (const std::string name = scoped("gradient_tap"); call_.has(name)) {
    const Tensor tap = call_.floats(name);
    require(tap.shape == dy.plain.shape, name, " must have shape ", dy.plain.shape, ", got ", tap.shape);
    call_.gradient(tap, duplicate(builder_, dy.plain, tap.dtype));
  }
  const Factor input = recipe_.wgrad_input(builder_, x, call_.dtype());
  const Factor all = recipe_.wgrad_gradient(builder_, dy, call_.dtype());
  if (weight_.transposed()) {
    require(!call_.has(scoped("main_grad")), "option transposed_weights cannot be combined with main_grad");
    call_.gradient(receivers[0], gemm(builder_, "wgrad", input, all, spec));
  } else if (multiplies_by_parts(builder_.target(), receivers, all)) {
    int64_t first = 0;
    for (const Tensor& part : receivers) {
      const Factor own = some_rows(builder_, all, std::exchange(first, first + part.shape[0]), part.shape[0]);
      call_.gradient(part, gemm(builder_, "wgrad", own, input, spec));
    }
  } else {
    call_.gradient(receivers, gemm(builder_, "wgrad", all, input, spec));
  }
  lora_.parameter_gradients(x.plain);
  if (!biases_.empty()) call_.gradient(biases_, sum_rows(builder_, dy.tile_sums, widest_dtype(biases_)));
}

}  // namespace octavo
