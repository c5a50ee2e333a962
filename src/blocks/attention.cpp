#include "blocks/attention.h"

#include "blocks/kv_cache.h"
#include "ops/attention/rows.h"
#include "ops/copy.h"

namespace octavo {
namespace {

constexpr int64_t kMaxHeads = 1 << 20;

// [lines, positions, groups, heads per group, size] as [lines, positions, heads, size], where strides allow it.
Tensor merge_groups(Tensor heads) {
  const int64_t stride = heads.strides[heads.shape[3] == 1 ? 2 : 3];
  heads.shape = {heads.shape[0], heads.shape[1], heads.shape[2] * heads.shape[3], heads.shape[4]};
  heads.strides = {heads.strides[0], heads.strides[1], stride, 1};
  return heads;
}

Heads merge_groups(const Heads& heads) { return {merge_groups(heads.q), merge_groups(heads.k), merge_groups(heads.v)}; }

Tensor read_memory(Call& call, const std::string& block) {
  const std::string own = within(block, "encoder_output");
  return call.operand(call.has(own) ? own : "encoder_output");
}

}  // namespace

HeadNorm::HeadNorm(Call& call, const std::string& block, const std::string& name, int64_t heads, int64_t head_size)
    : builder_(call.builder()), width_(head_size) {
  if (const std::string key = within(block, "qk_l2_eps"); call.options().has(key)) {
    l2_eps_ = call.options().real(key, 0, kLargestFloat);
  } else if (call.has(within(block, "q_norm.gamma")) || call.has(within(block, "k_norm.gamma"))) {
    if (call.options().flag(within(block, "qk_norm_across_heads"))) {
      if (call.options().has("tensor_parallel.group")) {
        fail(OCTAVO_UNSUPPORTED, "qk_norm_across_heads does not work under tensor parallelism");
      }
      width_ *= heads;
    }
    norm_.emplace(call, within(block, name), Shape{width_});
  }
}

// x / sqrt(sum(x^2) + eps) is RMSNorm with eps / size, divided by sqrt(size).
Tensor HeadNorm::forward(const Tensor& x) {
  if (norm_) return norm_->forward(LazyMatrix::of(builder_, regrouped(x))).plain().reshape(x.shape);
  const Tensor zeros = builder_.temporary(x.dtype, {x.columns()});
  clear(builder_, zeros);
  const auto eps = static_cast<float>(l2_eps_.value_or(0) / static_cast<double>(x.columns()));
  const Normalized normalized =
      norm(builder_, x, zeros, {}, {.centered = false, .eps = eps, .zero_centered_gamma = true}, {});
  l2_source_ = normalized.source;
  return normalized.result.plain;
}

Tensor HeadNorm::backward(const Tensor& dy) {
  if (norm_) return norm_->backward(LazyMatrix::of(builder_, regrouped(dy))).plain().reshape(dy.shape);
  return norm_backward(builder_, l2_source_, dy, {}).dx;
}

HeadRmsNorm HeadNorm::parameters() {
  NormBlock& norm = norm_.value();
  return {norm.gamma(), norm.spec().zero_centered_gamma ? 1.0F : 0.0F, norm.spec().eps};
}

void HeadNorm::give_gradient(const Tensor& gamma_parts) { norm_.value().give_gradient("gamma", gamma_parts); }

AttentionBlock::AttentionBlock(Call& call, const std::string& name, const Shape& shape, const Descriptions* key_value)
    : Block(call, name, shape),
      order_(call.options()),
      memory_(key_value != nullptr ? read_memory(call, name) : Tensor{}),
      query_tokens_(order_.token_axes("x", shape)),
      key_tokens_(query_tokens_),
      heads_(call.options().integer(scoped("heads"), 1, kMaxHeads)),
      groups_(call.options().integer(scoped("groups"), 1, heads_, heads_)),
      head_size_(call.options().integer(scoped("head_size"), 1, kMaxHeads)),
      interleaved_(call.options().flag(scoped("interleaved"))),
      rope_interleaved_(call.options().flag(scoped("rope_interleaved"))),
      cached_(!memory_ && call.has(scoped("cache.keys"))),
      q_norm_(call, name, "q_norm", heads_, head_size_),
      k_norm_(call, name, "k_norm", groups_, head_size_) {
  require(heads_ % groups_ == 0, "option groups must divide the ", heads_, " heads, got ", groups_);
  expect_features(memory_ ? "queries" : "queries, keys and values", shape, heads_ + (memory_ ? 0 : 2 * groups_));
  shape_.back() = heads_ * head_size_;
  if (key_value != nullptr) {
    require(memory_.rank() > 0, "encoder_output must have at least one axis, got a scalar");
    const Shape& projected = key_value_.emplace(call, *key_value, memory_.shape).output_shape();
    key_tokens_ = order_.token_axes("encoder_output", projected);
    expect_features("keys and values", projected, 2 * groups_);
  }
  const Sequences query_lines = order_.full_lines(query_tokens_), key_lines = order_.full_lines(key_tokens_);
  require(key_lines.batch == query_lines.batch, "encoder_output must have x's batch size, ", query_lines.batch,
          ", got shape ", memory_.shape);
  const Builder::Scope scope(builder_, name_);
  const Sequences whole_lines = spread_.whole(query_lines);
  if (cached_ && whole_lines.length != query_lines.length) {
    fail(OCTAVO_UNSUPPORTED, "attention over a cache does not work under context parallelism");
  }
  spec_ = cached_ ? read_cached_attention(call, query_lines, heads_, name_)
                  : read_attention(call, name_, whole_lines, spread_.whole(key_lines), heads_);
  spread_.cut(scoped("cu_seqlens_q"), spec_.queries, spec_.keys);
  if (q_norm_.is_l2()) spec_.product_scale = static_cast<float>(1 / static_cast<double>(head_size_));
  if (!cached_) read_angles();
  turns_last_ = q_norm_ && call.options().flag(scoped("qk_norm_before_rope")) && call.has(scoped("query_angles"));
  // Attention reads the projections in place unless they are normalized or their query heads are unevenly spaced.
  repacks_ = q_norm_ || (!memory_ && interleaved_ && groups_ > 1 && groups_ < heads_);
}

void AttentionBlock::expect_features(const char* what, const Shape& shape, int64_t heads) const {
  require(shape.back() == heads * head_size_, "the projection that gives attention its ", what, " must have ",
          heads * head_size_, " rows, for ", heads, " heads of ", head_size_, ", got ", shape.back());
}

void AttentionBlock::read_angles() {
  const std::string of_queries = scoped("query_angles"), of_keys = scoped("key_angles");
  if (!call_.has(of_queries)) return;
  rope_scale_ = static_cast<float>(call_.options().real(scoped("rope_scale"), 0, kLargestFloat, 1));
  const bool by_token = call_.options().flag(scoped("angles_by_token"));
  auto read = [&](const std::string& name, const Sequences& sequences) {
    const Tensor angles = call_.floats(name);
    return spread_.own_angles(by_token ? checked_token_angles(builder_, angles, sequences, head_size_)
                                       : checked_angles(builder_, angles, sequences, head_size_));
  };
  query_angles_ = read(of_queries, spec_.queries);
  if (!call_.has(of_keys) && !memory_ && (by_token || spec_.has_same_lengths())) {
    key_angles_ = query_angles_;
  } else {
    key_angles_ = read(call_.has(of_keys) ? of_keys : of_queries, spec_.keys);
  }
}

Heads AttentionBlock::unpack(const Projected& projected) const {
  const int64_t per_group = heads_ / groups_;
  const int64_t queries = memory_ ? 0 : per_group;  // of each group, in the matrix of keys and values
  const Tensor all = order_.by_position(projected.kv, key_tokens_).split_axis(2, groups_ * (queries + 2), head_size_);
  // `count` heads of each group, after `before` others.
  auto part = [&](int64_t before, int64_t count) {
    if (interleaved_) return all.split_axis(2, groups_, queries + 2).slice(3, before, count);
    return all.slice(2, groups_ * before, groups_ * count).split_axis(2, groups_, count);
  };
  return {memory_ ? as_heads(projected.q, false) : part(0, per_group), part(queries, 1), part(queries + 1, 1)};
}

Tensor AttentionBlock::as_heads(const Tensor& dense, bool of_keys) const {
  const Shape& tokens = of_keys ? key_tokens_ : query_tokens_;
  return order_.by_position(
      dense.reshape({count_elements(tokens), groups_, of_keys ? 1 : heads_ / groups_, head_size_}), tokens);
}

Tensor AttentionBlock::as_rows(const Tensor& heads) const {
  return (order_.sequence_first() ? heads.swap_axes(0, 1) : heads).reshape({heads.rows(), head_size_});
}

Tensor AttentionBlock::new_heads(bool of_keys) {
  const int64_t tokens = count_elements(of_keys ? key_tokens_ : query_tokens_);
  return as_heads(builder_.temporary(call_.dtype(), {tokens, of_keys ? groups_ : heads_, head_size_}), of_keys);
}

void AttentionBlock::move(const Heads& from, const Heads& to, bool turn, octavo_pass pass) {
  std::vector<Rotation> rotations{{from.q, to.q, turn ? query_angles_ : Tensor{}, rope_scale_}};
  if (memory_) rope(builder_, std::exchange(rotations, {}), rope_interleaved_, pass);
  rotations.push_back({from.k, to.k, turn ? key_angles_ : Tensor{}, rope_scale_});
  const bool fills_gradient = !memory_ && to.q.buffer == d_projected_.q.buffer;
  if (from.v.buffer != to.v.buffer || fills_gradient) rotations.push_back({from.v, to.v, {}});
  rope(builder_, rotations, rope_interleaved_, pass, fills_gradient ? d_projected_.q : Tensor{});
}

Heads AttentionBlock::turned(const Heads& heads, octavo_pass pass) {
  Heads result{new_heads(false), new_heads(true), heads.v};
  move(heads, result, true, pass);
  return result;
}

Heads AttentionBlock::normalize(const Heads& heads) {
  const Heads normed{as_heads(q_norm_.forward(as_rows(heads.q)), false),
                     as_heads(k_norm_.forward(as_rows(heads.k)), true), heads.v};
  return turns_last_ ? turned(normed, OCTAVO_FORWARD) : normed;
}

Heads AttentionBlock::normalize_backward(Heads gradients) {
  if (turns_last_) gradients = turned(gradients, OCTAVO_BACKWARD);
  return {as_heads(q_norm_.backward(as_rows(gradients.q)), false),
          as_heads(k_norm_.backward(as_rows(gradients.k)), true), gradients.v};
}

bool AttentionBlock::can_norm_while_turning(const Heads& projected) const {
  return turns_last_ && !memory_ && q_norm_.is_rms_of(head_size_) && k_norm_.is_rms_of(head_size_) &&
         can_norm_with_rope(projected.q, query_angles_) && can_norm_with_rope(projected.k, key_angles_);
}

Heads AttentionBlock::normed_and_turned() {
  const auto& [q, k, v] = projected_heads_;
  Heads heads{new_heads(false), new_heads(true), v};
  normed_rope(builder_, {{q, heads.q, query_angles_, rope_scale_}, {k, heads.k, key_angles_, rope_scale_}},
              fused_norms_.value(), rope_interleaved_);
  return merge_groups(heads);
}

void AttentionBlock::differentiate_norms_and_turns(const std::optional<DqSums>& dq) {
  PackedHeads by_line = packed_gradients();
  by_line.sequence_first = false;
  const AttentionGradient sums = dq ? closing_source(builder_, by_line, *dq).attention : AttentionGradient{};
  const Heads to = unpack(d_projected_);
  const auto [of_q, of_k] = normed_rope_backward(
      builder_,
      {{d_heads_.q, to.q, query_angles_, rope_scale_}, {d_heads_.k, to.k, key_angles_, rope_scale_}, {to.v, to.v}},
      fused_norms_.value(), {projected_heads_.q, projected_heads_.k}, rope_interleaved_, d_projected_.q, sums);
  q_norm_.give_gradient(of_q);
  k_norm_.give_gradient(of_k);
}

// Tensor cores multiply padding by zero, and doing this in place spares their implementations a copy.
void AttentionBlock::zero_padding(const Heads& heads) {
  if (!builder_.target().is_cuda() || !spec_.queries.spans || call_.options().has("context_parallel.group")) return;
  fill_padding_with_zeros(builder_, spec_, heads);
  spec_.zeroed_padding = true;
}

PackedHeads AttentionBlock::packed_gradients() const {
  return {d_projected_.q, order_.sequence_first(), heads_,      groups_,     head_size_,
          interleaved_,   query_angles_,           key_angles_, rope_scale_, rope_interleaved_};
}

// Unevenly spaced query heads have no view in the projection's gradient. Attention needs none if it leaves all of dq in
// its sums, which it does where no token is padding. A mask or FP8 would copy the inputs into the gradients' layout.
bool AttentionBlock::can_close_backward() const {
  if (call_.options().has("context_parallel.group") || memory_ || q_norm_ || !can_close(packed_gradients()))
    return false;
  const bool on_hopper = builder_.target().capability == 90 && call_.dtype() != DType::kFloat32;
  return !repacks_ || (on_hopper && !spec_.queries.spans && !spec_.mask.hidden && !spec_.fp8);
}

void AttentionBlock::attend(const Projected& projected) {
  d_projected_.q = builder_.temporary(call_.dtype(), projected.q.shape);
  d_projected_.kv = key_value_ ? builder_.temporary(call_.dtype(), projected.kv.shape) : d_projected_.q;

  Heads heads;
  if (can_norm_while_turning(unpack(projected))) {
    fused_norms_ = {q_norm_.parameters(), k_norm_.parameters()};
    projected_heads_ = unpack(projected);
    d_heads_ = {new_heads(false), new_heads(true), unpack(d_projected_).v};
    heads = normed_and_turned();
  } else {
    auto separate = [&] { return Heads{new_heads(false), new_heads(true), new_heads(true)}; };
    heads = repacks_ ? separate() : unpack(projected);
    d_heads_ = repacks_ && !can_close_backward() ? separate() : unpack(d_projected_);
    if (repacks_ && can_close_backward()) d_heads_.q = new_heads(false);
    if (repacks_ || query_angles_) move(unpack(projected), heads, !turns_last_, OCTAVO_FORWARD);
    heads = merge_groups(q_norm_ ? normalize(heads) : heads);
    if (repacks_ || disposable_) zero_padding(heads);
  }
  spec_.takes_dq_sums = fused_norms_ ? !call_.options().has("context_parallel.group") : can_close_backward();
  attention_.emplace(spread_, spec_, heads, merge_groups(as_heads(context_, false)), merge_groups(d_heads_));
  const Builder::Scope scope(builder_, name_);
  attention_->forward();
}

// The kernel that stores keys also turns them, unless a norm comes in between.
void AttentionBlock::attend_over_cache(Heads heads) {
  const KvCache cache = read_cache(call_, order_, heads, name_);
  Rotary rotary = read_rotary(call_, head_size_, rope_interleaved_, name_);
  if (q_norm_) {
    if (rotary.query_angles && !turns_last_)
      heads = turn_at_positions(builder_, cache, heads, std::exchange(rotary, {}));
    const Heads dense{new_heads(false), new_heads(true), heads.v};
    move(heads, dense, false, OCTAVO_FORWARD);
    heads = {as_heads(q_norm_.forward(as_rows(dense.q)), false), as_heads(k_norm_.forward(as_rows(dense.k)), true),
             heads.v};
  }
  cached_attention(builder_, cache, spec_, heads, rotary, as_heads(context_, false));
}

Tensor AttentionBlock::take_projection(const LazyMatrix& projection) {
  const Tensor plain = projection.plain();
  disposable_ &= projection.disposable;
  const bool turned_in_place = query_angles_ && !repacks_;
  return turned_in_place && !projection.disposable ? duplicate(builder_, plain, plain.dtype) : plain;
}

// The backward pass keeps the plain result anyway, so it casts that again.
LazyMatrix AttentionBlock::forward(const LazyMatrix& x) {
  Projected projected{take_projection(x)};
  projected.kv =
      key_value_ ? take_projection(key_value_->forward(LazyMatrix::of(builder_, call_.matrix(memory_)))) : projected.q;
  context_ = builder_.temporary(call_.dtype(), {projected.q.rows(), heads_ * head_size_});
  cached_ ? attend_over_cache(unpack(projected)) : attend(projected);
  LazyMatrix y = LazyMatrix::of(builder_, context_);
  y.recompute = [this](const Quantization& quantization) {
    const Builder::Scope scope(builder_, name_);
    return produce(builder_, Source::of(context_), quantization);
  };
  return y;
}

void AttentionBlock::add_outputs() {
  if (key_value_) key_value_->add_outputs();
}

LazyMatrix AttentionBlock::backward(const LazyMatrix& dy) {
  const Tensor d_context = dy.plain();
  if (cached_) {  // no gradient is wanted, so nothing reads this
    return LazyMatrix::of(builder_,
                          builder_.temporary(call_.dtype(), {context_.rows(), (heads_ + 2 * groups_) * head_size_}));
  }
  // The norms' gradient needs the projection anyway, so their results are not kept.
  if (fused_norms_) attention_->take_recomputed(normed_and_turned());
  std::optional<DqSums> dq;
  {
    const Builder::Scope scope(builder_, name_);
    const Attention::Gradients gradients = attention_->backward(merge_groups(as_heads(d_context, false)));
    give_gradients(call_, name_, gradients);
    dq = gradients.dq_sums;
    if (dq && !fused_norms_) {
      const Source source = closing_source(builder_, packed_gradients(), *dq);
      return LazyMatrix::casting(builder_, [this, source](const Quantization& quantization) {
        const Builder::Scope closing(builder_, name_);
        return produce(builder_, source, quantization);
      });
    }
  }
  if (fused_norms_) {
    differentiate_norms_and_turns(dq);
  } else if (repacks_ || query_angles_) {
    move(q_norm_ ? normalize_backward(d_heads_) : d_heads_, unpack(d_projected_), !turns_last_, OCTAVO_BACKWARD);
  }
  if (key_value_) call_.gradient(memory_, key_value_->backward(LazyMatrix::of(builder_, d_projected_.kv)).plain());
  return LazyMatrix::of(builder_, d_projected_.q);
}

}  // namespace octavo
