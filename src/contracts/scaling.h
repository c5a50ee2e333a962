// The update of delayed scaling, for many GEMMs at once. formats/scale.h gives the layout of a state.
//
// A slot whose new amax is 0 (it did not run) or not finite (the step overflowed) only forgets that amax. Any other
// takes its scale from the largest or the newest amax, and moves its history on by one.
#pragma once

#include "formats/scale.h"
#include "runtime/device.h"

namespace octavo {

struct UpdateScalesArgs {
  static constexpr int kStates = 384;  // as many as fit in a kernel's parameters
  int count;
  int64_t columns;  // of a state: kSlots, for each of a GEMM's groups
  int64_t history;
  bool most_recent;
  ScaleRule rules[kSlots];
  float* previous;  // [count, columns]: receives the scales as they were
  float* states[kStates];
};

void run(Cpu, const UpdateScalesArgs& args);
void run(Cuda, const UpdateScalesArgs& args);

}  // namespace octavo
