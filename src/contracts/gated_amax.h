// The amax of a gated activation's gradient, from dy and hardly any of x. Only CUDA has it, for Curve::kSwish.
//
// The forward kernel notes the peak of each patch of x: the largest magnitude in its gate and its linear part, as the
// upper half of its FP32 bits. Both gradients of a patch are at most kSteepest * peak * max|dy|. Only a patch whose
// bound exceeds the amax so far is computed, so the result is exactly that of a pass over everything.
#pragma once

#include "contracts/produce.h"

namespace octavo {

struct GatedAmaxArgs : SourceArgs {
  static constexpr int64_t kPatchRows = 4, kPatchColumns = 8;
  static constexpr float kSteepest = 1.25F;  // |f(a)| <= |a|, and the slopes of SiLU and GELU stay below 1.13

  const uint16_t* noted_peaks;  // [rows / kPatchRows, columns / kPatchColumns], both rounded up
  float* amax;                  // folded into by max
};

void run(Cuda, const GatedAmaxArgs& args);

}  // namespace octavo
