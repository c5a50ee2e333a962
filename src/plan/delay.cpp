#include "plan/delay.h"

#include <algorithm>
#include <set>

namespace octavo {

Wgrad read_wgrad(Options& options) {
  return options.choice<Wgrad>("wgrad", {{"delayed", Wgrad::kDelayed}, {"alone", Wgrad::kAlone}}, Wgrad::kAtOnce);
}

// A step that depends on a delayed one, or would overwrite what that reads, is delayed too.
void Builder::delay_wgrad() {
  std::set<int> read, written;
  std::vector<Recording> first, second;
  for (Recording& recording : recordings_[OCTAVO_BACKWARD]) {
    recording.step.delayed =
        recording.step.name.ends_with("wgrad") || std::ranges::any_of(recording.uses, [&](const Use& use) {
          return written.contains(use.buffer) || (use.access != Access::kRead && read.contains(use.buffer));
        });
    if (recording.step.delayed) {
      for (const Use& use : recording.uses) (use.access == Access::kRead ? read : written).insert(use.buffer);
    }
    (recording.step.delayed ? second : first).push_back(std::move(recording));
  }
  std::ranges::move(second, std::back_inserter(first));
  recordings_[OCTAVO_BACKWARD] = std::move(first);
}

Plan finish_half(Builder& builder, const std::string& op, Wgrad wgrad) {
  if (wgrad == Wgrad::kAtOnce) return builder.finish(op);
  builder.delay_wgrad();
  Plan plan = builder.finish(op);
  Program& backward = plan.passes[OCTAVO_BACKWARD];
  std::erase_if(backward.steps, [&](const Step& step) { return step.delayed != (wgrad == Wgrad::kAlone); });
  std::set<size_t> touched;
  for (const Step& step : backward.steps) {
    for (const Relocation& relocation : step.relocations) touched.insert(relocation.port);
  }
  for (size_t index = 0; index < backward.ports.size(); ++index) {
    Port& port = backward.ports[index];
    if (touched.contains(index) || port.role == OCTAVO_WORKSPACE || count_elements(port.shape) == 0) continue;
    port.shape = {0};
    port.strides = {1};
  }
  return plan;
}

}  // namespace octavo
