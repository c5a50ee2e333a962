// Rotary position embedding.
#pragma once

#include <vector>

#include "ops/attention/sequences.h"

namespace octavo {

// Heads to move: `from` and `to` are [batch, sequence, groups, heads per group, size] with a dense last axis.
// They may be the same.
struct Rotation {
  Tensor from, to;
  Tensor angles;  // from checked_angles(), or absent to copy only
};

// A caller's [positions, 1, 1, width] or [positions, width] table as dense FP32 [length, width], or as
// [lines, length, width] if sequences are packed or have `first_positions`, which is int32 or int64 [batch].
Tensor checked_angles(Builder& builder, const Tensor& angles, const Sequences& sequences, int64_t head_size,
                      const Tensor& first_positions = {});

// Up to three rotations in one kernel. They differ only in heads per group and in the values of their angles.
// `whole`, if present, is the temporary that their results fill, and its amax is taken on the way.
void rope(Builder& builder, const std::vector<Rotation>& rotations, bool interleaved, octavo_pass pass,
          const Tensor& whole = {});

}  // namespace octavo
