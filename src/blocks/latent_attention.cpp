#include "blocks/latent_attention.h"

#include "ops/attention/rope.h"
#include "ops/attention/rows.h"
#include "ops/copy.h"

namespace octavo {
namespace {

constexpr int64_t kMaxSize = 1 << 20;

}  // namespace

LatentAttentionBlock::LatentAttentionBlock(Call& call, const Description& description, const Shape& shape)
    : Block(call, description.name, shape),
      order_(call.options()),
      token_axes_(order_.token_axes("x", shape)),
      tokens_(count_elements(token_axes_)),
      heads_(call.options().integer(scoped("heads"), 1, kMaxSize)),
      head_size_(call.options().integer(scoped("head_size"), 1, kMaxSize)),
      rope_size_(call.options().integer(scoped("rope_size"), 1, head_size_)),
      value_size_(call.options().integer(scoped("value_size"), 1, kMaxSize)),
      rope_interleaved_(call.options().flag(scoped("rope_interleaved"))) {
  refuse_unsupported();
  expect_result("query", query_.emplace(call, description.branches[0], shape), head_size_);
  Shape latent = compression_.emplace(call, description.branches[1], shape).output_shape();
  require(latent.back() > rope_size_, "the compression of latent attention must give a latent and ", rope_size_,
          " more features, got ", latent.back());
  latent_size_ = latent.back() -= rope_size_;
  expect_result("expansion", expansion_.emplace(call, description.branches[2], latent),
                head_size_ - rope_size_ + value_size_);
  shape_.back() = heads_ * value_size_;

  const Builder::Scope scope(builder_, name_);
  const Sequences lines = order_.full_lines(token_axes_);
  spec_ = read_attention(call, name_, lines, lines, heads_);
  if (!call.has(scoped("angles"))) return;
  rope_scale_ = static_cast<float>(call.options().real(scoped("rope_scale"), 0, kLargestFloat, 1));
  const bool by_token = call.options().flag(scoped("angles_by_token"));
  query_angles_ = read_angles(spec_.queries, by_token);
  key_angles_ = by_token || spec_.has_same_lengths() ? query_angles_ : read_angles(spec_.keys, false);
}

void LatentAttentionBlock::refuse_unsupported() const {
  auto refuse_if = [](bool asked, const char* what) {
    if (asked) fail(OCTAVO_UNSUPPORTED, "latent attention does not work ", what);
  };
  refuse_if(call_.options().has("context_parallel.group"), "under context parallelism");
  refuse_if(call_.options().has("tensor_parallel.group"), "under tensor parallelism");
  refuse_if(call_.has(scoped("cache.keys")), "over a KV cache");
}

void LatentAttentionBlock::expect_result(const char* branch, const Block& block, int64_t head_size) const {
  require(block.output_shape().back() == heads_ * head_size, "the ", branch, " of latent attention must give ",
          heads_ * head_size, " features, for ", heads_, " heads of ", head_size, ", got ",
          block.output_shape().back());
}

Tensor LatentAttentionBlock::read_angles(const Sequences& sequences, bool by_token) const {
  const Tensor angles = call_.floats(scoped("angles"));
  return by_token ? checked_token_angles(builder_, angles, sequences, rope_size_)
                  : checked_angles(builder_, angles, sequences, rope_size_);
}

Tensor LatentAttentionBlock::new_heads(int64_t size) {
  return builder_.temporary(call_.dtype(), {tokens_, heads_ * size});
}

Tensor LatentAttentionBlock::as_heads(const Tensor& matrix) const {
  return order_.by_position(matrix, token_axes_).split_axis(2, heads_, matrix.columns() / heads_);
}

Heads LatentAttentionBlock::as_heads(const Matrices& matrices) const {
  return {as_heads(matrices.q), as_heads(matrices.k), as_heads(matrices.v)};
}

Tensor LatentAttentionBlock::turned_part(const Tensor& matrix, int64_t heads) const {
  const int64_t size = matrix.columns() / heads;
  const Tensor whole = order_.by_position(matrix, token_axes_).split_axis(2, heads, size);
  return whole.split_axis(2, 1, heads).slice(4, size - rope_size_, rope_size_);
}

void LatentAttentionBlock::move_expanded(const Tensor& expanded, const Matrices& heads, octavo_pass pass) {
  auto move = [&](const Tensor& matrix, int64_t first, int64_t count) {
    auto part = [&](const Tensor& of, int64_t start) {
      return of.split_axis(1, heads_, of.columns() / heads_).slice(2, start, count);
    };
    const Tensor joined = part(expanded, first), own = part(matrix, 0);
    if (count > 0) pass == OCTAVO_FORWARD ? copy(builder_, joined, own) : copy(builder_, own, joined);
  };
  move(heads.k, 0, head_size_ - rope_size_);
  move(heads.v, head_size_ - rope_size_, value_size_);
}

LazyMatrix LatentAttentionBlock::forward(const LazyMatrix& x) {
  SharedMatrix& shared = x_.emplace(builder_, x);
  const LazyMatrix queries = query_->forward(shared.share());
  Matrices matrices{queries.plain(), new_heads(head_size_), new_heads(value_size_)};
  if (!queries.disposable) matrices.q = duplicate(builder_, matrices.q, call_.dtype());
  const Tensor compressed = compression_->forward(shared.share()).plain();
  const Tensor latent = duplicate(builder_, compressed.slice(1, 0, latent_size_), call_.dtype());
  const Tensor expanded = expansion_->forward(LazyMatrix::of(builder_, latent)).plain();

  const Builder::Scope scope(builder_, name_);
  move_expanded(expanded, matrices, OCTAVO_FORWARD);
  Tensor shared_key = turned_part(compressed, 1);
  shared_key.shape[3] = heads_;
  shared_key.strides[3] = 0;
  const Tensor q = turned_part(matrices.q, heads_), k = turned_part(matrices.k, heads_);
  rope(builder_, {{q, q, query_angles_, rope_scale_}, {shared_key, k, key_angles_, rope_scale_}}, rope_interleaved_,
       OCTAVO_FORWARD);
  // In place, which spares the implementations on tensor cores a copy.
  if (builder_.target().is_cuda() && spec_.queries.spans) {
    fill_padding_with_zeros(builder_, spec_, as_heads(matrices));
    spec_.zeroed_padding = true;
  }

  const Tensor context = new_heads(value_size_);
  gradients_ = {new_heads(head_size_), new_heads(head_size_), new_heads(value_size_)};
  attention_.emplace(builder_, spec_, as_heads(matrices), as_heads(context), as_heads(gradients_)).forward();
  // The backward pass keeps the plain result anyway, so it casts that again.
  LazyMatrix y = LazyMatrix::of(builder_, context);
  y.recompute = [this, context](const Quantization& quantization) {
    const Builder::Scope casting(builder_, name_);
    return produce(builder_, Source::of(context), quantization);
  };
  return y;
}

void LatentAttentionBlock::add_outputs() {
  for (auto* branch : {&query_, &compression_, &expansion_}) (*branch)->add_outputs();
}

// The rotation is the same for all heads, so it follows their sum.
Tensor LatentAttentionBlock::shared_key_gradient() {
  const Tensor of_heads = gradients_.k.split_axis(1, heads_, head_size_).slice(2, head_size_ - rope_size_, rope_size_);
  const Tensor parts = duplicate(builder_, of_heads.swap_axes(0, 1), DType::kFloat32);
  Tensor sum =
      sum_rows(builder_, parts.reshape({heads_, tokens_ * rope_size_}), DType::kFloat32).reshape({tokens_, rope_size_});
  const Tensor key = turned_part(sum, 1);
  if (key_angles_) rope(builder_, {{key, key, key_angles_, rope_scale_}}, rope_interleaved_, OCTAVO_BACKWARD);
  return sum;
}

LazyMatrix LatentAttentionBlock::backward(const LazyMatrix& dy) {
  const Tensor d_context = dy.plain(), d_expanded = new_heads(head_size_ - rope_size_ + value_size_);
  const Tensor d_compressed = builder_.temporary(call_.dtype(), {tokens_, latent_size_ + rope_size_});
  {
    const Builder::Scope scope(builder_, name_);
    give_gradients(call_, name_, attention_->backward(as_heads(d_context)));
    const Tensor q = turned_part(gradients_.q, heads_);
    if (query_angles_) rope(builder_, {{q, q, query_angles_, rope_scale_}}, rope_interleaved_, OCTAVO_BACKWARD);
    copy(builder_, shared_key_gradient(), d_compressed.slice(1, latent_size_, rope_size_));
    move_expanded(d_expanded, gradients_, OCTAVO_BACKWARD);
  }
  copy(builder_, expansion_->backward(LazyMatrix::of(builder_, d_expanded)).plain(),
       d_compressed.slice(1, 0, latent_size_));
  // Each branch takes the sum so far as its residual.
  return LazyMatrix::adding(builder_, [this, d_compressed](const Tensor& residual) {
    const Tensor sum =
        compression_->backward(LazyMatrix::of(builder_, d_compressed)).compute({.residual = residual}).plain;
    return query_->backward(LazyMatrix::of(builder_, gradients_.q)).compute({.residual = sum}).plain;
  });
}

}  // namespace octavo
