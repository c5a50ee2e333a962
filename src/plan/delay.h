// Cuts a backward pass in two, so that a pipeline can send the input's gradient on before it computes the weights'.
//
// The option wgrad=delayed plans the first half and wgrad=alone the second. Their backward passes list the same ports,
// and those that a half does not touch are empty there. The second half reads the workspace that the first one left.
#pragma once

#include "plan/builder.h"
#include "plan/options.h"

namespace octavo {

enum class Wgrad : uint8_t { kAtOnce, kDelayed, kAlone };

Wgrad read_wgrad(Options& options);
// builder.finish(op), for that half.
Plan finish_half(Builder& builder, const std::string& op, Wgrad wgrad);

}  // namespace octavo
