#include "ops/norm.h"

#include <algorithm>

#include "contracts/norm.h"
#include "runtime/sm_margins.h"

namespace octavo {
namespace {

// The larger of this margin and that of all kernels counts.
int usable_multiprocessors(const Target& target, int sm_margin) {
  return std::max(target.multiprocessors - std::max(sm_margin - sm_margins().all, 0), 1);
}

// Enough parts to fill the device, and few enough that adding them up costs little.
int64_t count_parts(const Target& target, int64_t rows, int64_t columns, int sm_margin) {
  const int64_t resident = std::clamp<int64_t>(8192 / std::max<int64_t>(columns, 1), 1, 8);
  return std::min(ceil_div(rows, 4), target.is_cuda() ? usable_multiprocessors(target, sm_margin) * resident : 64);
}

}  // namespace

Normalized norm(Builder& builder, const Tensor& x, const Tensor& gamma, const Tensor& beta, const NormSpec& spec,
                const Quantization& quantization) {
  Source source{.producer = Producer::kNorm, .x = x, .gamma = gamma, .bias = beta};
  if (spec.centered) source.mean = builder.temporary(DType::kFloat32, {x.rows()});
  source.rstd = builder.temporary(DType::kFloat32, {x.rows()});
  source.gamma_offset = spec.zero_centered_gamma ? 1 : 0;
  Source first = source;
  first.plain = builder.temporary(x.dtype, x.shape);

  Kernel<NormArgs> kernel;
  NormArgs& args = *kernel;
  args.dtype = x.dtype;
  args.rows = x.rows();
  args.columns = x.columns();
  args.gamma_offset = source.gamma_offset;
  args.eps = spec.eps;
  args.multiprocessors = usable_multiprocessors(builder.target(), spec.sm_margin);
  kernel.read(args.x, x);
  kernel.read(args.gamma, gamma);
  kernel.read(args.beta, beta);
  kernel.write(args.mean, source.mean);
  kernel.write(args.rstd, source.rstd);
  kernel.offer(args.y, first.plain);
  first.cast_early(builder, kernel, quantization);
  kernel.record(builder, "norm");
  return {produce(builder, first, quantization), source};
}

NormGradients norm_backward(Builder& builder, const Source& forward, const Tensor& dy, const Tensor& residual,
                            int sm_margin) {
  const Tensor& x = forward.x;
  Kernel<NormBackwardArgs> kernel;
  NormBackwardArgs& args = *kernel;
  args.dtype = x.dtype;
  args.rows = x.rows();
  args.columns = x.columns();
  args.parts = count_parts(builder.target(), args.rows, args.columns, sm_margin);
  args.gamma_offset = forward.gamma_offset;
  NormGradients gradients{builder.temporary(x.dtype, x.shape),
                          builder.temporary(DType::kFloat32, {args.parts, args.columns}),
                          builder.temporary(DType::kFloat32, {args.parts, args.columns})};
  kernel.read(args.dy, dy);
  kernel.read(args.x, x);
  kernel.read(args.gamma, forward.gamma);
  kernel.read(args.residual, residual);
  kernel.read(args.mean, forward.mean);
  kernel.read(args.rstd, forward.rstd);
  kernel.offer(args.dx, gradients.dx);
  kernel.offer(args.gamma_parts, gradients.gamma_parts);
  kernel.offer(args.beta_parts, gradients.beta_parts);
  const Tensor amax = builder.target().is_cuda() ? builder.zeros(DType::kFloat32, {1}) : Tensor{};
  kernel.offer(args.amax, amax);
  kernel.record(builder, "norm_backward");
  builder.note_amax(gradients.dx, amax);
  return gradients;
}

}  // namespace octavo
