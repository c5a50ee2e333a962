// With OCTAVO_REPLAY=1, spares the host a pass's launches once it has made the same ones before.
//
// What a pass launches depends on its plan and on its tensors' addresses alone, and a framework's allocator soon hands
// out the same addresses step after step. Such a pass is recorded as a CUDA graph, which then takes one launch.
#pragma once

#include <cstddef>
#include <functional>
#include <span>

#include "runtime/device.h"

namespace octavo {

// A number that no other pass has.
uint64_t new_pass_number();

// Has the effect of launch(stream). The pass's device must be current.
void launch_or_replay(uint64_t pass_number, std::span<std::byte* const> addresses, CUstream_st* stream,
                      const std::function<void(CUstream_st*)>& launch);

}  // namespace octavo
