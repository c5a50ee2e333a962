// The arithmetic of INT8: a rotation of each 64 values along the summed axis, and symmetric codes.
//
// Both factors of a product are multiplied by the same orthogonal matrix R = D * H / 8, so it cancels. H is Hadamard's,
// H[i, j] = (-1)^popcount(i & j), and spreads an outlier evenly over its block. Alone it would gather a block's mean in
// one place, and a feature's mean over the tokens is often large. The signs D[i] = (-1)^popcount(i & i >> 3) are a bent
// function, with which a constant block is spread evenly too.
#pragma once

#include "formats/portable.h"

namespace octavo {

inline constexpr int kRotationBlock = 64;

// D[place] / 8.
OCTAVO_PORTABLE float rotation_factor(int place) {
  const int common = place & place >> 3;
  return ((common ^ common >> 1 ^ common >> 2) & 1) != 0 ? -0.125F : 0.125F;
}

// values <- values * H. Neighbours are added first, and that order is part of the format, since it decides roundings.
OCTAVO_PORTABLE void add_butterflies(float* values) {
  for (int distance = 1; distance < kRotationBlock; distance *= 2) {
    for (int first = 0; first < kRotationBlock; first += 2 * distance) {
      for (int i = first; i < first + distance; ++i) {
        const float sum = values[i] + values[i + distance];
        values[i + distance] = values[i] - values[i + distance];
        values[i] = sum;
      }
    }
  }
}

// values <- values * R, for one block.
OCTAVO_PORTABLE void rotate_block(float* values) {
  for (int i = 0; i < kRotationBlock; ++i) values[i] *= rotation_factor(i);
  add_butterflies(values);
}

// values <- values * R^T. On codes it is exact.
OCTAVO_PORTABLE void rotate_block_back(float* values) {
  add_butterflies(values);
  for (int i = 0; i < kRotationBlock; ++i) values[i] *= rotation_factor(i);
}

// No code is a NaN, so a row that is not finite has a NaN for its scale, and zeros for its codes.
struct Int8 {
  static constexpr float kLargest = 127;

  // Rounds to nearest, ties to even, and saturates.
  static OCTAVO_PORTABLE int8_t cast(float value, float scale) {
    const float scaled = value * scale;
    return static_cast<int8_t>(scaled == scaled ? rintf(lesser(greater(scaled, -kLargest), kLargest)) : 0);
  }
};

}  // namespace octavo
