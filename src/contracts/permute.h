// Moves tokens to the rows of their experts and back. Matrices are dense and of one dtype.
#pragma once

#include "formats/dtype.h"
#include "runtime/device.h"

namespace octavo {

// Each token has `slots` places for the row of a copy. A negative position means that there is none. One past the
// last row is a copy that was lost, which must show: whatever would be computed from it is NaN.
struct Placement {
  int64_t tokens, slots, rows, columns;
  DType dtype;
  const int32_t* positions;
  const float* probs;  // like the positions, or null for ones

  [[nodiscard]] OCTAVO_PORTABLE bool is_lost(int32_t position) const { return position >= rows; }
  [[nodiscard]] OCTAVO_PORTABLE float prob(int64_t entry) const { return probs != nullptr ? probs[entry] : 1.0F; }
};

// to[token] = residual[token] + the sum of prob * from[position], in FP32 and in the order of the slots.
struct MergeArgs : Placement {
  const void* from;
  const void* residual;  // or null
  void* to;
};

// to[position] = prob * from[token], and dots[token, slot] = from[token] . other[position], or 0 without a position.
// Either may be null. A lost copy has no row in `to`, so it sets `lost` to 1 instead, unless that is null.
struct SpreadArgs : Placement {
  const void* from;
  const void* other;
  void* to;
  float* dots;
  int32_t* lost;
};

void run(Cpu, const MergeArgs& args);
void run(Cuda, const MergeArgs& args);
void run(Cpu, const SpreadArgs& args);
void run(Cuda, const SpreadArgs& args);

}  // namespace octavo
