#include <gtest/gtest.h>

#include <bit>
#include <cmath>
#include <limits>

#include "array.h"
#include "formats/minifloat.h"
#include "formats/random.h"
#include "formats/scale.h"

namespace octavo::tests {
namespace {

constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

void expect_decodes(const Format& format, float (*decode)(uint32_t)) {
  for (uint32_t code = 0; code < 1U << format.dlpack().bits; ++code) {
    const double expected = format.decode(code);
    const double actual = decode(code);
    const bool same = std::bit_cast<uint64_t>(actual) == std::bit_cast<uint64_t>(expected);
    ASSERT_TRUE(std::isnan(expected) ? std::isnan(actual) : same)
        << format.name << " code " << code << " gave " << actual;
  }
}

// Rounding can change only at a value of the format or midway between two, so this takes each of those with both of
// its FP32 neighbours, and then a sample of every FP32 binade.
std::vector<float> critical_values(const Format& format) {
  std::vector<float> values{kLargestFloat, -kLargestFloat};
  for (uint32_t code = 0; code <= format.largest; ++code) {
    const double step = code < format.largest ? format.decode(code + 1) - format.decode(code)
                                              : format.decode(code) - format.decode(code - 1);
    for (const double point : {format.decode(code), format.decode(code) + step / 2}) {
      const auto value = static_cast<float>(point);
      for (const float near : {std::nextafter(value, 0.0F), value, std::nextafter(value, kInfinity)}) {
        values.insert(values.end(), {near, -near});
      }
    }
  }
  for (uint32_t bits = 0; bits < 0x7F800000U; bits += 65521) values.push_back(std::bit_cast<float>(bits));
  return values;
}

template <class Encode>
void expect_rounds(const Format& format, bool saturate, const Encode& encode) {
  for (const float value : critical_values(format)) {
    ASSERT_EQ(encode(value), format.nearest(value, saturate)) << format.name << " of " << value;
  }
  EXPECT_TRUE(std::isnan(format.decode(encode(kNan))));
  EXPECT_TRUE(std::isnan(format.decode(encode(std::bit_cast<float>(0xFF800001U)))));
  for (const float infinity : {kInfinity, -kInfinity}) {
    const double result = format.decode(encode(infinity));
    EXPECT_TRUE(saturate ? std::isnan(result) : result == infinity) << format.name << " gave " << result;
  }
}

TEST(Formats, ReferenceHasThePublishedRanges) {
  EXPECT_EQ(kE4M3.decode(0x7E), 448);
  EXPECT_EQ(kE4M3.decode(1), 0x1p-9);
  EXPECT_EQ(kE5M2.decode(0x7B), 57344);
  EXPECT_EQ(kE5M2.decode(1), 0x1p-16);
  EXPECT_EQ(kFloat16.decode(0x7BFF), 65504);
  EXPECT_EQ(kBFloat16.decode(0xBF80), -1);
  EXPECT_EQ(kFloat32.nearest(0.1, false), std::bit_cast<uint32_t>(0.1F));
}

TEST(Formats, EveryCodeDecodes) {
  expect_decodes(kE4M3, E4M3::decode);
  expect_decodes(kE5M2, E5M2::decode);
  expect_decodes(kFloat16, Float16::decode);
  expect_decodes(kBFloat16, decode_bfloat16);
}

TEST(Formats, SixteenBitsRoundToNearestEvenAndOverflowToInfinity) {
  expect_rounds(kFloat16, false, encode_float16);
  expect_rounds(kBFloat16, false, encode_bfloat16);
}

TEST(Formats, CastsSaturateFiniteValuesAndTurnInfinityIntoNan) {
  expect_rounds(kE4M3, true, [](float value) { return E4M3::cast(value, 1); });
  expect_rounds(kE5M2, true, [](float value) { return E5M2::cast(value, 1); });
}

TEST(Formats, CastsSaturateWhenOnlyTheScaledValueOverflows) {
  EXPECT_EQ(E4M3::cast(1e30F, 1e30F), 0x7EU);
  EXPECT_EQ(E5M2::cast(-1e30F, 1e30F), 0xFBU);
}

TEST(Scale, TakesTheAmaxToTheTarget) {
  EXPECT_EQ(ScaleRule{448}.scale_for(3.5F), 128);
  EXPECT_EQ(ScaleRule{448}.scale_for(3), 448.0F / 3);
  EXPECT_EQ((ScaleRule{.target = 448, .power_of_two = true}.scale_for(3)), 128);
  EXPECT_EQ((ScaleRule{.target = 448, .amax_epsilon = 7}.scale_for(3)), 64);
}

TEST(Scale, StaysFinite) {
  for (const float amax : {0.0F, kInfinity, kNan}) EXPECT_EQ(ScaleRule{448}.scale_for(amax), 1);
  EXPECT_EQ(ScaleRule{448}.scale_for(1e-40F), std::numeric_limits<float>::max());
}

TEST(Exponential, IsAccurateOverItsRange) {
  for (int step = -87 * 256; step <= 88 * 256; ++step) {
    const float x = static_cast<float>(step) / 256;
    ASSERT_NEAR(exponential(x) / std::exp(double{x}), 1, 2e-7) << x;
  }
  EXPECT_EQ(exponential(0), 1);
  EXPECT_EQ(exponential(-kInfinity), 0);
  EXPECT_EQ(exponential(kInfinity), kInfinity);
  EXPECT_TRUE(std::isnan(exponential(kNan)));
}

// The known answers that Philox's authors publish with Random123.
TEST(Philox, GivesTheKnownAnswers) {
  using Words = std::array<uint32_t, 4>;
  EXPECT_EQ(std::to_array(philox(0, 0, 0).word), (Words{0x6627e8d5, 0xe169c58d, 0xbc57ac4c, 0x9b00dbd8}));
  EXPECT_EQ(std::to_array(philox(UINT64_MAX, UINT64_MAX, UINT64_MAX).word),
            (Words{0x408f276d, 0x41c83b0e, 0xa20bc7c6, 0x6d5451fd}));
  EXPECT_EQ(std::to_array(philox(0x299f31d0a4093822, 0x85a308d3243f6a88, 0x0370734413198a2e).word),
            (Words{0xd16cfe09, 0x94fdcceb, 0x5001e420, 0x24126ea1}));
}

}  // namespace
}  // namespace octavo::tests
