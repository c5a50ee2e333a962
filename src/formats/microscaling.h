// The arithmetic of MXFP8 and NVFP4: E8M0 scales, E2M1 values and the Hadamard transform.
#pragma once

#include "formats/minifloat.h"

namespace octavo {

struct E8M0 {
  static OCTAVO_PORTABLE float decode(uint32_t code) {
    return from_bits(code == 0 ? 0x00400000U : (code == 0xFF ? 0x7FC00000U : code << 23U));
  }

  // 1 / decode(code), with no division.
  static OCTAVO_PORTABLE float inverse(uint32_t code) { return decode(code == 0xFF ? code : 254 - code); }

  // The least power of two that is not below a magnitude, so that nothing scaled by its inverse is clipped.
  static OCTAVO_PORTABLE uint32_t round_up(float magnitude) {
    const uint32_t bits = magnitude_bits(magnitude);
    if (bits > 0x7F800000U) return 0xFF;
    return bits <= 0x00400000U ? 0 : lesser((bits + 0x007FFFFFU) >> 23U, 0xFEU);
  }
};

// The magnitudes 0, 0.5, 1, 1.5, 2, 3, 4 and 6, and a sign in bit 3.
struct E2M1 {
  static constexpr float kLargest = 6;

  static OCTAVO_PORTABLE float decode(uint32_t code) {
    const uint32_t magnitude = code & 7U;
    const uint32_t bits = magnitude < 2 ? magnitude * 0x3F000000U : (magnitude << 22U) + 0x3F000000U;
    return from_bits(bits | (code & 8U) << 28U);
  }

  // Rounds to nearest, ties to even, and saturates.
  static OCTAVO_PORTABLE uint32_t encode(float value) {
    const Steps at = steps(value);
    return at.base + static_cast<uint32_t>(rintf(at.count));
  }

  // Rounds away from zero if the value is more than `threshold`, from 0 to 1, of the way there.
  static OCTAVO_PORTABLE uint32_t encode(float value, float threshold) {
    const Steps at = steps(value);
    const float whole = floorf(at.count);
    return at.base + static_cast<uint32_t>(whole) + (at.count - whole > threshold ? 1 : 0);
  }

 private:
  // Within a binade the code is base + count, and the base is even.
  struct Steps {
    uint32_t base;
    float count;
  };

  static OCTAVO_PORTABLE Steps steps(float value) {
    const float magnitude = lesser(fabsf(value), kLargest);
    const uint32_t sign = to_bits(value) >> 31U << 3U;
    return {sign + (magnitude < 2 ? 0 : (magnitude < 4 ? 2 : 4)),
            magnitude * (magnitude < 2 ? 2.0F : (magnitude < 4 ? 1.0F : 0.5F))};
  }
};

inline constexpr int kNvBlock = 16;

// values <- values * D * H / 4, with H[i, j] = (-1)^popcount(i & j) and D a fixed diagonal of signs.
OCTAVO_PORTABLE void hadamard_transform(float* values) {
  constexpr uint32_t kNegated = 0b1101'0111'1110'1000;
  OCTAVO_UNROLL
  for (int i = 0; i < kNvBlock; ++i) values[i] *= (kNegated >> i & 1U) != 0 ? -0.25F : 0.25F;
  OCTAVO_UNROLL
  for (int stage = 0; stage < 4; ++stage) {
    OCTAVO_UNROLL
    for (int i = 0; i < kNvBlock; ++i) {
      const int partner = i | 1 << stage;
      if (partner == i) continue;
      const float sum = values[i] + values[partner];
      values[partner] = values[i] - values[partner];
      values[i] = sum;
    }
  }
  OCTAVO_UNROLL
  for (int i = 0; i < kNvBlock; ++i) values[i] += 0.0F;  // the sign of a zero would depend on the order of the sums
}

}  // namespace octavo
