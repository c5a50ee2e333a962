// The update of delayed scaling.
#pragma once

#include <array>
#include <vector>

#include "formats/scale.h"
#include "plan/builder.h"

namespace octavo {

// Updates dense [1 + history, kSlots] states of one shape in place. Returns the scales they held, [states, kSlots].
Tensor update_scales(Builder& builder, const std::vector<Tensor>& states, const std::array<ScaleRule, kSlots>& rules,
                     bool most_recent);

}  // namespace octavo
