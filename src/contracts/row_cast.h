// What a kernel does on the side with whole rows of a result, so that no later kernel need read them again.
#pragma once

#include "formats/quantizer.h"

namespace octavo {

// The CPU takes the amax alone. Codes are E4M3, and the rows are whole blocks of 128.
struct RowCast {
  float* amax;          // folded into by max; or null
  uint8_t* codes;       // [padded rows, columns]; or null
  const float* known;   // the scale of all codes, which are not written while it holds 0
  float* block_scales;  // or else one for each block, by this rule
  ScaleRule rule;
  float overflow_scale;

  [[nodiscard]] OCTAVO_PORTABLE bool casts() const { return codes != nullptr && (known == nullptr || *known != 0); }
};

}  // namespace octavo
