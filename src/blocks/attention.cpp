#include "blocks/attention.h"

#include "ops/rope.h"

namespace octavo {
namespace {

constexpr int64_t kMaxHeads = 1 << 20;

Shape checked_sequences(const Shape& shape) {
  require(shape.size() == 3, "x must have three axes (sequence and batch, then features), got shape ", shape);
  return shape;
}

// [batch, sequence, groups, heads per group, size] as [batch, sequence, heads, size], where strides allow it.
Tensor merge_groups(Tensor heads) {
  const int64_t stride = heads.strides[heads.shape[3] == 1 ? 2 : 3];
  heads.shape = {heads.shape[0], heads.shape[1], heads.shape[2] * heads.shape[3], heads.shape[4]};
  heads.strides = {heads.strides[0], heads.strides[1], stride, 1};
  return heads;
}

Heads merge_groups(const Heads& heads) { return {merge_groups(heads.q), merge_groups(heads.k), merge_groups(heads.v)}; }

}  // namespace

AttentionSpec read_attention(Call& call) {
  Options& options = call.options();
  AttentionSpec spec{.left = options.integer("window_left", -1, kMaxElements, -1),
                     .right = options.integer("window_right", -1, kMaxElements, -1),
                     .bottom_right = options.flag("bottom_right"),
                     .dropout = call.dropout("attention_dropout"),
                     .deterministic = options.flag("deterministic"),
                     .differentiable = call.differentiable()};
  if (options.has("softmax_scale")) {
    spec.scale = static_cast<float>(options.real("softmax_scale", -kLargestFloat, kLargestFloat));
  }
  return spec;
}

TokenOrder::TokenOrder(Options& options)
    : sequence_first(options.choice<bool>("layout", {{"sbhd", true}, {"bshd", false}})) {}

SelfAttention::SelfAttention(Call& call, const Shape& shape)
    : call_(call),
      builder_(call.builder()),
      shape_(checked_sequences(shape)),
      order_(call.options()),
      heads_(call.options().integer("heads", 1, kMaxHeads)),
      groups_(call.options().integer("groups", 1, heads_, heads_)),
      head_size_(call.options().integer("head_size", 1, kMaxHeads)),
      interleaved_(call.options().flag("interleaved")),
      rope_interleaved_(call.options().flag("rope_interleaved")),
      qkv_(call, "qkv", shape[2]),
      proj_(call, "proj", heads_ * head_size_) {
  require(heads_ % groups_ == 0, "option groups must divide the ", heads_, " heads, got ", groups_);
  qkv_.linear().expect_out_features((heads_ + 2 * groups_) * head_size_);
  proj_.expect_out_features(shape[2]);
  if (call.has("query_angles")) {
    const int64_t sequence = shape[order_.sequence_first ? 0 : 1];
    query_angles_ = checked_angles(builder_, call.floats("query_angles"), sequence, head_size_);
    key_angles_ = checked_angles(builder_, call.floats("key_angles"), sequence, head_size_);
  }
  // Attention reads the packed matrix in place unless it must be turned or its query heads are unevenly spaced.
  repacks_ = query_angles_ || (interleaved_ && groups_ > 1 && groups_ < heads_);
}

Tensor SelfAttention::by_position(const Tensor& matrix) const {
  return order_.batch_first(matrix.split_axis(0, shape_[0], shape_[1]));
}

Tensor SelfAttention::by_head(const Tensor& matrix) const { return by_position(matrix).split_axis(2, heads_, head_size_); }

Heads SelfAttention::unpack(const Tensor& packed) const {
  const int64_t per_group = heads_ / groups_;
  const Tensor heads = by_position(packed).split_axis(2, heads_ + 2 * groups_, head_size_);
  if (interleaved_) {
    const Tensor groups = heads.split_axis(2, groups_, per_group + 2);
    return {groups.slice(3, 0, per_group), groups.slice(3, per_group, 1), groups.slice(3, per_group + 1, 1)};
  }
  return {heads.slice(2, 0, heads_).split_axis(2, groups_, per_group),
          heads.slice(2, heads_, groups_).split_axis(2, groups_, 1),
          heads.slice(2, heads_ + groups_, groups_).split_axis(2, groups_, 1)};
}

Heads SelfAttention::separate_heads() {
  auto make = [&](int64_t per_group) {
    return order_.batch_first(builder_.temporary(call_.dtype(), {shape_[0], shape_[1], groups_, per_group, head_size_}));
  };
  return {make(heads_ / groups_), make(1), make(1)};
}

void SelfAttention::repack(const Heads& packed, const Heads& separate, octavo_pass pass) {
  const Heads& from = pass == OCTAVO_FORWARD ? packed : separate;
  const Heads& to = pass == OCTAVO_FORWARD ? separate : packed;
  rope(builder_, {{from.q, to.q, query_angles_}, {from.k, to.k, key_angles_}, {from.v, to.v, {}}}, rope_interleaved_, pass);
}

Tensor SelfAttention::forward(const Tensor& x, const Residual& residual) {
  const Tensor packed = qkv_.forward(x);
  d_packed_ = builder_.temporary(packed.dtype, packed.shape);
  const Heads heads = repacks_ ? separate_heads() : unpack(packed);
  d_heads_ = repacks_ ? separate_heads() : unpack(d_packed_);
  if (repacks_) repack(unpack(packed), heads, OCTAVO_FORWARD);

  context_ = builder_.temporary(packed.dtype, {x.rows(), heads_ * head_size_});
  attention_.emplace(builder_, read_attention(call_), merge_groups(heads), by_head(context_), merge_groups(d_heads_));
  attention_->forward();
  quantized_context_ = produce(builder_, Source::of(context_), proj_.quantization(Slot::kInput));
  return proj_.forward(quantized_context_, residual.of(qkv_), residual.dropout);
}

Tensor SelfAttention::backward(const Tensor& dy, const Bypass& bypass) {
  const Operand d_output = proj_.output_gradient(dy);
  proj_.parameter_gradients(d_output, produce(builder_, Source::of(context_), quantized_context_.again()));
  attention_->backward(by_head(proj_.input_gradient(d_output)));
  if (repacks_) repack(unpack(d_packed_), d_heads_, OCTAVO_BACKWARD);
  return qkv_.backward(qkv_.linear().output_gradient(d_packed_), bypass);
}

}  // namespace octavo
