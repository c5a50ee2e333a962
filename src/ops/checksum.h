// Work that the device does only if some tensors have changed.
#pragma once

#include <utility>
#include <vector>

#include "contracts/gate.h"
#include "plan/builder.h"

namespace octavo {

struct Checksum {
  Tensor sum;   // int64 [1]
  Tensor amax;  // which the same pass can take, if the tensors have one dtype
};

// Of the bytes of tensors of floats.
Checksum checksum(Builder& builder, const std::vector<Tensor>& tensors);

// Two checksums that shut a kernel's gate while they agree. The default leaves it open.
struct GateSite {
  Tensor present, earlier;

  template <class Args>
  void bind(Kernel<Args>& kernel) const {
    kernel.read(kernel->gate.present, present);
    kernel.read(kernel->gate.earlier, earlier);
  }
};

// Unless the gate is shut, copies the first of each pair of dense, aligned tensors to the second, and then shuts it.
void gated_copy(Builder& builder, const GateSite& gate, const std::vector<std::pair<Tensor, Tensor>>& pairs);

}  // namespace octavo
