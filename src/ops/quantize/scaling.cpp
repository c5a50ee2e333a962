#include "ops/quantize/scaling.h"

#include <algorithm>

#include "contracts/scaling.h"

namespace octavo {

Tensor update_scales(Builder& builder, const std::vector<Tensor>& states, const std::array<ScaleRule, kSlots>& rules,
                     bool most_recent) {
  const auto total = static_cast<int64_t>(states.size());
  const int64_t columns = states.empty() ? kSlots : states[0].columns();
  Tensor previous = builder.temporary(DType::kFloat32, {total, columns});
  for (int64_t start = 0; start < total; start += UpdateScalesArgs::kStates) {
    Kernel<UpdateScalesArgs> kernel;
    UpdateScalesArgs& args = *kernel;
    args.count = static_cast<int>(lesser<int64_t>(total - start, UpdateScalesArgs::kStates));
    args.columns = columns;
    args.history = states[0].shape[0] - 1;
    args.most_recent = most_recent;
    std::ranges::copy(rules, args.rules);
    kernel.write(args.previous, previous.slice(0, start, args.count));
    for (int index = 0; index < args.count; ++index) kernel.write(args.states[index], states[start + index]);
    kernel.record(builder, "update_scales");
  }
  return previous;
}

}  // namespace octavo
