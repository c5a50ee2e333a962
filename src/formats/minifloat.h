// Conversions between FP32 and the narrower floating-point formats, in integer arithmetic without branches.
#pragma once

#include "formats/dtype.h"
#include "formats/portable.h"

namespace octavo {

// A format with fewer exponent bits than FP32. Codes above kLargest are not finite.
template <uint32_t kExponentBits, uint32_t kMantissaBits, uint32_t kLargest, bool kHasInfinity>
struct Minifloat {
  static constexpr uint32_t kBias = (1U << (kExponentBits - 1)) - 1;
  static constexpr uint32_t kDropped = 23 - kMantissaBits;
  static constexpr uint32_t kSignShift = 31 - kExponentBits - kMantissaBits;
  static constexpr uint32_t kNan = (1U << (kExponentBits + kMantissaBits)) - 1;
  static constexpr uint32_t kRebias = (127 - kBias) << 23U;
  // The FP32 number whose last place is worth one subnormal step.
  static constexpr uint32_t kSubnormalBase = (128 - kBias + kDropped) << 23U;

  static OCTAVO_PORTABLE float decode(uint32_t code) {
    const uint32_t magnitude = code & kNan;
    const uint32_t subnormal = to_bits(from_bits(kSubnormalBase + magnitude) - from_bits(kSubnormalBase));
    const uint32_t finite = magnitude < (1U << kMantissaBits) ? subnormal : (magnitude << kDropped) + kRebias;
    const uint32_t special = kHasInfinity && magnitude == kLargest + 1 ? 0x7F800000U : 0x7FC00000U;
    return from_bits((magnitude > kLargest ? special : finite) | ((code << kSignShift) & 0x80000000U));
  }

  // Rounds to nearest, ties to even. Overflow gives the code `ceiling`.
  static OCTAVO_PORTABLE uint32_t encode(float value, uint32_t ceiling) {
    const uint32_t magnitude = magnitude_bits(value);
    const uint32_t subnormal = to_bits(from_bits(magnitude) + from_bits(kSubnormalBase)) - kSubnormalBase;
    const uint32_t half = (1U << (kDropped - 1)) - 1 + ((magnitude >> kDropped) & 1U);
    const uint32_t normal = (magnitude - kRebias + half) >> kDropped;
    const uint32_t code = lesser(magnitude < kRebias + (1U << 23U) ? subnormal : normal, ceiling);
    return magnitude > 0x7F800000U ? kNan : code | ((to_bits(value) & 0x80000000U) >> kSignShift);
  }

  // The code of value * scale. Finite values saturate; Inf becomes NaN, so that loss scaling still sees it.
  static OCTAVO_PORTABLE uint32_t cast(float value, float scale) {
    return is_finite(value) ? encode(value * scale, kLargest) : kNan;
  }
};

using E4M3 = Minifloat<4, 3, 0x7E, false>;
using E5M2 = Minifloat<5, 2, 0x7B, true>;
using Float16 = Minifloat<5, 10, 0x7BFF, true>;

OCTAVO_PORTABLE uint16_t encode_float16(float value) { return static_cast<uint16_t>(Float16::encode(value, 0x7C00)); }

OCTAVO_PORTABLE float decode_bfloat16(uint32_t code) { return from_bits(code << 16U); }
OCTAVO_PORTABLE uint16_t encode_bfloat16(float value) {
  const uint32_t bits = to_bits(value);
  const uint32_t rounded = (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
  return static_cast<uint16_t>(magnitude_bits(value) > 0x7F800000U ? 0x7FFFU : rounded);
}

}  // namespace octavo
