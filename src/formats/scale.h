// Scale arithmetic. A scale multiplies before the cast; its inverse decodes.
#pragma once

#include "formats/dtype.h"
#include "formats/int8.h"
#include "formats/portable.h"

namespace octavo {

constexpr float largest_value(DType format) {
  if (format == DType::kInt8) return Int8::kLargest;
  return format == DType::kE4M3 ? 448.0F : 57344.0F;
}

// How an amax becomes a scale.
struct ScaleRule {
  float target = 1;  // what the amax is mapped to: the format's largest value over 2^margin
  float amax_epsilon = 0;
  bool power_of_two = false;

  [[nodiscard]] OCTAVO_PORTABLE float scale_for(float amax, float on_overflow = kLargestFloat) const {
    amax = greater(amax, amax_epsilon);
    if (amax == 0 || !is_finite(amax)) return 1;
    const float quotient = target / amax;
    const float scale = quotient > kLargestFloat ? on_overflow : quotient;
    return power_of_two ? from_bits(to_bits(scale) & 0xFF800000U) : scale;
  }
};

// Delayed scaling keeps one FP32 matrix per GEMM, with a column for each operand. Row 0 holds the scales, 0 where
// there is no history yet. Row 1 gathers the present step's amax, and the later rows hold the older ones, newest last.
enum class Slot : uint8_t { kInput, kWeight, kGradient };
inline constexpr int64_t kSlots = 3;

}  // namespace octavo
