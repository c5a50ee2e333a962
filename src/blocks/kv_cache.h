// Reads a KV cache from the inputs cache.keys, cache.values, cache.spans, cache.table and, for FP8, cache.scales.
// docs/inference.md says what each holds. Within a block, every name has the block's as a prefix.
#pragma once

#include "blocks/attention_spec.h"
#include "ops/attention/kv_cache.h"

namespace octavo {

// What read_attention() gives, less all that a cache cannot serve.
AttentionSpec read_cached_attention(Call& call, const Sequences& lines, int64_t heads, const std::string& block);
// For heads of [lines, positions, groups, heads per group, size].
KvCache read_cache(Call& call, const TokenOrder& order, const Heads& heads, const std::string& block);
// From the input query_angles, and key_angles if they differ.
Rotary read_rotary(Call& call, int64_t head_size, bool interleaved, const std::string& block);

}  // namespace octavo
