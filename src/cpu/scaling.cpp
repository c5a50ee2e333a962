// The update of delayed scaling. It touches a few kilobytes per GEMM, which is too little to share among threads.
#include "contracts/scaling.h"

namespace octavo {
namespace {

// `column` points at one slot's scale; the slot's later rows are a row of the state apart.
void update_slot(const UpdateScalesArgs& args, const ScaleRule& rule, float* column) {
  auto row = [=](int64_t r) -> float& { return column[r * args.columns]; };
  const float newest = row(1);
  row(1) = 0;
  if (newest == 0 || !is_finite(newest)) return;
  float largest = newest;
  for (int64_t r = 2; r <= args.history; ++r) {
    largest = greater(largest, row(r));
    row(r) = r < args.history ? row(r + 1) : newest;
  }
  row(0) = rule.scale_for(args.most_recent ? newest : largest);
}

}  // namespace

void run(Cpu /*cpu*/, const UpdateScalesArgs& args) {
  for (int64_t state = 0; state < args.count; ++state) {
    for (int64_t slot = 0; slot < args.columns; ++slot) {
      float* column = args.states[state] + slot;
      if (args.previous != nullptr) args.previous[state * args.columns + slot] = *column;
      update_slot(args, args.rules[slot % kSlots], column);
    }
  }
}

}  // namespace octavo
