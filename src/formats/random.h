// Counter-based random numbers, the same on every back end, and dropout on top of them.
#pragma once

#include "formats/portable.h"

namespace octavo {

struct RandomBits {
  uint32_t word[4];
};

// Philox4x32-10 (Salmon et al., 2011).
OCTAVO_PORTABLE RandomBits philox(uint64_t key, uint64_t counter_low, uint64_t counter_high) {
  auto low = [](uint64_t x) { return static_cast<uint32_t>(x); };
  auto high = [](uint64_t x) { return static_cast<uint32_t>(x >> 32U); };
  RandomBits x{{low(counter_low), high(counter_low), low(counter_high), high(counter_high)}};
  for (uint32_t round = 0; round < 10; ++round) {
    const uint64_t first = uint64_t{0xD2511F53} * x.word[0];
    const uint64_t second = uint64_t{0xCD9E8D57} * x.word[2];
    x = {{high(second) ^ x.word[1] ^ (low(key) + round * 0x9E3779B9U), low(second),
          high(first) ^ x.word[3] ^ (high(key) + round * 0xBB67AE85U), low(first)}};
  }
  return x;
}

// The mask is a function of the seed, the site and the position, so the backward pass draws it again.
struct Dropout {
  const int64_t* seed = nullptr;  // null for no dropout
  uint32_t site = 0;              // tells apart the masks of one plan
  uint32_t threshold = 0;
  float gain = 1;

  // The bits of the four columns from 4 * quad on.
  [[nodiscard]] OCTAVO_PORTABLE RandomBits draw(int64_t row, int64_t quad) const {
    return philox(static_cast<uint64_t>(*seed), static_cast<uint64_t>(row),
                  static_cast<uint64_t>(quad) | (uint64_t{site} << 48U));
  }
  [[nodiscard]] OCTAVO_PORTABLE float factor(uint32_t bits) const { return bits < threshold ? 0.0F : gain; }
};

}  // namespace octavo
