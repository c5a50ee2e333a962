// Reads a KV cache from the inputs cache.keys, cache.values, cache.spans, cache.table and, for FP8, cache.scales.
// docs/inference.md says what each holds.
#pragma once

#include "blocks/attention_spec.h"
#include "ops/kv_cache.h"

namespace octavo {

// What read_attention() gives, less all that a cache cannot serve.
AttentionSpec read_cached_attention(Call& call, const Sequences& lines, int64_t heads);
// For heads of [lines, positions, groups, heads per group, size].
KvCache read_cache(Call& call, const TokenOrder& order, const Heads& heads);
// From the input query_angles, and key_angles if they differ.
Rotary read_rotary(Call& call, int64_t head_size, bool interleaved);

}  // namespace octavo
