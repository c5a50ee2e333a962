#include "blocks/context_parallel.h"

#include "contracts/shards.h"
#include "ops/copy.h"

namespace octavo {
namespace {

// Keys and values travel in one tensor, each head's value after its key.
Heads beside(const Tensor& q, const Tensor& both) {
  return {q, both.slice(3, 0, q.columns()), both.slice(3, q.columns(), both.columns() - q.columns())};
}

}  // namespace

Sequences ContextParallel::whole(Sequences lines) const {
  if (!group_) return lines;
  require(lines.packed || lines.length % 2 == 0, "under context parallelism a rank must hold two equal chunks of each",
          " sequence, got ", lines.length, " positions");
  lines.length = Sequences::full(lines.batch, lines.length * group_.ranks).length;
  return lines;
}

void ContextParallel::cut(const std::string& sums, const Sequences& queries, const Sequences& keys) {
  if (!group_) return;
  require(keys.length == queries.length, "context parallelism needs as many keys as queries, got ",
          keys.length / group_.ranks, " and ", queries.length / group_.ranks);
  if (queries.spans && !queries.packed)
    fail(OCTAVO_UNSUPPORTED, "context parallelism takes padding only in the layout thd");
  sequences_ = slots_ = queries;
  if (!queries.packed) return;
  const Tensor offsets = call_.input(call_.has(sums + "_padded") ? sums + "_padded" : sums);
  slots_.spans = call_.builder().temporary(DType::kInt32, {queries.batch, 2});
  Kernel<SlotsArgs> kernel;
  kernel->batch = queries.batch;
  kernel->entries = offsets.elements();
  kernel->chunks = 2 * group_.ranks;
  kernel.read(kernel->offsets, offsets);
  kernel.read(kernel->query_spans, queries.spans);
  kernel.read(kernel->key_spans, keys.spans);
  kernel.write(kernel->slots, slots_.spans);
  kernel.record(call_.builder(), "slots");
}

void ContextParallel::deal(const Tensor& from, const Tensor& to, bool to_whole, bool own) const {
  const Tensor& whole = to_whole ? to : from;
  Kernel<DealArgs> kernel;
  kernel->slots = {nullptr, slots_.packed ? slots_.batch : whole.shape[0], slots_.length, slots_.packed};
  kernel->ranks = group_.ranks;
  kernel->first_rank = own ? group_.rank : 0;
  kernel->count = own ? 1 : group_.ranks;
  kernel->bytes = count_elements(Shape(whole.shape.begin() + 2, whole.shape.end())) * size_of(whole.dtype);
  kernel->to_whole = to_whole;
  kernel.read(kernel->slots.spans, slots_.spans);
  kernel.read(kernel->from, from);
  kernel.write(kernel->to, to);
  kernel.record(call_.builder(), "deal");
}

Tensor ContextParallel::own_angles(const Tensor& angles) const {
  if (!group_) return angles;
  Shape shape = angles.shape;
  shape[shape.size() - 2] /= group_.ranks;
  Tensor own = call_.builder().temporary(angles.dtype, shape);
  deal(angles.rank() == 3 ? angles : angles.split_axis(0, 1, angles.shape[0]), own, false, true);
  return own;
}

Sequences ContextParallel::chunks(int64_t rank, bool first, bool second) const {
  Sequences result = sequences_;
  result.length /= group_.ranks * (result.packed || (first && second) ? 1 : 2);
  if (!result.packed) return result;
  result.spans = call_.builder().temporary(DType::kInt32, {result.batch, 2});
  Kernel<ChunkSpansArgs> kernel;
  *kernel = {.batch = result.batch, .ranks = group_.ranks, .rank = rank, .first = first, .second = second};
  kernel.read(kernel->slots, slots_.spans);
  kernel.read(kernel->spans, sequences_.spans);
  kernel.write(kernel->result, result.spans);
  kernel.record(call_.builder(), "chunk_spans");
  return result;
}

SpreadAttention::SpreadAttention(const ContextParallel& context, AttentionSpec spec, Heads inputs, Tensor output,
                                 Heads gradients)
    : context_(context),
      builder_(context.call_.builder()),
      group_(context.group_),
      spec_(std::move(spec)),
      inputs_(std::move(inputs)),
      gradients_(std::move(gradients)),
      output_(std::move(output)) {
  if (!group_) {
    attention_.emplace(builder_, spec_, inputs_, output_, gradients_);
    return;
  }
  unapplied_mask_ = std::exchange(spec_.mask, {});
  mode_ = context.call_.options().choice<Mode>(
      "context_parallel.exchange", {{"p2p", Mode::kRing}, {"all_gather", Mode::kAllGather}, {"a2a", Mode::kAllToAll}});
  if (spec_.bias || spec_.alibi || spec_.max_logits) {
    fail(OCTAVO_UNSUPPORTED, "context parallelism takes no bias or ALiBi, and gives no largest logits");
  }
  if (mode_ == Mode::kAllToAll) {
    require(inputs_.k.shape[2] % group_.ranks == 0, "the exchange a2a needs key heads in a multiple of the ",
            group_.ranks, " ranks, got ", inputs_.k.shape[2]);
    return;
  }
  if (spec_.fp8) fail(OCTAVO_UNSUPPORTED, "under context parallelism FP8 attention needs the exchange a2a");
  if (spec_.left >= 0 || spec_.right > 0) {
    if (mode_ == Mode::kRing || spec_.queries.packed) {
      fail(OCTAVO_UNSUPPORTED, "under context parallelism a window needs the exchange a2a, or all_gather without thd");
    }
    mode_ = Mode::kWindow;
  }
  if (spec_.dropout)
    seeds_ = context.call_.exact("context_parallel.seeds", DType::kInt64, {greater<int64_t>(group_.ranks, 2), 2});
}

Tensor SpreadAttention::forward() {
  if (mode_ == Mode::kNone) return attention_->forward();
  if (mode_ == Mode::kAllToAll) {
    forward_by_heads();
  } else if (mode_ == Mode::kWindow) {
    forward_in_windows();
  } else {
    forward_in_pieces();
  }
  mark_refused_mask(builder_, unapplied_mask_, output_);
  return {};
}

Attention::Gradients SpreadAttention::backward(const Tensor& output_gradient) {
  if (mode_ == Mode::kNone) return attention_->backward(output_gradient);
  if (mode_ == Mode::kAllToAll) return backward_by_heads(output_gradient);
  return mode_ == Mode::kWindow ? backward_in_windows(output_gradient) : backward_in_pieces(output_gradient);
}

Tensor SpreadAttention::key_values() {
  const auto& [q, k, v] = inputs_;
  Tensor both = builder_.temporary(k.dtype, {k.shape[0], k.shape[1], k.shape[2], k.columns() + v.columns()});
  const Heads parts = beside(q, both);
  copy(builder_, k, parts.k);
  copy(builder_, v, parts.v);
  return both;
}

void SpreadAttention::give_key_values(const Tensor& gradient) {
  const Heads parts = beside(inputs_.q, gradient);
  copy(builder_, parts.k, gradients_.k);
  copy(builder_, parts.v, gradients_.v);
}

// Under a causal mask, all queries see the first chunk of an earlier rank and none its second. Only the second chunk
// of queries sees a later rank, and sees all of it.
SpreadAttention::Piece SpreadAttention::piece(int64_t step) const {
  Piece piece{step, (group_.rank - step + group_.ranks) % group_.ranks, spec_};
  AttentionSpec& spec = piece.spec;
  const bool causal = spec_.right == 0;
  spec.queries = context_.chunks(group_.rank, !causal || piece.source <= group_.rank, true);
  spec.keys = step == 0 ? spec.queries : context_.chunks(piece.source, true, !causal || piece.source > group_.rank);
  if (seeds_) spec.dropout.seed = seeds_.slice(0, step, 1);
  if (step == 0) return piece;
  spec.right = -1;
  spec.sink = false;
  spec.sinks = {};
  return piece;
}

Tensor SpreadAttention::Piece::queries(const Tensor& heads) const {
  return heads.slice(1, heads.shape[1] - spec.queries.length, spec.queries.length);
}

Heads SpreadAttention::Piece::heads(const Tensor& q, const Tensor& key_values) const {
  return beside(queries(q), key_values.slice(1, 0, spec.keys.length));
}

template <class Body>
void SpreadAttention::for_each_piece(const Body& body) {
  const Tensor& q = inputs_.q;
  Tensor held = key_values();
  if (mode_ == Mode::kAllGather) {
    const Pending pending = all_gather(builder_, group_, held);
    body(piece(0), q, held);
    const Tensor all = pending.wait();
    for (int64_t step = 1; step < group_.ranks; ++step) {
      const Piece next = piece(step);
      body(next, q, all.slice(0, next.source * q.shape[0], q.shape[0]));
    }
    return;
  }
  for (int64_t step = 0; step + 1 < group_.ranks; ++step) {
    const Pending pending = shift(builder_, group_, held, 1);
    body(piece(step), q, held);
    held = pending.wait();
  }
  body(piece(group_.ranks - 1), q, held);
}

void SpreadAttention::fold(const Tensor& sums, const Tensor& part, const Tensor& part_lse) {
  Kernel<FoldArgs> kernel;
  *kernel = {.lines = sums.shape[0],
             .rows = sums.shape[1] * sums.shape[2],
             .part_rows = part.shape[1] * part.shape[2],
             .size = sums.columns(),
             .dtype = part.dtype};
  kernel.read(kernel->part, part);
  kernel.write(kernel->sums, sums);
  if (part_lse) {
    kernel.read(kernel->part_lse, dense(builder_, part_lse, DType::kFloat32));
    kernel.read(kernel->lse, lse_);
    lse_ = builder_.temporary(DType::kFloat32, lse_.shape);
    kernel.write(kernel->joint_lse, lse_);
  }
  kernel.record(builder_, "fold");
}

void SpreadAttention::forward_in_pieces() {
  Tensor sums;
  for_each_piece([&](Piece piece, const Tensor& q, const Tensor& key_values) {
    piece.spec.differentiable = false;
    const Tensor part = builder_.temporary(output_.dtype, piece.queries(output_).shape);
    const Heads heads = piece.heads(q, key_values);
    Attention attention(builder_, piece.spec, heads, part, heads);  // it runs no backward pass
    attention.forward();
    if (piece.step > 0) return fold(sums, part, attention.lse());
    sums = duplicate(builder_, part, DType::kFloat32);
    lse_ = duplicate(builder_, attention.lse(), DType::kFloat32);
  });
  copy(builder_, sums, output_);
}

// With the output and the log-sum-exps of the whole, each piece's usual backward pass gives its share of the
// gradients. Those of keys and values go straight back to their rank while the next piece runs.
Attention::Gradients SpreadAttention::backward_in_pieces(const Tensor& output_gradient) {
  const Tensor& k = inputs_.k;
  const int64_t lines = k.shape[0], width = k.columns() + inputs_.v.columns();
  const bool scatters = mode_ == Mode::kAllGather;
  const Tensor all = builder_.temporary(k.dtype, {group_.ranks * lines, k.shape[1], k.shape[2], width});
  Attention::Gradients others;
  Tensor dq, d_key_values;
  std::optional<Pending> returning;
  for_each_piece([&](const Piece& piece, const Tensor& q, const Tensor& key_values) {
    const Tensor part =
        scatters ? all.slice(0, piece.source * lines, lines) : builder_.temporary(k.dtype, key_values.shape);
    if (piece.spec.keys.length < k.shape[1]) clear(builder_, part);
    const Heads gradients = piece.heads(builder_.temporary(q.dtype, piece.queries(q).shape), part);
    Attention attention(builder_, piece.spec, piece.heads(q, key_values), piece.queries(output_), gradients);
    copy(builder_, piece.queries(lse_), attention.lse());
    const Attention::Gradients found = attention.backward(piece.queries(output_gradient));
    if (piece.step == 0) {
      others = found;
      dq = duplicate(builder_, gradients.q, DType::kFloat32);
      d_key_values = duplicate(builder_, part, DType::kFloat32);
      return;
    }
    const std::optional<Pending> earlier = returning;
    if (!scatters) returning = shift(builder_, group_, part, group_.ranks - piece.step);
    fold(dq, gradients.q);
    if (earlier) fold(d_key_values, earlier->wait());
  });
  if (scatters) returning = reduce_scatter(builder_, group_, all);
  copy(builder_, dq, gradients_.q);
  if (scatters) {
    d_key_values = returning->wait();
  } else if (returning) {
    fold(d_key_values, returning->wait());
  }
  give_key_values(d_key_values);
  return others;
}

Tensor SpreadAttention::all_key_values() {
  const Tensor gathered = all_gather(builder_, group_, key_values()).wait();
  Tensor whole =
      builder_.temporary(gathered.dtype, {output_.shape[0], spec_.keys.length, gathered.shape[2], gathered.columns()});
  context_.deal(gathered, whole, true, false);
  return whole;
}

// The diagonal is made to end at the last key, and the window moved by the keys that lie past the chunk.
Attention SpreadAttention::window(int64_t half, const Tensor& key_values, const Tensor& d_key_values) const {
  AttentionSpec spec = spec_;
  const int64_t size = output_.shape[1] / 2;
  const int64_t start = size * (half == 0 ? group_.rank : 2 * group_.ranks - 1 - group_.rank);
  const int64_t after = spec.keys.length - start - size, past = spec.right < 0 ? after : lesser(spec.right, after);
  const int64_t first = spec.left < 0 ? 0 : greater<int64_t>(start - spec.left, 0);
  spec.queries.length = size;
  spec.keys.length = start + size + past - first;
  spec.bottom_right = true;
  if (spec.left >= 0) spec.left += past;
  if (spec.right >= 0) spec.right -= past;
  if (seeds_) spec.dropout.seed = seeds_.slice(0, half, 1);
  auto heads = [&](const Tensor& q, const Tensor& both) {
    return beside(q.slice(1, half * size, size), both.slice(1, first, spec.keys.length));
  };
  return {builder_, spec, heads(inputs_.q, key_values), output_.slice(1, half * size, size),
          heads(gradients_.q, d_key_values)};
}

void SpreadAttention::forward_in_windows() {
  const Tensor whole = all_key_values();
  for (const int64_t half : {0, 1}) {
    Attention attention = window(half, whole, whole);
    attention.forward();
    window_lses_.at(half) = attention.lse();
  }
}

Attention::Gradients SpreadAttention::backward_in_windows(const Tensor& output_gradient) {
  const Tensor whole = all_key_values();
  const int64_t size = output_.shape[1] / 2;
  Tensor sums, sinks;
  for (const int64_t half : {0, 1}) {
    const Tensor part = builder_.temporary(whole.dtype, whole.shape);
    clear(builder_, part);
    Attention attention = window(half, whole, part);
    copy(builder_, window_lses_.at(half), attention.lse());
    const Tensor of_sinks = attention.backward(output_gradient.slice(1, half * size, size)).sinks;
    if (half == 0) {
      sums = duplicate(builder_, part, DType::kFloat32);
      sinks = of_sinks;
      continue;
    }
    fold(sums, part);
    if (sinks) fold(sinks.reshape({1, 1, 1, sinks.elements()}), of_sinks.reshape({1, 1, 1, sinks.elements()}));
  }
  const Tensor dealt =
      builder_.temporary(whole.dtype, {group_.ranks * whole.shape[0], 2 * size, whole.shape[2], whole.columns()});
  context_.deal(dense(builder_, sums, whole.dtype), dealt, false, false);
  give_key_values(reduce_scatter(builder_, group_, dealt).wait());
  return {.sinks = sinks};
}

Tensor SpreadAttention::some_heads(const Tensor& like) const {
  const Shape& shape = like.shape;
  return builder_.temporary(like.dtype, {shape[0], shape[1] * group_.ranks, shape[2] / group_.ranks, shape[3]});
}

// One tensor is packed or unpacked while another travels.
void SpreadAttention::trade(const std::vector<Tensor>& from, const std::vector<Tensor>& to, bool to_whole) {
  auto by_rank = [&](const Tensor& own) {  // [ranks, lines, positions, heads, size]
    return own.split_axis(2, group_.ranks, own.shape[2] / group_.ranks).swap_axes(1, 2).swap_axes(0, 1);
  };
  std::vector<Pending> pending;
  for (size_t index = 0; index < from.size(); ++index) {
    const Tensor sent = builder_.temporary(from[index].dtype, by_rank(to_whole ? from[index] : to[index]).shape);
    to_whole ? copy(builder_, by_rank(from[index]), sent) : context_.deal(from[index], sent, false, false);
    pending.push_back(all_to_all(builder_, group_, sent));
  }
  for (size_t index = 0; index < from.size(); ++index) {
    const Tensor received = pending[index].wait();
    to_whole ? context_.deal(received, to[index], true, false) : copy(builder_, received, by_rank(to[index]));
  }
}

Tensor SpreadAttention::own_sinks(const Tensor& sinks) const {
  const int64_t count = sinks.elements() / group_.ranks;
  return sinks.slice(0, group_.rank * count, count);
}

void SpreadAttention::forward_by_heads() {
  auto traded = [&] { return Heads{some_heads(inputs_.q), some_heads(inputs_.k), some_heads(inputs_.v)}; };
  const Heads heads = traded();
  const Tensor output = some_heads(output_);
  traded_gradients_ = traded();
  trade({inputs_.q, inputs_.k, inputs_.v}, {heads.q, heads.k, heads.v}, true);
  AttentionSpec spec = spec_;
  spec.keys = spec.queries;
  if (spec.sinks) spec.sinks = own_sinks(spec.sinks);
  attention_.emplace(builder_, spec, heads, output, traded_gradients_).forward();
  trade({output}, {output_}, false);
}

Attention::Gradients SpreadAttention::backward_by_heads(const Tensor& output_gradient) {
  const Tensor traded = some_heads(output_);
  trade({output_gradient}, {traded}, true);
  Attention::Gradients others = attention_->backward(traded);
  const auto& [dq, dk, dv] = traded_gradients_;
  trade({dq, dk, dv}, {gradients_.q, gradients_.k, gradients_.v}, false);
  if (!others.sinks) return others;
  const Tensor all = builder_.temporary(DType::kFloat32, spec_.sinks.shape);
  clear(builder_, all);
  copy(builder_, std::exchange(others.sinks, all), own_sinks(all));
  return others;
}

}  // namespace octavo
