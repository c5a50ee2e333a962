// The single ops against their references, at sizes on both sides of the kernels' tiles.
#include <algorithm>

#include "back_ends.h"

namespace octavo::tests {
namespace {

Doubles plain_product(const Array& a, const Array& b) {
  const int64_t m = a.shape[0], n = b.shape[0], k = a.shape[1];
  const Doubles left = a.values(), right = b.values();
  Doubles d(m * n);
  for (int64_t i = 0; i < m * n; ++i) {
    for (int64_t step = 0; step < k; ++step) d[i] += left[i / n * k + step] * right[i % n * k + step];
  }
  return d;
}

TEST_P(BackEnd, MultipliesInEveryLayout) {
  for (const Format& format : kComputeFormats) {
    for (const Sizes& sizes : {Sizes{1, 1, 1}, {0, 3, 4}, {3, 4, 0}, {9, 33, 129}, {131, 137, 24}}) {
      for (int layout = 0; layout < 4; ++layout) {
        auto factor = [&](int64_t rows, bool transposed) {
          return transposed ? Array::random(format, {sizes[2], rows}).transposed()
                            : Array::random(format, {rows, sizes[2]});
        };
        const Array a = factor(sizes[0], layout / 2 == 1), b = factor(sizes[1], layout % 2 == 1);
        const Array bias = Array::random(format, {sizes[1]}), residual = Array::random(format, {sizes[0], sizes[1]});
        const Doubles biases = bias.values(), residuals = residual.values();
        Doubles expected = plain_product(a, b);
        for (size_t i = 0; i < expected.size(); ++i) expected[i] += biases[i % biases.size()] + residuals[i];
        const Array y = forward("gemm", "", {{"a", a}, {"b", b}, {"bias", bias}, {"residual", residual}}).at("y");
        EXPECT_TRUE(is_close(y, expected, tolerance_of(format)))
            << format.name << testing::PrintToString(sizes) << " in layout " << layout;
      }
    }
  }
}

TEST_P(BackEnd, MultipliesLargeMatrices) {
  const Array a = Array::random(kFloat32, {700, 5}), b = Array::random(kFloat32, {790, 5});
  EXPECT_TRUE(is_close(forward("gemm", "", {{"a", a}, {"b", b}}).at("y"), plain_product(a, b), tolerance_of(kFloat32)));
}

TEST_P(BackEnd, Normalizes) {
  for (const Format& format : kComputeFormats) {
    for (const Sizes& shape : {Sizes{0, 8}, {3, 7}, {300, 64}, {2, 3, 1031}}) {
      const Array x = Array::random(format, shape, 2);
      const Array gamma = Array::random(format, {shape.back()}), beta = Array::random(format, {shape.back()});
      expect_matches("norm", "", {{"x", x}, {"gamma", gamma}, {"beta", beta}},
                     [](Variables& in) { return reference::norm(in["x"], in["gamma"], in["beta"], true); });
      expect_matches(
          "norm", "normalization=RMSNorm zero_centered_gamma=1", {{"x", x}, {"gamma", gamma}},
          [](Variables& in) { return reference::norm(in["x"], reference::add(in["gamma"], {1}), {}, false); });
    }
  }
}

// The mean of squares less the squared mean would lose every digit here.
TEST_P(BackEnd, NormalizesRowsFarFromZero) {
  const Arrays inputs{{"x", Array::of(kFloat32, {1, 4}, {65535, 65537, 65535, 65537})},
                      {"gamma", Array::of(kFloat32, {4}, {1, 1, 1, 1})}};
  EXPECT_TRUE(is_close(forward("norm", "eps=0", inputs).at("y"), {-1, 1, -1, 1}, tolerance_of(kFloat32)));
}

TEST_P(BackEnd, Activates) {
  for (const Format& format : kComputeFormats) {
    for (const std::string name : {"gelu", "geglu", "qgelu", "qgeglu", "silu", "swiglu", "clamped_swiglu", "relu",
                                   "reglu", "srelu", "sreglu", "glu"}) {
      for (const Sizes& shape : {Sizes{130, 6}, {2, 560}}) {
        expect_matches("activation", "activation=" + name, {{"x", Array::random(format, shape, 9)}},
                       [&](Variables& in) { return reference::activation(in["x"], shape[1], name); });
      }
    }
  }
}

TEST_P(BackEnd, AddsBiasDropoutAndResidual) {
  const Sizes shape{133, 261};
  auto draw = [&](int64_t seed) {
    const Array ones = Array::of(kFloat32, shape, Doubles(product(shape), 1));
    return forward("combine", "dropout=0.75", {{"x", ones}, {"seed", Array::seed(seed)}}).at("y").values();
  };
  const Doubles factors = draw(7);
  const auto kept = std::ranges::count(factors, 4);
  EXPECT_EQ(kept + std::ranges::count(factors, 0), product(shape));
  EXPECT_NEAR(static_cast<double>(kept) / static_cast<double>(product(shape)), 0.25, 0.01);  // four standard deviations
  EXPECT_NE(draw(8), factors);

  for (const Format& format : kComputeFormats) {
    const Arrays inputs{{"x", Array::random(format, shape)},
                        {"bias", Array::random(format, {shape[1]})},
                        {"residual", Array::random(format, shape)},
                        {"seed", Array::seed(7)}};
    expect_matches("combine", "dropout=0.75", inputs, [&](Variables& in) {
      Reals y = reference::add(in["x"], in["bias"]);
      for (size_t i = 0; i < y.size(); ++i) y[i] = y[i] * factors[i];
      return reference::add(y, in["residual"]);
    });
  }
}

TEST_P(BackEnd, TurnsHeads) {
  for (const Format& format : kComputeFormats) {
    for (const Sizes& sizes : {Sizes{2, 2}, {11, 6}, {64, 64}, {80, 32}}) {
      for (const bool interleaved : {false, true}) {
        const Sizes shape{2, 5, 3, sizes[0]};
        const Arrays inputs{{"x", Array::random(format, shape)},
                            {"angles", Array::random(kFloat32, {5, sizes[1]}, 1000)}};
        expect_matches("rope", "layout=bshd rope_interleaved=" + std::to_string(interleaved ? 1 : 0), inputs,
                       [&](Variables& in) { return reference::rope(in["x"], shape, in["angles"], interleaved); });
      }
    }
  }
}

std::string options_of(const reference::Attention& a) {
  return "layout=bshd window_left=" + std::to_string(a.left) + " window_right=" + std::to_string(a.right) +
         (a.bottom_right ? " bottom_right=1" : "");
}

Arrays inputs_of(const reference::Attention& a, const Format& format) {
  return {{"q", Array::random(format, {a.batch, a.queries, a.heads, a.qk_size}, 2)},
          {"k", Array::random(format, {a.batch, a.keys, a.groups, a.qk_size}, 2)},
          {"v", Array::random(format, {a.batch, a.keys, a.groups, a.v_size})}};
}

TEST_P(BackEnd, Attends) {
  const std::vector<reference::Attention> cases{
      {2, 5, 7, 6, 2, 3, 5},                 // unmasked, with odd sizes
      {1, 130, 130, 2, 1, 8, 8, -1, 0},      // causal, over three tiles
      {2, 20, 20, 2, 2, 64, 40, -1, 0},      // wide heads
      {1, 200, 200, 1, 1, 8, 8, 20, 3},      // a window that leaves out whole tiles
      {1, 9, 140, 2, 2, 8, 8, -1, 0, true},  // queries at the end of the keys
      {1, 140, 9, 2, 1, 8, 8, -1, 0, true},  // the first queries see no key
      {1, 3, 150, 1, 1, 8, 8, -1, 0},        // the last keys are seen by no query
      {2, 0, 4, 2, 1, 8, 8},
      {2, 4, 0, 2, 1, 8, 8}};
  for (const Format& format : kComputeFormats) {
    for (const reference::Attention& attention : cases) {
      expect_matches("attention", options_of(attention), inputs_of(attention, format),
                     [&](Variables& in) { return attention(in["q"], in["k"], in["v"]); });
    }
  }
}

// Scores of 0 and 800, whose exponential overflows even FP64.
TEST_P(BackEnd, AttendsWithHugeScores) {
  Doubles keys(100), values(100, -1);
  keys[70] = 800;
  values[70] = 3;
  const Arrays inputs{{"q", Array::of(kFloat32, {1, 1, 1, 1}, {1})},
                      {"k", Array::of(kFloat32, {1, 100, 1, 1}, keys)},
                      {"v", Array::of(kFloat32, {1, 100, 1, 1}, values)}};
  EXPECT_TRUE(is_close(forward("attention", "layout=bshd", inputs).at("y"), {3}, tolerance_of(kFloat32)));
}

TEST_P(BackEnd, AttendsWithOneDropoutMaskInBothPasses) {
  constexpr int64_t kKeys = 70;
  reference::Attention attention{1, 67, kKeys, 2, 1, 4, kKeys};
  const std::string options = options_of(attention) + " attention_dropout=0.5";
  Arrays inputs = inputs_of(attention, kFloat32);
  inputs["seed"] = Array::seed(3);

  // With the identity for v, the output is the matrix of weights, which shows the mask.
  Doubles identity(kKeys * kKeys);
  for (int64_t key = 0; key < kKeys; ++key) identity[key * kKeys + key] = 1;
  Arrays probe = inputs;
  probe["v"] = Array::of(kFloat32, inputs["v"].shape, identity);
  attention.factors = forward("attention", options, probe).at("y").values();
  double mean = 0;
  for (double& factor : attention.factors) {
    factor = factor == 0 ? 0 : 2;
    mean += factor / static_cast<double>(attention.factors.size());
  }
  EXPECT_NEAR(mean, 1, 0.041);  // four standard deviations
  expect_matches("attention", options, inputs, [&](Variables& in) { return attention(in["q"], in["k"], in["v"]); });
}

}  // namespace
}  // namespace octavo::tests
