// When the Hopper GEMM is taken. cuBLASLt comes next and is about as fast, so no refusal is worth reporting.
//
// The rules come from benchmarks/single_kernels.py. They time nothing, so every run of a model gives the same bits.
#include <algorithm>

#include "contracts/hopper_gemm.h"
#include "ops/gemm/implementation.h"

namespace octavo {
namespace {

// Block scales are laid out for the padded rows, which must be those that the kernel works out.
bool can_load(const Factor& factor) {
  return factor.data.offset * size_of(factor.data.dtype) % 16 == 0 &&
         (!factor.block_scales || factor.data.shape[0] == round_up(factor.rows, kQuantizedPadding));
}

bool can_run(const Target& target, const Product& product) {
  if constexpr (kWithCuda) {
    const Tensor& residual = product.epilogue.residual;
    if (residual && residual.offset * size_of(residual.dtype) % 16 != 0) return false;
    return target.capability == 90 && product.preference != Preference::kCublas && can_load(product.a) &&
           can_load(product.b) && has_hopper_gemm(product.problem());
  }
  return false;
}

// Such a product ends before the host could launch the next step. cuBLASLt would take a few microseconds less
// of the GPU's time, and more than those of the host's.
bool waits_for_the_host(const Product& product) {
  constexpr int64_t kFewestRows = 512, kLongestSum = 6144;
  return std::min(product.a.rows, product.b.rows) >= kFewestRows && product.a.depth() <= kLongestSum &&
         product.a.rows <= (int64_t{1} << 34) / product.b.rows / std::max<int64_t>(product.a.depth(), 1);
}

bool beats_cublas(const Target& target, const Product& product) {
  const Factor &a = product.a, &b = product.b;
  if (!a.is_quantized() || a.quantizer.scheme == Scheme::kRow) return false;
  if (waits_for_the_host(product)) return true;
  // It is a few percent ahead on promoted sums.
  if (!a.block_scales) return !product.fast_accumulation && fills_two_waves(target, product);
  // cuBLASLt would need a second kernel for rows of padding.
  if (a.rows != a.data.shape[0] || b.rows != b.data.shape[0]) return true;
  return fills_two_waves(target, product);
}

// A square takes an idle warp about 20 us, so the product must last longer. While it does, those warps get through
// about one value for each 4000 of its multiplications.
template <class Args>
void offer_to_carry(Builder& builder, const Product& product, const Kernel<Args>& kernel) {
  constexpr double kFewestMultiplications = 0x1p35, kMultiplicationsPerValue = 4000;
  const double multiplications =
      static_cast<double>(product.a.rows) * static_cast<double>(product.b.rows * product.a.depth());
  if (!product.a.is_quantized() || multiplications < kFewestMultiplications) return;
  const auto capacity = static_cast<int64_t>(std::min(multiplications / kMultiplicationsPerValue, 0x1p62));
  builder.offer_to_carry(kernel.template as_carrier<SideCast>(&Args::side_cast, capacity));
}

std::optional<Refusal> refuse_linear(const Target& target, const Product& product) {
  const bool wanted = product.preference == Preference::kOctavo || beats_cublas(target, product);
  if (wanted && can_run(target, product)) return std::nullopt;
  return not_preferred();
}

Progress record_linear(Builder& builder, const Product& product, const std::string& refusal) {
  Kernel<HopperGemmArgs> kernel;
  const Tensor d = product.bind(builder, kernel);
  kernel.update(kernel->tile_counter, builder.zeros(DType::kInt32, {2}));
  kernel.record(builder, product.name, "octavo", refusal);
  offer_to_carry(builder, product, kernel);
  return {.d = d};
}

std::optional<Refusal> refuse_gated(const Target& target, const Product& product) {
  const Epilogue& epilogue = product.epilogue;
  if (!epilogue.activation || !can_run(target, product) || !fills_two_waves(target, product)) return not_preferred();
  // A cast by any other scheme would have to read d again anyway.
  const std::optional<Quantizer>& cast = epilogue.quantization.quantizer;
  if (cast && cast->scheme != Scheme::kTensor && cast->scheme != Scheme::kBlock) return not_preferred();
  if constexpr (kWithCuda) {
    if (has_gated_gemm(product.problem(), *epilogue.activation)) return std::nullopt;
  }
  return not_preferred();
}

Progress record_gated(Builder& builder, const Product& product, const std::string& refusal) {
  const Epilogue& epilogue = product.epilogue;
  Kernel<GatedGemmArgs> kernel;
  kernel->activation = *epilogue.activation;
  const Tensor d = product.bind(builder, kernel);
  kernel.update(kernel->tile_counter, builder.zeros(DType::kInt32, {2}));
  Source activated = Source::activated(d, kernel->activation);
  if (!epilogue.quantization.quantizer) {
    activated.plain = builder.temporary(epilogue.dtype, {product.a.rows, activated.columns()});
  }
  kernel.offer(kernel->plain, activated.plain);
  activated.cast_early(builder, kernel, epilogue.quantization);
  kernel.record(builder, product.name + "_activation", "octavo", refusal);
  offer_to_carry(builder, product, kernel);
  return {.d = d, .activated = activated};
}

}  // namespace

bool fills_two_waves(const Target& target, const Product& product) {
  return ceil_div(product.a.rows, 128) * ceil_div(product.b.rows, 256) >= int64_t{2} * target.multiprocessors;
}

const GemmImplementation kHopper{refuse_linear, record_linear};
const GemmImplementation kHopperGated{refuse_gated, record_gated};

}  // namespace octavo
