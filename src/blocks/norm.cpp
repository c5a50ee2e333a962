#include "blocks/norm.h"

#include <cmath>

#include "ops/copy.h"
#include "runtime/sm_margins.h"

namespace octavo {

NormBlock::NormBlock(Call& call, const std::string& name, const Shape& shape)
    : Block(call, name, shape),
      kind_(call.options().choice<Kind>(
          scoped("normalization"),
          {{"LayerNorm", Kind::kLayer}, {"RMSNorm", Kind::kRms}, {"L2Normalization", Kind::kL2}}, Kind::kLayer)) {
  Options& options = call.options();
  spec_ = {.centered = kind_ == Kind::kLayer,
           .eps = static_cast<float>(options.real(scoped("eps"), 0, kLargestFloat, 1e-5)),
           .zero_centered_gamma = kind_ != Kind::kL2 && options.flag(scoped("zero_centered_gamma"))};
  auto margin = [&](const char* pass, int of_environment) {
    return static_cast<int>(options.integer(within(scoped("sm_margin"), pass), 0, kLargestSmMargin, of_environment));
  };
  const int training = margin("forward", sm_margins().norm_forward);
  const int inference = margin("inference", sm_margins().norm_inference);
  spec_.sm_margin = call.differentiable() ? training : inference;
  backward_sm_margin_ = margin("backward", sm_margins().norm_backward);
  require(shape.back() > 0, "the input must have at least one feature to normalize, got shape ", shape);
  if (kind_ == Kind::kL2) {
    require(!call.has(scoped("gamma")) && !call.has(scoped("beta")), "L2Normalization takes neither ", scoped("gamma"),
            " nor ", scoped("beta"));
  } else {
    require(call.has(scoped("gamma")), "input ", scoped("gamma"), " is required");
  }
}

// This is RMSNorm with eps / size and the gain 1 / sqrt(size). The gain is gamma's offset, which stays in FP32.
Operand NormBlock::to_unit_length(const Tensor& x, const Quantization& quantization) {
  const auto size = static_cast<float>(x.columns());
  const Tensor zeros = builder_.temporary(x.dtype, {x.columns()});
  clear(builder_, zeros);
  source_ = norm(builder_, x, zeros, {}, {.centered = false, .eps = spec_.eps / size, .sm_margin = spec_.sm_margin}, {})
                .source;
  source_.gamma_offset = 1 / std::sqrt(size);
  return produce(builder_, source_, quantization);
}

Operand NormBlock::normalize(const Tensor& x, const Quantization& quantization) {
  const Builder::Scope scope(builder_, name_);
  if (kind_ == Kind::kL2) return to_unit_length(x, quantization);
  const Tensor gamma = call_.optional(scoped("gamma"), {x.columns()});
  const Normalized normalized =
      norm(builder_, x, gamma, call_.optional(scoped("beta"), {x.columns()}), spec_, quantization);
  source_ = normalized.source;
  return normalized.result;
}

// A norm keeps its input anyway, so the backward pass computes its result again.
LazyMatrix NormBlock::forward(const LazyMatrix& x) {
  LazyMatrix y = LazyMatrix::casting(
      builder_, [this, plain = x.plain()](const Quantization& quantization) { return normalize(plain, quantization); });
  y.recompute = [this](const Quantization& quantization) {
    const Builder::Scope scope(builder_, name_);
    return produce(builder_, source_, quantization);
  };
  return y;
}

void NormBlock::give_gradient(const char* parameter, const Tensor& parts) {
  if (!call_.has(scoped(parameter))) return;
  const Tensor input = call_.input(scoped(parameter));
  call_.gradient(input, sum_rows(builder_, parts, input.dtype));
}

Tensor NormBlock::differentiate(const Tensor& dy, const Tensor& residual) {
  const Builder::Scope scope(builder_, name_);
  const NormGradients gradients = norm_backward(builder_, source_, dy, residual, backward_sm_margin_);
  give_gradient("gamma", gradients.gamma_parts);
  give_gradient("beta", gradients.beta_parts);
  return gradients.dx;
}

LazyMatrix NormBlock::backward(const LazyMatrix& dy) {
  return LazyMatrix::adding(
      builder_, [this, plain = dy.plain()](const Tensor& residual) { return differentiate(plain, residual); });
}

}  // namespace octavo
