// A product and the gradient of the gated activation that it feeds, from one kernel of the Hopper GEMM.
#include "contracts/hopper_gemm.h"
#include "ops/gemm/implementation.h"
#include "ops/quantize/sink.h"

namespace octavo {
namespace {

using GradientKernel = Kernel<GatedGradientGemmArgs>;

// Only where the product alone would be the Hopper GEMM's too, so that fusing changes no bit.
bool fuses(const Target& target, const Product& product, const ActivationGradient& wanted) {
  // With block scales an epilogue was measured to be slower than the cast's own kernel. Under current scaling it would
  // have to store the gradient in 16 bits, which takes the memory that FP8 saves and gains at most 2% of the MLP's
  // time.
  if (!wanted.gradient.quantizer || !wanted.gradient.scale) return false;
  if (wanted.gradient.has_many_scales() || wanted.value.has_many_scales()) return false;
  const Tensor& x = wanted.x;
  if (x.dtype != product.epilogue.dtype || x.offset % 8 != 0 || x.strides[0] % 8 != 0) return false;
  if (!fills_two_waves(target, product) || kHopper.refusal(target, product)) return false;
  if constexpr (kWithCuda) return has_gated_gradient_gemm(product.problem(), wanted.activation);
  return false;
}

GradientKernel without_sinks(Builder& builder, const Product& product, const ActivationGradient& wanted) {
  GradientKernel kernel;
  product.bind(builder, kernel);
  kernel.update(kernel->tile_counter, builder.zeros(DType::kInt32, {2}));
  ProduceArgs& results = kernel->results;
  results.dtype = wanted.x.dtype;
  results.rows = product.a.rows;
  results.columns = product.b.rows;
  results.x_stride = wanted.x.strides[0];
  results.activation = wanted.activation;
  kernel.read(results.x, wanted.x);
  return kernel;
}

// It returns at once unless the scale has no history yet.
void measure(Builder& builder, const Product& product, const ActivationGradient& wanted, const Tensor& amax) {
  GradientKernel kernel = without_sinks(builder, product, wanted);
  kernel->results.measure = true;
  kernel.read(kernel->results.sinks[0].source.known, wanted.gradient.scale);
  kernel.write(kernel->results.sinks[0].amax, amax);
  kernel.record(builder, product.name + "_measure");
}

}  // namespace

std::optional<std::pair<Operand, Operand>> try_activation_backward_gemm(Builder& builder, const std::string& name,
                                                                        const Factor& a, const Factor& b,
                                                                        const GemmSpec& spec,
                                                                        const ActivationGradient& wanted) {
  const Product product = Product::of(name, a, b, spec);
  if (!fuses(builder.target(), product, wanted)) return std::nullopt;
  const Tensor amax = builder.zeros(DType::kFloat32, {1});
  measure(builder, product, wanted, amax);

  GradientKernel kernel = without_sinks(builder, product, wanted);
  ProduceArgs& results = kernel->results;
  Operand dx = bind_sink(builder, kernel, results, results.sinks[0], 2 * b.rows, wanted.gradient, {}, amax);
  Operand value = bind_sink(builder, kernel, results, results.sinks[1], b.rows, wanted.value);
  kernel.record(builder, name + "_activation");

  // A bias's gradient is summed by the elementwise kernel, in the order that it has without this one.
  dx.tile_sums = produce(builder, Source::of(dx.plain)).tile_sums;
  value.tile_sums = {};
  return std::pair{dx, value};
}

}  // namespace octavo
