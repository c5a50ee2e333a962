#include "blocks/dropout.h"

#include "blocks/attention_spec.h"

namespace octavo {

LazyMatrix DropoutBlock::forward(const LazyMatrix& x) {
  if (!site_) return x;
  return {[this, x](const Consumer& consumer) {
    if (consumer.dropout) return finish(builder_, x.compute({site_}).plain, consumer);
    return x.compute({site_, consumer.residual, consumer.quantization, consumer.name.empty() ? name_ : consumer.name});
  }};
}

DropPathBlock::DropPathBlock(Call& call, const std::string& name, const Shape& shape)
    : Block(call, name, shape), site_(call.dropout(scoped("drop_path"))) {
  if (!site_) return;
  if (call.options().has("context_parallel.group") || call.options().flag("sequence_parallel")) {
    fail(OCTAVO_UNSUPPORTED, "drop_path cannot be combined with sequence or context parallelism");
  }
  const TokenOrder order(call.options());
  sequences_ = read_sequences(call, name, "_q", order.full_lines(order.token_axes("x", shape)));
  sequence_first_ = order.sequence_first();
}

LazyMatrix DropPathBlock::forward(const LazyMatrix& x) {
  if (!site_) return x;
  return LazyMatrix::adding(builder_, [this, plain = x.plain()](const Tensor& residual) {
    return drop_path(builder_, sequences_, sequence_first_, plain, site_, residual);
  });
}

}  // namespace octavo
