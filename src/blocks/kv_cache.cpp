#include "blocks/kv_cache.h"

#include "contracts/kv_cache.h"
#include "ops/attention/rope.h"

namespace octavo {

AttentionSpec read_cached_attention(Call& call, const Sequences& lines, int64_t heads, const std::string& block) {
  AttentionSpec spec = read_attention_over_cache(call, block, lines, heads);
  require(!spec.differentiable, "attention over a cache has no gradient; run it with gradients off");
  require(spec.right == 0, "attention over a cache must be causal, got window_right=", spec.right);
  if (spec.bias || spec.alibi || spec.dropout) {
    fail(OCTAVO_UNSUPPORTED, "attention over a cache takes no bias, ALiBi or dropout");
  }
  return spec;
}

KvCache read_cache(Call& call, const TokenOrder& order, const Heads& heads, const std::string& block) {
  const Shape stored = call.input(within(block, "cache.keys")).shape,
              table = call.input(within(block, "cache.table")).shape;
  require(stored.size() == 4 && stored[0] > 0 && stored[1] > 0,
          "cache.keys must have shape [pages, page size, groups, size] with room for a token, got ", stored);
  const int64_t least = order.packed() ? 1 : heads.q.shape[0];
  require(table.size() == 2 && table[0] >= least, "cache.table must have shape [sequences, pages] with at least ",
          least, " sequences, got ", table);
  const bool fp8 = call.has(within(block, "cache.scales"));
  auto shape = [&](int64_t last) { return Shape{stored[0], stored[1], heads.q.shape[2], last}; };
  auto read = [&](const std::string& name, const Tensor& like) {
    return call.exact(name, fp8 ? DType::kE4M3 : call.dtype(), shape(round_up(like.columns(), kCachePadding)));
  };
  auto read_sums = [&](const std::string& name) -> Tensor {
    if (!call.has(name)) return {};
    const Shape given = call.input(name).shape;
    require(given.size() == 1 && given[0] > 0, name, " must have shape [batch + 1], got ", given);
    return call.state(name, DType::kInt32, given);
  };
  const StepSums sums{read_sums(within(block, "cu_seqlens_q")), read_sums(within(block, "cu_seqlens_kv")),
                      order.packed() ? read_sums(within(block, "cu_seqlens_q_padded")) : Tensor{}};
  return {read(within(block, "cache.keys"), heads.k),
          read(within(block, "cache.values"), heads.v),
          fp8 ? call.exact(within(block, "cache.scales"), DType::kFloat32, shape(2)) : Tensor{},
          checked_step(call.builder(), call.exact(within(block, "cache.spans"), DType::kInt32, {table[0], 3}), sums),
          call.exact(within(block, "cache.table"), DType::kInt32, table),
          order.packed()};
}

Rotary read_rotary(Call& call, int64_t head_size, bool interleaved, const std::string& block) {
  auto read = [&](const std::string& name) {
    const Tensor angles = call.floats(name);
    return checked_angles(call.builder(), angles, Sequences::full(1, angles.rank() > 0 ? angles.shape[0] : 0),
                          head_size);
  };
  if (!call.has(within(block, "query_angles"))) return {};
  const Tensor of_queries = read(within(block, "query_angles")),
               of_keys = call.has(within(block, "key_angles")) ? read(within(block, "key_angles")) : of_queries;
  require(of_keys.columns() == of_queries.columns(), "the rotary angles of keys must be as wide as those of queries, ",
          of_queries.columns(), ", got ", of_keys.columns());
  return {of_queries, of_keys, interleaved};
}

}  // namespace octavo
