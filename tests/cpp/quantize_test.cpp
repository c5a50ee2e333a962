// Casts and scales, bit for bit.
#include <numeric>

#include "back_ends.h"

namespace octavo::tests {
namespace {

Array scalar(double value) { return Array::of(kFloat32, {1}, {value}); }

void expect_cast_of(const Array& x, const Format& format, float scale, const Arrays& outputs) {
  const int64_t rows = x.shape[0], columns = x.shape[1];
  const Sizes padded{(rows + 15) / 16 * 16, (columns + 15) / 16 * 16};
  const Doubles values = x.values();
  std::vector<uint32_t> codes(product(padded));
  for (int64_t i = 0; i < rows * columns; ++i) {
    codes[i / columns * padded[1] + i % columns] = reference::cast(values[i], scale, format);
  }
  EXPECT_EQ(outputs.at("rowwise").shape, padded);
  EXPECT_EQ(outputs.at("rowwise").codes(), codes);
  EXPECT_EQ(outputs.at("columnwise").transposed().codes(), codes);
  EXPECT_EQ(outputs.at("scale_inv").values(), Doubles{1 / scale});
}

TEST_P(BackEnd, CastsEveryFiniteSixteenBitValue) {
  for (const Format& from : {kFloat16, kBFloat16}) {
    std::vector<uint32_t> codes(1 << 16);
    std::iota(codes.begin(), codes.end(), 0);
    for (uint32_t& code : codes) code = std::isfinite(from.decode(code)) ? code : 0;
    const Array x = Array::of_codes(from, {256, 256}, codes);
    for (const Format& to : {kE4M3, kE5M2}) {
      SCOPED_TRACE(std::string(from.name) + " to " + to.name);
      expect_cast_of(x, to, 1, forward("quantize", std::string("format=") + to.name, {{"x", x}, {"scale", scalar(1)}}));
    }
  }
}

TEST_P(BackEnd, QuantizesAnyShapeWithItsOwnAmax) {
  for (const Format& from : kComputeFormats) {
    for (const Sizes& shape : {Sizes{1, 1}, {0, 5}, {5, 0}, {16, 32}, {129, 17}, {35, 300}}) {
      SCOPED_TRACE(from.name + testing::PrintToString(shape));
      const Array x = Array::random(from, shape, 3);
      expect_cast_of(x, kE4M3, reference::current_scale(x.values(), kE4M3),
                     forward("quantize", "format=e4m3", {{"x", x}}));
    }
  }
}

TEST_P(BackEnd, QuantizesAStridedMatrix) {
  const Array x = Array::random(kBFloat16, {37, 50}).transposed();
  expect_cast_of(x, kE5M2, reference::current_scale(x.values(), kE5M2), forward("quantize", "format=e5m2", {{"x", x}}));
}

TEST_P(BackEnd, FoldsTheAmaxByMaximum) {
  const Array x = Array::of(kFloat32, {1, 3}, {1, -5, 2});
  for (const double before : {0.0, 2.0, 9.0}) {
    Session session(device(), "quantize", "format=e4m3", {{"x", x}, {"scale", scalar(100)}, {"amax", scalar(before)}});
    expect_cast_of(x, kE4M3, 100, session.forward());
    EXPECT_EQ(session.input("amax").values(), Doubles{std::max(before, 5.0)});
  }
}

TEST_P(BackEnd, ScalesRowsByTheLargerOfTheGivenAmaxAndTheirOwn) {
  const Array x = Array::of(kFloat32, {2, 1}, {7, -14});
  Doubles amaxes(16, 28);
  amaxes[1] = 1;
  Session session(device(), "quantize", "format=e4m3 scheme=row columnwise=0",
                  {{"x", x}, {"rowwise.amax", Array::of(kFloat32, {16}, amaxes)}});
  const Doubles codes = session.forward().at("rowwise").values();
  EXPECT_EQ(codes[0], 112);
  EXPECT_EQ(codes[16], -448);
  amaxes[1] = 14;
  EXPECT_EQ(session.input("rowwise.amax").values(), amaxes);
}

TEST_P(BackEnd, ScalesEachNvfp4CopyByItsGivenAmax) {
  const Array x = Array::of(kBFloat16, {1, 2}, {1, -21});
  Session session(device(), "quantize", "format=e2m1 scheme=nv",
                  {{"x", x}, {"rowwise.amax", scalar(0)}, {"columnwise.amax", scalar(42)}});
  const Arrays outputs = session.forward();
  EXPECT_EQ(outputs.at("rowwise.scale_inv").values(), Doubles{21.0 / (448 * 6)});
  EXPECT_EQ(outputs.at("columnwise.scale_inv").values(), Doubles{42.0 / (448 * 6)});
  EXPECT_EQ(session.input("rowwise.amax").values(), Doubles{21});
}

TEST_P(BackEnd, MeasuresATensorThatHasNoScaleYet) {
  const Array x = Array::of(kFloat32, {1, 3}, {1, -7, 2});
  expect_cast_of(x, kE4M3, 64, forward("quantize", "format=e4m3", {{"x", x}, {"scale", scalar(0)}}));
}

TEST_P(BackEnd, KeepsInfinityAndNanVisible) {
  for (const double special : {HUGE_VAL, -HUGE_VAL, std::nan("")}) {
    for (const std::string format : {"e4m3", "e5m2"}) {
      const Array x = Array::of(kBFloat16, {1, 3}, {1, special, 2});
      Session session(device(), "quantize", "format=" + format, {{"x", x}, {"amax", scalar(0)}});
      const Doubles cast = session.forward().at("rowwise").values();
      EXPECT_EQ(cast[0], 1);
      EXPECT_FALSE(std::isfinite(cast[1]));
      EXPECT_FALSE(std::isfinite(session.input("amax").values()[0]));
    }
  }
}

TEST_P(BackEnd, FusedCastsEqualTheOpFollowedByACast) {
  for (const Format& format : kComputeFormats) {
    const Array x = Array::random(format, {131, 540}, 3);
    const Array vector = Array::random(format, {540});
    auto expect_fused = [&](const std::string& op, const std::string& options, const Arrays& inputs) {
      SCOPED_TRACE(op + " in " + format.name);
      const Array y = forward(op, options, inputs).at("y");
      const Arrays composed = forward("quantize", "format=e4m3", {{"x", y}});
      const Arrays fused = forward(op, options + " format=e4m3", inputs);
      for (const auto& [name, array] : composed) EXPECT_EQ(fused.at(name).bytes, array.bytes) << name;
    };
    expect_fused("norm", "", {{"x", x}, {"gamma", vector}, {"beta", vector}});
    expect_fused("activation", "activation=swiglu", {{"x", x}});
    expect_fused("combine", "dropout=0.3", {{"x", x}, {"bias", vector}, {"residual", x}, {"seed", Array::seed(1)}});
  }
}

TEST_P(BackEnd, UpdatesScalesFromTheirHistory) {
  const std::string recipe = "input.format=e4m3 weight.format=e4m3 gradient.format=e5m2 gradient.margin=1";
  // Rows: the scales, the new amax, the oldest amax, the newest. The second state's slots are idle or overflowed.
  const Arrays states{{"state.0", Array::of(kFloat32, {4, 3}, {5, 0, 6, 1, 7, 2, 4, 0, 1, 2, 0, 14})},
                      {"state.1", Array::of(kFloat32, {4, 3}, {5, 6, 7, 0, HUGE_VAL, std::nan(""), 1, 2, 3, 4, 5, 6})}};
  Session largest(device(), "update_scales", recipe + " history=3", states);
  EXPECT_EQ(largest.forward().at("previous").values(), (Doubles{5, 0, 6, 5, 6, 7}));
  EXPECT_EQ(largest.input("state.0").values(), (Doubles{112, 64, 2048, 0, 0, 0, 2, 0, 14, 1, 7, 2}));
  EXPECT_EQ(largest.input("state.1").values(), (Doubles{5, 6, 7, 0, 0, 0, 1, 2, 3, 4, 5, 6}));

  Session newest(device(), "update_scales", recipe + " history=3 most_recent=1", states);
  newest.forward();
  EXPECT_EQ(newest.input("state.0").values(), (Doubles{448, 64, 14336, 0, 0, 0, 2, 0, 14, 1, 7, 2}));

  Session single(device(), "update_scales", recipe + " history=1",
                 {{"state.0", Array::of(kFloat32, {2, 3}, {5, 6, 7, 2, 0, 4})}});
  single.forward();
  EXPECT_EQ(single.input("state.0").values(), (Doubles{224, 6, 7168, 0, 0, 0}));
}

}  // namespace
}  // namespace octavo::tests
