// Keeps steps alive while a CUDA graph can replay them. They own the kernels that cuDNN compiled, which the caches
// would otherwise unload.
#pragma once

#include "plan/plan.h"

namespace octavo {

// Whether `stream` is being captured. If so, gives its graph a share of `steps`. The stream's device must be current.
bool share_with_capture(const std::vector<Step>& steps, CUstream_st* stream);

}  // namespace octavo
