// Attention, with or without a cache, and rotary embeddings as single ops of the C API.
#include "blocks/attention_spec.h"
#include "blocks/context_parallel.h"
#include "blocks/kv_cache.h"
#include "catalog/catalog.h"
#include "ops/attention/rope.h"
#include "ops/copy.h"

namespace octavo {
namespace {

// Heads in the compute dtype with a dense last axis. Other strides are taken as they are.
Tensor heads_of(Call& call, const TokenOrder& order, const std::string& name, const Tensor& tensor) {
  const size_t rank = order.packed() ? 3 : 4;
  require(tensor.rank() == rank && tensor.shape[rank - 2] > 0 && tensor.columns() > 0, name,
          order.packed() ? " must have three axes (tokens" : " must have four axes (sequence and batch",
          ", heads, size), the last two not empty, got shape ", tensor.shape);
  const bool usable = tensor.dtype == call.dtype() && tensor.strides.back() == 1;
  return usable ? tensor : duplicate(call.builder(), tensor, call.dtype());
}

Sequences lines_of(const TokenOrder& order, const Tensor& heads) {
  return order.full_lines(Shape(heads.shape.begin(), heads.shape.end() - 2));
}

Tensor read_start_positions(Call& call, int64_t batch) {
  if (!call.has("start_positions")) return {};
  const bool wide = call.input("start_positions").dtype == DType::kInt64;
  return call.state("start_positions", wide ? DType::kInt64 : DType::kInt32, {batch});
}

}  // namespace

void plan_rope(Call& call) {
  Builder& builder = call.builder();
  const Tensor input = call.principal("x");
  const TokenOrder order(call.options());
  const Tensor x = heads_of(call, order, "x", input);
  const bool interleaved = call.options().flag("rope_interleaved");
  ContextParallel spread(call);
  const Sequences lines = spread.whole(lines_of(order, x));
  const Sequences sequences = read_sequences(call, "", "", lines);
  spread.cut("cu_seqlens", sequences, sequences);
  const Tensor angles = spread.own_angles(checked_angles(builder, call.floats("angles"), sequences, x.columns(),
                                                         read_start_positions(call, sequences.batch)));
  auto turn = [&](const Tensor& from, octavo_pass pass) {
    Tensor to = builder.temporary(x.dtype, x.shape);
    auto grouped = [&](const Tensor& heads) {
      return order.batch_first(heads).split_axis(2, 1, x.shape[x.rank() - 2]);
    };
    rope(builder, {{grouped(from), grouped(to), angles}}, interleaved, pass);
    return to;
  };
  call.output("y", turn(x, OCTAVO_FORWARD), x.shape);
  builder.begin_backward();
  call.gradient(input, turn(call.output_gradient("y", x.shape).reshape(x.shape), OCTAVO_BACKWARD));
}

void plan_attention(Call& call) {
  Builder& builder = call.builder();
  const Heads given{call.principal("q"), call.operand("k"), call.operand("v")};
  const TokenOrder order(call.options());
  auto view = [&](const std::string& name, const Tensor& tensor) {
    return order.batch_first(heads_of(call, order, name, tensor));
  };
  const Heads heads{view("q", given.q), view("k", given.k), view("v", given.v)};
  const Shape& q = heads.q.shape;
  const Shape& k = heads.k.shape;
  const int64_t v_size = given.v.columns();
  require(k[0] == q[0] && q[2] % k[2] == 0 && k[3] == q[3],
          "k must have q's batch size and head size, and a number of heads that divides q's; got q ", given.q.shape,
          " and k ", given.k.shape);
  require(heads.v.shape == Shape{k[0], k[1], k[2], v_size}, "v must have k's shape but for the last axis; got k ",
          given.k.shape, " and v ", given.v.shape);

  ContextParallel spread(call);
  AttentionSpec spec =
      read_attention(call, "", spread.whole(lines_of(order, given.q)), spread.whole(lines_of(order, given.k)), q[2]);
  spread.cut("cu_seqlens_q", spec.queries, spec.keys);
  spec.max_logits = call.options().flag("max_logits");
  Shape shape = given.q.shape;
  shape.back() = v_size;
  const Tensor output = builder.temporary(call.dtype(), shape);
  auto like = [&](const Tensor& tensor) { return builder.temporary(call.dtype(), tensor.shape); };
  const Heads gradients{like(given.q), like(given.k), like(given.v)};
  SpreadAttention attention(
      spread, spec, heads, order.batch_first(output),
      {order.batch_first(gradients.q), order.batch_first(gradients.k), order.batch_first(gradients.v)});
  const Tensor max_logits = attention.forward();
  shape.pop_back();
  shape.back() *= v_size;
  call.output("y", output, shape);
  if (max_logits) call.output("max_logits", dense(builder, max_logits, call.dtype()), max_logits.shape);

  builder.begin_backward();
  give_gradients(call, "",
                 attention.backward(order.batch_first(call.output_gradient("y", shape).reshape(output.shape))));
  call.gradient(given.q, gradients.q);
  call.gradient(given.k, gradients.k);
  call.gradient(given.v, gradients.v);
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
  const AttentionSpec spec = read_cached_attention(call, order.full_lines(Shape(q.begin(), q.end() - 2)), q[axis], "");
  const Tensor output = builder.temporary(call.dtype(), expected(q[axis], given.v.columns()));
  const Rotary rotary = read_rotary(call, q.back(), call.options().flag("rope_interleaved"), "");
  cached_attention(builder, read_cache(call, order, heads, ""), spec, heads, rotary, grouped(output));
  Shape shape = expected(q[axis] * given.v.columns(), 1);
  shape.pop_back();
  call.output("y", output, shape);
}

}  // namespace octavo
