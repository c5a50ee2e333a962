#include "blocks/kv_cache.h"

#include "blocks/catalog.h"
#include "kernels/kv_cache.h"
#include "ops/copy.h"
#include "ops/rope.h"

namespace octavo {

AttentionSpec read_cached_attention(Call& call, const Sequences& lines, int64_t heads) {
  const Sequences whole = Sequences::full(lines.batch, lines.length);
  AttentionSpec spec = read_attention(call, "", whole, whole, heads);
  require(!spec.differentiable, "attention over a cache has no gradient; run it with gradients off");
  require(spec.right == 0, "attention over a cache must be causal, got window_right=", spec.right);
  require(!spec.queries.spans, "attention over a cache takes its lengths from cache.spans alone");
  if (spec.hidden || spec.bias || spec.alibi || spec.dropout) {
    fail(OCTAVO_UNSUPPORTED, "attention over a cache takes no arbitrary mask, bias, ALiBi or dropout");
  }
  return spec;
}

KvCache read_cache(Call& call, const TokenOrder& order, const Heads& heads) {
  const Shape stored = call.input("cache.keys").shape, table = call.input("cache.table").shape;
  require(stored.size() == 4 && stored[0] > 0 && stored[1] > 0,
          "cache.keys must have shape [pages, page size, groups, size] with room for a token, got ", stored);
  const int64_t least = order.packed() ? 1 : heads.q.shape[0];
  require(table.size() == 2 && table[0] >= least, "cache.table must have shape [sequences, pages] with at least ",
          least, " sequences, got ", table);
  const bool fp8 = call.has("cache.scales");
  auto shape = [&](int64_t last) { return Shape{stored[0], stored[1], heads.q.shape[2], last}; };
  auto read = [&](const char* name, const Tensor& like) {
    return call.exact(name, fp8 ? DType::kE4M3 : call.dtype(), shape(round_up(like.columns(), kCachePadding)));
  };
  return {read("cache.keys", heads.k),
          read("cache.values", heads.v),
          fp8 ? call.exact("cache.scales", DType::kFloat32, shape(2)) : Tensor{},
          call.exact("cache.spans", DType::kInt32, {table[0], 3}),
          call.exact("cache.table", DType::kInt32, table),
          order.packed()};
}

Rotary read_rotary(Call& call, int64_t head_size, bool interleaved) {
  auto read = [&](const char* name) {
    const Tensor angles = call.floats(name);
    return checked_angles(call.builder(), angles, Sequences::full(1, angles.rank() > 0 ? angles.shape[0] : 0),
                          head_size);
  };
  if (!call.has("query_angles")) return {};
  const Tensor of_queries = read("query_angles"), of_keys = call.has("key_angles") ? read("key_angles") : of_queries;
  require(of_keys.columns() == of_queries.columns(), "the rotary angles of keys must be as wide as those of queries, ",
          of_queries.columns(), ", got ", of_keys.columns());
  return {of_queries, of_keys, interleaved};
}

void plan_cached_attention(Call& call) {
  Builder& builder = call.builder();
  const Heads given{call.principal("q"), call.operand("k"), call.operand("v")};
  const TokenOrder order(call.options());
  const size_t axis = order.packed() ? 1 : 2;
  const Shape& q = given.q.shape;
  auto expected = [&](int64_t heads, int64_t size) {
    Shape shape = q;
    shape[axis] = heads;
    shape.back() = size;
    return shape;
  };
  const bool ranked = q.size() == axis + 2 && given.k.rank() == q.size() && given.v.rank() == q.size();
  const int64_t groups = ranked ? given.k.shape[axis] : 0;
  require(groups > 0 && q[axis] > 0 && q[axis] % groups == 0 && q.back() > 0 && given.v.columns() > 0 &&
              given.k.shape == expected(groups, q.back()) && given.v.shape == expected(groups, given.v.columns()),
          "q, k and v must be [tokens..., heads, size] for the same tokens, with heads of k and v that divide those "
          "of q; got ",
          q, ", ", given.k.shape, " and ", given.v.shape);
  auto grouped = [&](const Tensor& heads) {
    const bool usable = heads.dtype == call.dtype() && heads.strides.back() == 1;
    return order.batch_first(usable ? heads : duplicate(builder, heads, call.dtype()))
        .split_axis(2, groups, heads.shape[axis] / groups);
  };
  const Heads heads{grouped(given.q), grouped(given.k), grouped(given.v)};
  const AttentionSpec spec = read_cached_attention(call, Sequences::full(heads.q.shape[0], heads.q.shape[1]), q[axis]);
  const Tensor output = builder.temporary(call.dtype(), expected(q[axis], given.v.columns()));
  const Rotary rotary = read_rotary(call, q.back(), call.options().flag("rope_interleaved"));
  cached_attention(builder, read_cache(call, order, heads), spec, heads, rotary, grouped(output));
  Shape shape = expected(q[axis] * given.v.columns(), 1);
  shape.pop_back();
  call.output("y", output, shape);
}

}  // namespace octavo
