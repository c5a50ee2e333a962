// Rotary position embedding.
#pragma once

#include <array>
#include <vector>

#include "ops/attention/sequences.h"
#include "ops/quantize/produce.h"

namespace octavo {

// Heads to move: `from` and `to` are [batch, sequence, groups, heads per group, size] with a dense last axis.
// They may be the same.
struct Rotation {
  Tensor from, to;
  Tensor angles;    // from checked_angles(), or absent to copy only
  float scale = 1;  // of the turned channels; the first rotation's holds for all
};

// A caller's [positions, 1, 1, width] or [positions, width] table as dense FP32 [length, width], or as
// [lines, length, width] if sequences are packed or have `first_positions`, which is int32 or int64 [batch].
Tensor checked_angles(Builder& builder, const Tensor& angles, const Sequences& sequences, int64_t head_size,
                      const Tensor& first_positions = {});

// A caller's [tokens, width], with a row for each token line by line, as dense FP32 [lines, length, width].
Tensor checked_token_angles(Builder& builder, const Tensor& angles, const Sequences& sequences, int64_t head_size);

// Up to three rotations in one kernel. They differ only in heads per group and in the values of their angles.
// `whole`, if present, is the temporary that their results fill, and its amax is taken on the way.
void rope(Builder& builder, const std::vector<Rotation>& rotations, bool interleaved, octavo_pass pass,
          const Tensor& whole = {});

// An RMSNorm of each head, with no bias.
struct HeadRmsNorm {
  Tensor gamma;
  float gamma_offset, eps;
};

// Whether normed_rope() takes these queries or keys.
bool can_norm_with_rope(const Tensor& heads, const Tensor& angles);
// The rotations of queries and keys, each after its norm.
void normed_rope(Builder& builder, const std::vector<Rotation>& rotations, const std::array<HeadRmsNorm, 2>& norms,
                 bool interleaved);
// `inputs` were the forward pass's `from`. A third rotation is that of values which are in their place in `whole`.
// `dq` has no sums, or else those of the queries' gradient. Gives FP32 rows that add up to each gamma's gradient.
std::array<Tensor, 2> normed_rope_backward(Builder& builder, const std::vector<Rotation>& rotations,
                                           const std::array<HeadRmsNorm, 2>& norms, const std::array<Tensor, 2>& inputs,
                                           bool interleaved, const Tensor& whole, const AttentionGradient& dq);

}  // namespace octavo
