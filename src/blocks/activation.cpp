#include "blocks/activation.h"

#include "ops/gemm/gemm.h"
#include "ops/quantize/dequantize.h"

namespace octavo {

Activation read_activation(Options& options, const std::string& block) {
  constexpr float kGeluAlpha = 1.5957691216F;  // 2 * sqrt(2 / pi), since (1 + tanh(u)) / 2 = sigmoid(2u)
  constexpr float kGeluBeta = kGeluAlpha * 0.044715F;
  constexpr float kQuickAlpha = 1.702F;
  auto activation = options.choice<Activation>(within(block, "activation"),
                                               {{"gelu", {Curve::kSwish, false, kGeluAlpha, kGeluBeta}},
                                                {"geglu", {Curve::kSwish, true, kGeluAlpha, kGeluBeta}},
                                                {"qgelu", {Curve::kSwish, false, kQuickAlpha}},
                                                {"qgeglu", {Curve::kSwish, true, kQuickAlpha}},
                                                {"silu", {Curve::kSwish, false}},
                                                {"swiglu", {Curve::kSwish, true}},
                                                {"clamped_swiglu", {Curve::kClampedSwish, true, kQuickAlpha, 0, 7, 1}},
                                                {"relu", {Curve::kRelu, false}},
                                                {"reglu", {Curve::kRelu, true}},
                                                {"srelu", {Curve::kSquaredRelu, false}},
                                                {"sreglu", {Curve::kSquaredRelu, true}},
                                                {"glu", {Curve::kSigmoid, true}}});
  if (activation.curve == Curve::kClampedSwish) {
    auto read = [&](const char* key, float least, float& value) {
      value = static_cast<float>(options.real(within(block, key), least, kLargestFloat, value));
    };
    read("limit", 0, activation.limit);
    read("alpha", -kLargestFloat, activation.alpha);
    read("glu_linear_offset", -kLargestFloat, activation.offset);
  }
  return activation;
}

int64_t activated_columns(const Activation& activation, int64_t columns) {
  require(!activation.gated || columns % 2 == 0, "a gated activation needs an even number of features, got ", columns);
  return activation.gated ? columns / 2 : columns;
}

ActivationBlock::ActivationBlock(Call& call, const std::string& name, const Shape& shape)
    : Block(call, name, shape),
      activation_(read_activation(call.options(), name)),
      saves_fp8_(call.options().flag(scoped("save_hidden_in_fp8"))) {
  shape_.back() = activated_columns(activation_, shape.back());
}

Operand ActivationBlock::apply(const LazyMatrix& x, const Quantization& quantization) {
  Operand y;
  if (x.activate) {
    std::tie(x_, y) = x.activate(activation_, quantization);
  } else {
    x_ = x.plain();
    const Builder::Scope scope(builder_, name_);
    y = produce(builder_, Source::activated(x_, activation_), quantization);
  }
  if (saves_fp8_) {
    const Builder::Scope scope(builder_, scoped("hidden"));
    const Quantizer blocks{.rule = {.target = largest_value(DType::kE4M3), .power_of_two = true},
                           .scheme = Scheme::kBlock};
    quantized_x_ = over_columns(produce(builder_, Source::of(x_), {blocks}));
  }
  repeated_cast_ = y.again();
  return y;
}

const Tensor& ActivationBlock::saved_input() {
  if (!quantized_x_) return x_;
  const Builder::Scope scope(builder_, scoped("hidden"));
  const Tensor padded = dequantize(builder_, *std::exchange(quantized_x_, {}), x_.dtype);
  return x_ = padded.slice(0, 0, x_.rows()).slice(1, 0, x_.columns());
}

LazyMatrix ActivationBlock::forward(const LazyMatrix& x) {
  LazyMatrix y =
      LazyMatrix::casting(builder_, [this, x](const Quantization& quantization) { return apply(x, quantization); });
  y.recompute = [this](const Quantization& quantization) {
    const Source source = Source::activated(saved_input(), activation_);
    const Builder::Scope scope(builder_, name_);
    return produce(builder_, source, quantization);
  };
  y.recompute_with_gradient = [this](LazyMatrix::Use use) { use_result_ = std::move(use); };
  return y;
}

// One kernel reads x once for both the gradient and the result, which the next layer's weight gradient needs.
Operand ActivationBlock::differentiate(const LazyMatrix& dy, const Quantization& quantization) {
  const ActivationGradient wanted{saved_input(), activation_, quantization,
                                  use_result_ ? repeated_cast_ : Quantization{}};
  auto results = dy.differentiate ? dy.differentiate(wanted) : std::nullopt;
  if (!results) {
    const Tensor plain = dy.plain();
    const Builder::Scope scope(builder_, name_);
    results = activation_backward(builder_, plain, wanted.x, activation_, quantization, wanted.value);
  }
  const auto& [dx, y] = *results;
  if (use_result_) use_result_(y);
  return dx;
}

LazyMatrix ActivationBlock::backward(const LazyMatrix& dy) {
  const LazyMatrix given = dy.differentiate ? dy : LazyMatrix::of(builder_, dy.plain());
  return LazyMatrix::casting(
      builder_, [this, given](const Quantization& quantization) { return differentiate(given, quantization); });
}

}  // namespace octavo
