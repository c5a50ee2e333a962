#include "plan/side_jobs.h"

#include <algorithm>

namespace octavo {
namespace {

// A job's results take their memory from its carrier on, so it does not go far back.
constexpr int kCarriersTried = 3;

bool touches(const std::vector<Use>& uses, int buffer) { return std::ranges::count(uses, buffer, &Use::buffer) > 0; }

// Without the offers that nothing has taken. Empty if the job leaves out a result of the step.
std::optional<std::vector<Use>> uses_of_job(const Recording& recording, const SideJob& job) {
  auto is_left_out = [&](const Use& use) { return use.access != Access::kRead && !touches(job.uses, use.buffer); };
  if (std::ranges::any_of(recording.uses, is_left_out)) return {};
  std::vector<Use> uses = job.uses;
  std::erase_if(uses,
                [&](const Use& use) { return use.access == Access::kOffer && !touches(recording.uses, use.buffer); });
  return uses;
}

bool must_follow(const std::vector<Use>& later, const std::vector<Use>& earlier) {
  return std::ranges::any_of(later, [&](const Use& own) {
    return std::ranges::any_of(earlier, [&](const Use& other) {
      return own.buffer == other.buffer && (own.access != Access::kRead || other.access != Access::kRead);
    });
  });
}

// Whether one of the steps `before` has taken the recording's job.
bool hand_out(const Recording& recording, std::vector<Recording>& before) {
  if (!recording.side_job) return false;
  const SideJob& job = *recording.side_job;
  const std::optional<std::vector<Use>> uses = uses_of_job(recording, job);
  if (!uses) return false;
  int tried = 0;
  for (auto earlier = before.rbegin(); earlier != before.rend() && tried < kCarriersTried; ++earlier) {
    if (must_follow(*uses, earlier->uses) || earlier->step.delayed != recording.step.delayed) return false;
    std::optional<Carrier>& carrier = earlier->carrier;
    if (!carrier) continue;
    ++tried;
    if (job.size > carrier->capacity) continue;
    carrier->capacity = 0;
    earlier->step.name += '+' + recording.step.name;
    earlier->step.launch = carrier->launch_with(job.arguments);
    for (Use use : *uses) {
      use.field += carrier->field;
      earlier->uses.push_back(use);
    }
    return true;
  }
  return false;
}

}  // namespace

void hand_out_side_jobs(std::vector<Recording>& recordings) {
  std::vector<Recording> remaining;
  for (Recording& recording : recordings) {
    if (!hand_out(recording, remaining)) remaining.push_back(std::move(recording));
  }
  recordings = std::move(remaining);
}

}  // namespace octavo
