// The CPU's update, for the kernels that build on it.
#pragma once

#include "contracts/multi_tensor.h"

namespace octavo::cpu {

// Of an entry's elements from `begin`, which starts a block, to `end`, which ends one or the tensor.
void update_range(const UpdateSettings& settings, const UpdateEntry& entry, int64_t begin, int64_t end);

}  // namespace octavo::cpu
