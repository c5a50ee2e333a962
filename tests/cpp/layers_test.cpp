// Whole layers, forward and backward.
#include <thread>

#include "back_ends.h"

namespace octavo::tests {
namespace {

constexpr const char* kHybrid = "input.format=e4m3 weight.format=e4m3 gradient.format=e5m2";
// Hopper's FP8 tensor cores keep about 14 bits of a sum. A wrong scale or format is off by over 1e-2.
constexpr double kFp8SumTolerance = 1e-3;
// A layer chains about ten ops, whose errors add like a random walk.
constexpr double kLayerDepth = 3;

TEST_P(BackEnd, RunsALinearLayer) {
  for (const Format& format : kComputeFormats) {
    for (const Sizes& sizes : {Sizes{0, 4, 3}, {1, 1, 1}, {32, 48, 16}, {67, 19, 35}}) {
      const Arrays inputs{{"x", Array::random(format, {2, sizes[0], sizes[1]})},
                          {"weight", Array::random(format, {sizes[2], sizes[1]})},
                          {"bias", Array::random(format, {sizes[2]})}};
      expect_matches("linear", "", inputs,
                     [&](Variables& in) { return reference::linear(in["x"], in["weight"], in["bias"], sizes[1]); });
    }
  }
}

// Checks the three products of a linear layer, given its operands as they are after quantization.
void expect_products(const Doubles& x, const Doubles& weight, const Doubles& dy, const Array& y,
                     const Arrays& gradients) {
  const int64_t rows = y.shape[0], outs = y.shape[1], ins = std::ssize(x) / rows;
  Doubles expected_y(rows * outs), dx(x.size()), dweight(weight.size());
  for (int64_t r = 0; r < rows; ++r) {
    for (int64_t o = 0; o < outs; ++o) {
      for (int64_t i = 0; i < ins; ++i) {
        expected_y[r * outs + o] += x[r * ins + i] * weight[o * ins + i];
        dx[r * ins + i] += dy[r * outs + o] * weight[o * ins + i];
        dweight[o * ins + i] += dy[r * outs + o] * x[r * ins + i];
      }
    }
  }
  EXPECT_TRUE(is_close(y, expected_y, kFp8SumTolerance));
  EXPECT_TRUE(is_close(gradients.at("x"), dx, kFp8SumTolerance));
  EXPECT_TRUE(is_close(gradients.at("weight"), dweight, kFp8SumTolerance));
}

TEST_P(BackEnd, RunsALinearLayerWithCurrentScaling) {
  for (const Sizes& sizes : {Sizes{32, 48, 16}, {131, 19, 150}}) {
    const Array x = Array::random(kFloat32, {sizes[0], sizes[1]}, 3);
    const Array weight = Array::random(kFloat32, {sizes[2], sizes[1]}, 0.1);
    const Array dy = Array::random(kFloat32, {sizes[0], sizes[2]}, 1e-4);
    Session session(device(), "linear", kHybrid, {{"x", x}, {"weight", weight}}, {"x", "weight"});
    const Array y = session.forward().at("y");
    auto quantized = [](const Array& array, const Format& format) {
      return reference::quantized(array.values(), format, reference::current_scale(array.values(), format));
    };
    expect_products(quantized(x, kE4M3), quantized(weight, kE4M3), quantized(dy, kE5M2), y, session.backward(dy));
  }
}

TEST_P(BackEnd, RunsALinearLayerWithDelayedScaling) {
  const Array x = Array::random(kFloat32, {40, 24}, 3), weight = Array::random(kFloat32, {20, 24}, 0.1);
  const Array dy = Array::random(kFloat32, {40, 20});
  const Array scaling = Array::of(kFloat32, {2, 3}, {200, 1000, 300, 0, 0, 0});  // the input's scale makes it saturate
  Session session(device(), "linear", kHybrid, {{"x", x}, {"weight", weight}, {"scaling", scaling}}, {"x", "weight"});
  const Array y = session.forward().at("y");
  expect_products(reference::quantized(x.values(), kE4M3, 200), reference::quantized(weight.values(), kE4M3, 1000),
                  reference::quantized(dy.values(), kE5M2, 300), y, session.backward(dy));
  Doubles state{200, 1000, 300};
  for (const Array* operand : {&x, &weight, &dy}) {
    double& amax = state.emplace_back();
    for (const double value : operand->values()) amax = std::max(amax, std::fabs(value));
  }
  EXPECT_EQ(session.input("scaling").values(), state);
}

// A causal layer: either like Llama's (RMSNorm, RoPE, SwiGLU, no bias) or like GPT-2's (LayerNorm, GELU, biases).
struct Layer {
  bool llama;
  int64_t batch, sequence, hidden, heads, groups, head_size, inner;

  [[nodiscard]] int64_t packed() const { return (heads + 2 * groups) * head_size; }
  [[nodiscard]] int64_t widened() const { return llama ? 2 * inner : inner; }

