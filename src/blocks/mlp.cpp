#include "blocks/mlp.h"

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
      fc2_(call, "fc2", activated_columns(activation_, fc1_.linear().out_features())) {
  fc2_.expect_out_features(hidden_size);
}

Tensor Mlp::forward(const Tensor& x, const Residual& residual) {
  hidden_ = fc1_.forward(x);
  activated_ = produce(builder_, Source::activated(hidden_, activation_), fc2_.quantization(Slot::kInput));
  return fc2_.forward(activated_, residual.of(fc1_), residual.dropout);
}

Tensor Mlp::backward(const Tensor& dy, const Bypass& bypass) {
  const Operand d_output = fc2_.output_gradient(dy);
  const auto [d_hidden, activated] =
      activation_backward(builder_, fc2_.input_gradient(d_output), hidden_, activation_,
                          fc1_.linear().quantization(Slot::kGradient), activated_.again());
  fc2_.parameter_gradients(d_output, activated);
  return fc1_.backward(d_hidden, bypass);
}

}  // namespace octavo
