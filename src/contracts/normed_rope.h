// RMSNorm on each head of the queries and keys, and then their rotation, in one pass over memory.
//
// The normalized values and their gradient are rounded to the dtype, as between separate kernels. The backward pass
// works out each head's norm again, so nothing is kept but the input.
#pragma once

#include "contracts/attention_gradient.h"
#include "contracts/rope.h"

namespace octavo {

// The first two parts are the queries and the keys. Backward, they go from the result's gradient to the input's. The
// third is absent, or else is only read for the amax.
struct NormedRopeArgs : RopeArgs {
  struct Norm {
    const void* gamma;
    float gamma_offset, eps;
    const void* x;  // backward: the input
    GroupedStrides x_strides;
    float* gamma_parts;  // backward: [shares, size], which add up to gamma's gradient; or null
  };
  Norm norms[2];
  int64_t shares;  // of the tokens

  // Backward, if it has `dq_sums`: where the queries' gradient lies instead, for the tokens that attention takes. Its
  // places go line by line, and its angles are not used. Only CUDA has it.
  AttentionGradientSource dq;

  // A head must divide a warp's 32 vectors of 8 elements.
  static constexpr bool takes(int64_t size) { return size >= 16 && size <= 256 && (size & (size - 1)) == 0; }
};

void run(Cpu, const NormedRopeArgs& args);
void run(Cuda, const NormedRopeArgs& args);

}  // namespace octavo