  [[nodiscard]] std::string options() const {
    return "layout=bshd window_right=0 heads=" + std::to_string(heads) + " groups=" + std::to_string(groups) +
           " head_size=" + std::to_string(head_size) +
           (llama ? " qkv.normalization=RMSNorm fc1.normalization=RMSNorm activation=swiglu" : " activation=gelu");
  }

  [[nodiscard]] Arrays inputs(const Format& format) const {
    Arrays arrays{{"x", Array::random(format, {batch, sequence, hidden})}};
    auto add_linear = [&](const std::string& name, int64_t outs, int64_t ins, bool normed) {
      arrays[name + ".weight"] = Array::random(format, {outs, ins}, std::sqrt(6 / static_cast<double>(ins)));
      if (!llama) arrays[name + ".bias"] = Array::random(format, {outs});
      if (normed) arrays[name + ".gamma"] = Array::random(format, {ins});
      if (normed && !llama) arrays[name + ".beta"] = Array::random(format, {ins}, 0.1);
    };
    add_linear("qkv", packed(), hidden, true);
    add_linear("proj", hidden, heads * head_size, false);
    add_linear("fc1", widened(), hidden, true);
    add_linear("fc2", hidden, inner, false);
    if (llama) {
      arrays["query_angles"] = Array::random(kFloat32, {sequence, head_size}, 3);
      arrays["key_angles"] = Array::random(kFloat32, {sequence, head_size}, 3);
    }
    return arrays;
  }

  Reals operator()(Variables& in) const {
    auto linear = [&](const std::string& name, const Reals& x, int64_t ins) {
      const Reals& gamma = in[name + ".gamma"];
      return reference::linear(gamma.empty() ? x : reference::norm(x, gamma, in[name + ".beta"], !llama),
                               in[name + ".weight"], in[name + ".bias"], ins);
    };
    const Reals qkv = linear("qkv", in["x"], hidden);
    Reals q, k, v;
    for (int64_t i = 0; i < std::ssize(qkv); ++i) {
      const int64_t head = i % packed() / head_size;
      (head < heads ? q : (head < heads + groups ? k : v)).push_back(qkv[i]);
    }
    if (llama) {
      q = reference::rope(q, {batch, sequence, heads, head_size}, in["query_angles"], false);
      k = reference::rope(k, {batch, sequence, groups, head_size}, in["key_angles"], false);
    }
    const reference::Attention attention{batch, sequence, sequence, heads, groups, head_size, head_size, -1, 0};
    const Reals h = reference::add(in["x"], linear("proj", attention(q, k, v), heads * head_size));
    const Reals activated = reference::activation(linear("fc1", h, hidden), widened(), llama ? "swiglu" : "gelu");
    return reference::add(h, linear("fc2", activated, inner));
  }
};

TEST_P(BackEnd, RunsATransformerLayer) {
  for (const Format& format : kComputeFormats) {
    for (const Layer& layer : {Layer{true, 2, 16, 32, 4, 2, 8, 48}, Layer{true, 1, 67, 14, 2, 1, 6, 9},
                               Layer{false, 2, 9, 24, 3, 3, 8, 40}}) {
      expect_matches("transformer_layer", layer.options(), layer.inputs(format), layer, kLayerDepth);
    }
  }
}

// One training step in FP8 with dropout, large enough that every kernel has several tasks.
class Step {
 public:
  Step() {
    inputs_["seed"] = Array::seed(5);
    for (const auto& [name, array] : inputs_) {
      if (name != "seed" && !name.ends_with("angles")) differentiated_.insert(name);
    }
  }

  [[nodiscard]] std::vector<std::vector<uint8_t>> results(DLDeviceType device) const {
    const std::string options = " hidden_dropout=0.1 attention_dropout=0.1 deterministic=1 ";
    Session session(device, "transformer_layer", kLayer.options() + options + kHybrid, inputs_, differentiated_);
    std::vector<std::vector<uint8_t>> bytes{session.forward().at("y").bytes};
    for (const auto& [name, gradient] : session.backward(dy_)) bytes.push_back(gradient.bytes);
    return bytes;
  }

 private:
  static constexpr Layer kLayer{true, 3, 100, 64, 4, 2, 16, 150};
  Arrays inputs_ = kLayer.inputs(kBFloat16);
  Array dy_ = Array::random(kBFloat16, inputs_.at("x").shape);
  Names differentiated_;
};

TEST_P(BackEnd, GivesTheSameBitsWithAnyThreads) {
  const Step step;
  ASSERT_EQ(octavo_set_threads(1), OCTAVO_OK);
  const auto expected = step.results(device());
  ASSERT_EQ(octavo_set_threads(5), OCTAVO_OK);
  EXPECT_TRUE(step.results(device()) == expected);

  std::thread other([&, where = device()] { EXPECT_TRUE(step.results(where) == expected); });
  EXPECT_TRUE(step.results(device()) == expected);
  other.join();
}

}  // namespace
}  // namespace octavo::tests
