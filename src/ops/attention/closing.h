// Closes attention's backward pass in the kernel that casts its gradients: that also rounds dq and turns RoPE back.
#pragma once

#include "ops/attention/implementation.h"
#include "ops/quantize/produce.h"

namespace octavo {

// A matrix with all heads of a token's queries, keys and values in each row, and the rotation that they went through.
struct PackedHeads {
  Tensor matrix;
  bool sequence_first;
  int64_t heads, groups, size;
  bool interleaved;                 // group by group, or else all queries first
  Tensor query_angles, key_angles;  // from checked_angles(), or absent
  float rope_scale;
  bool rope_interleaved;
};

bool can_close(const PackedHeads& gradients);
// The gradients before the rotation. The matrix holds those after it, but for the queries that `dq` has.
Source closing_source(Builder& builder, const PackedHeads& gradients, const DqSums& dq);

}  // namespace octavo
