#include "blocks/norm.h"

#include "ops/copy.h"

namespace octavo {

Operand Norm::forward(const Tensor& x, const Quantization& quantization) {
  const Builder::Scope scope(call_.builder(), name_);
  Options& options = call_.options();
  const NormSpec spec{
      .centered = options.choice<bool>(within(name_, "normalization"), {{"LayerNorm", true}, {"RMSNorm", false}}, true),
      .eps = static_cast<float>(options.real(within(name_, "eps"), 0, kLargestFloat, 1e-5)),
      .zero_centered_gamma = options.flag(within(name_, "zero_centered_gamma"))};
  require(x.columns() > 0, "the input must have at least one feature to normalize, got shape ", x.shape);
  const Tensor gamma = call_.optional(within(name_, "gamma"), {x.columns()});
  require(static_cast<bool>(gamma), "input ", within(name_, "gamma"), " is required");
  normalized_ =
      norm(call_.builder(), x, gamma, call_.optional(within(name_, "beta"), {x.columns()}), spec, quantization);
  return normalized_.result;
}

Operand Norm::recompute() {
  const Builder::Scope scope(call_.builder(), name_);
  return produce(call_.builder(), normalized_.source, normalized_.result.again());
}

Tensor Norm::backward(const Tensor& dy, const Tensor& residual) {
  Builder& builder = call_.builder();
  const Builder::Scope scope(builder, name_);
  const NormGradients gradients = norm_backward(builder, normalized_.source, dy, residual);
  for (const auto& [name, parts] :
       {std::pair("gamma", gradients.gamma_parts), std::pair("beta", gradients.beta_parts)}) {
    if (!call_.has(within(name_, name))) continue;
    const Tensor parameter = call_.input(within(name_, name));
    call_.gradient(parameter, sum_rows(builder, parts, parameter.dtype));
  }
  return gradients.dx;
}

}  // namespace octavo
