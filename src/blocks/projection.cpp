#include "blocks/projection.h"

namespace octavo {

Projection::Projection(Call& call, const std::string& name, int64_t in_features)
    : builder_(call.builder()), name_(name), linear_(call, name, in_features) {
  if (call.has(within(name, "gamma"))) norm_.emplace(call, name);
}

const Operand& Projection::prepare(const Tensor& x) {
  const Quantization quantization = linear_.quantization(Slot::kInput);
  if (norm_) {
    input_ = norm_->forward(x, quantization);
  } else {
    const Builder::Scope scope(builder_, within(name_, "input"));
    input_ = produce(builder_, Source::of(x), quantization);
  }
  return input_;
}

// A norm keeps its input anyway, so its output is computed again. Without one, the quantized input is what is kept.
Tensor Projection::backward(const Operand& dy, const Bypass& bypass) {
  if (norm_) return norm_->backward(linear_.backward(dy, norm_->recompute(), bypass.normed), bypass.input);
  if (!bypass.normed) return linear_.backward(dy, input_, bypass.input);
  return linear_.backward(dy, input_,
                          produce(builder_, Source::combination(bypass.normed, {}, {}, bypass.input)).plain);
}

}  // namespace octavo
