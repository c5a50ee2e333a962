// Picks one of an op's implementations. They are listed best first, and the first that does not refuse is taken.
#pragma once

#include <optional>
#include <ranges>
#include <string>

#include "runtime/error.h"

namespace octavo {

// An implementation's answer to a problem is a std::optional<Refusal>, in which std::nullopt accepts it.
struct Refusal {
  std::string reason;  // empty if the next implementation is no slower, so that there is nothing to report
};

// The problem will run slower for want of this implementation. `explain` shows the reason, and `strict` raises it.
template <class... Parts>
Refusal refuse(const Parts&... reason) {
  return {text(reason...)};
}

// The implementation is not meant for the problem, or was measured to be no faster than those after it.
inline Refusal not_preferred() { return {}; }

// Leaves out a reason that is empty or given already.
inline std::string join_reasons(const std::string& earlier, const std::string& reason) {
  if (earlier.find(reason) != std::string::npos) return earlier;
  return earlier.empty() ? reason : earlier + "; " + reason;
}

template <class Implementation>
struct Choice {
  const Implementation* implementation = nullptr;  // null if all refused
  std::string refusal;                             // the reasons of the better ones, for the step that is recorded
};

// Asks each entry's `refusal(problem...)` in turn. Entries after the one that accepts are not asked.
template <std::ranges::range Ranking, class... Problem>
auto choose(const Ranking& ranking, Problem&&... problem) {
  Choice<std::ranges::range_value_t<Ranking>> choice;
  for (const auto& implementation : ranking) {
    const std::optional<Refusal> refusal = implementation.refusal(problem...);
    if (!refusal) {
      choice.implementation = &implementation;
      break;
    }
    choice.refusal = join_reasons(choice.refusal, refusal->reason);
  }
  return choice;
}

}  // namespace octavo
