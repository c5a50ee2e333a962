#include "blocks/padding.h"

#include "ops/attention/rows.h"

namespace octavo {

ClearPaddingBlock::ClearPaddingBlock(Call& call, const Description& description, const Shape& shape, Tokens tokens)
    : Block(call, description.name, shape), tokens_(tokens) {
  find_padding(shape);
  shape_ = branch_.emplace(call, description.branches.front(), shape).output_shape();
}

void ClearPaddingBlock::find_padding(const Shape& shape) {
  Options& options = call_.options();
  auto has_lengths = [&](const std::string& side) {
    return call_.has(scoped("cu_seqlens" + side)) || call_.has(scoped("padding" + side));
  };
  const char* side = tokens_ == Tokens::kKeys && has_lengths("_kv") ? "_kv" : "_q";
  const bool masked = tokens_ != Tokens::kQueries && call_.has(scoped("attention_mask"));
  if (!has_lengths(side) && !masked) return;
  const bool split = options.has("context_parallel.group") || options.flag("sequence_parallel");
  if ((!options.flag(scoped("own_tokens")) && split) || call_.has(scoped("cache.keys"))) return;
  const TokenOrder order(options);
  token_axes_ = order.token_axes(tokens_ == Tokens::kKeys ? "encoder_output" : "x", shape);
  sequences_ = read_sequences(call_, name_, side, order.full_lines(token_axes_));
  if (masked && !order.packed()) {
    const Tensor mask = call_.input(scoped("attention_mask"));
    const bool fits = mask.shape == Shape{sequences_.batch, 1, 1, sequences_.length} ||
                      mask.shape == Shape{1, 1, 1, sequences_.length};
    if (fits && mask.dtype == DType::kBool) mask_.hidden = mask;
  }
  if (sequences_.spans || mask_.hidden) order_ = order;
}

LazyMatrix ClearPaddingBlock::cleared(const LazyMatrix& matrix) {
  if (!order_) return matrix;
  const Tensor from = matrix.plain(), to = builder_.temporary(from.dtype, from.shape);
  auto as_heads = [&](const Tensor& rows) {
    return order_->by_position(rows, token_axes_).split_axis(2, 1, rows.columns());
  };
  copy_heads(
      builder_,
      {{.from = as_heads(from), .to = as_heads(to), .sequences = sequences_, .mask = mask_, .keeps_finite = true}});
  return LazyMatrix::of(builder_, to);
}

// Attention itself gives padded keys a gradient of zero.
LazyMatrix ClearPaddingBlock::backward(const LazyMatrix& dy) {
  return branch_->backward(tokens_ == Tokens::kKeys ? dy : cleared(dy));
}

}  // namespace octavo
