// Causal attention of a step's new tokens, which join a cache of keys and values on the way.
#pragma once

#include "ops/attention/spec.h"

namespace octavo {

// The tensors of contracts/kv_cache.h, all dense.
struct KvCache {
  Tensor keys, values;  // [pages, page size, groups, padded size]
  Tensor scales;        // absent unless those hold FP8
  Tensor spans, table;  // with a row for each sequence
  bool packed = false;
};

// Tables of dense FP32 [positions, width], or absent.
struct Rotary {
  Tensor query_angles, key_angles;
  bool interleaved = false;
};

// Running sums that a caller gave beside the cache: dense int32, or absent.
struct StepSums {
  Tensor queries, keys, starts;
};

// The spans of the step, made unsound where the sums say otherwise.
Tensor checked_step(Builder& builder, const Tensor& spans, const StepSums& sums);

// Heads here are [lines, positions, groups, heads per group, size].
Heads turn_at_positions(Builder& builder, const KvCache& cache, const Heads& heads, const Rotary& rotary);
void cached_attention(Builder& builder, const KvCache& cache, const AttentionSpec& spec, const Heads& heads,
                      const Rotary& rotary, const Tensor& output);

}  // namespace octavo
