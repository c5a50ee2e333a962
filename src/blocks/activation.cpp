#include "blocks/mlp.h"

#include "ops/dequantize.h"

namespace octavo {

Activation read_activation(Options& options) {
  constexpr float kGeluAlpha = 1.5957691216F;  // 2 * sqrt(2 / pi), since (1 + tanh(u)) / 2 = sigmoid(2u)
  constexpr float kGeluBeta = kGeluAlpha * 0.044715F;
  constexpr float kQuickAlpha = 1.702F;
  auto activation =
      options.choice<Activation>("activation", {{"gelu", {Curve::kSwish, false, kGeluAlpha, kGeluBeta}},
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
      value = static_cast<float>(options.real(key, least, kLargestFloat, value));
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

Mlp::Mlp(Call& call, int64_t hidden_size)
    : builder_(call.builder()),
      activation_(read_activation(call.options())),
      fc1_(call, "fc1", hidden_size),
      fc2_(call, "fc2", activated_columns(activation_, fc1_.linear().out_features())),
      saves_fp8_(call.options().flag("save_hidden_in_fp8")) {
  fc2_.expect_out_features(hidden_size);
}

Tensor Mlp::forward(const Tensor& x, const Residual& residual) {
  std::tie(hidden_, activated_) = fc1_.linear().forward(fc1_.prepare(x), activation_, fc2_.quantization(Slot::kInput));
  if (saves_fp8_) {
    const Builder::Scope scope(builder_, "hidden");
    const Quantizer blocks{.rule = {.target = largest_value(DType::kE4M3), .power_of_two = true},
                           .scheme = Scheme::kBlock};
    quantized_hidden_ = over_columns(produce(builder_, Source::of(hidden_), {blocks}));
  }
  return fc2_.forward(activated_, residual.of(fc1_), residual.dropout);
}

Tensor Mlp::backward(const Tensor& dy, const Bypass& bypass) {
  const Operand d_output = fc2_.output_gradient(dy);
  const Tensor d_activated = fc2_.input_gradient(d_output);
  if (saves_fp8_) {
    const Builder::Scope scope(builder_, "hidden");
    const Tensor padded = dequantize(builder_, quantized_hidden_, hidden_.dtype);
    hidden_ = padded.slice(0, 0, hidden_.rows()).slice(1, 0, hidden_.columns());
  }
  const auto [d_hidden, activated] = activation_backward(
      builder_, d_activated, hidden_, activation_, fc1_.linear().quantization(Slot::kGradient), activated_.again());
  fc2_.parameter_gradients(d_output, activated);
  return fc1_.backward(d_hidden, bypass);
}

}  // namespace octavo
