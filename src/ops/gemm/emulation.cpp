// The last resorts of a GEMM: the factors are copied to a wider type, and the BLAS multiplies those.
#include <array>

#include "ops/copy.h"
#include "ops/gemm/implementation.h"
#include "ops/quantize/dequantize.h"

namespace octavo {
namespace {

// BF16 holds a code times its block's scale exactly, unless that scale is any FP32 number.
bool fits_bfloat16(const Quantizer& quantizer) {
  return quantizer.scheme != Scheme::kBlock || quantizer.rule.power_of_two;
}

std::optional<Refusal> refuse_decoded(const Target& /*target*/, const Product& product) {
  if (product.a.is_quantized()) return std::nullopt;
  return not_preferred();
}

// Outer scales still come after the sum, so the tensor cores multiply the very numbers that native ones would.
Progress record_decoded(Builder& builder, const Product& product, const std::string& refusal) {
  const bool narrow = fits_bfloat16(product.a.quantizer) && fits_bfloat16(product.b.quantizer);
  const DType dtype = narrow ? DType::kBFloat16 : DType::kFloat32;
  Product decoded = product;
  for (Factor* factor : {&decoded.a, &decoded.b}) {
    const Builder::Scope scope(builder, product.name);
    const Tensor outer_scale = std::exchange(factor->scale_inv, {});
    // A rotation cancels in the product, and the codes are exact only with it.
    const bool rotated = factor->quantizer.rotates();
    const Tensor values = rotated ? duplicate(builder, factor->data, dtype) : dequantize(builder, *factor, dtype);
    *factor = {values, outer_scale, factor->rows};
  }
  const std::array ranking{kBlas, kBlasWithoutEpilogue, kWidened};
  return record_best(builder, ranking, decoded, text("emulated in ", dtype, ": ", refusal));
}

std::optional<Refusal> refuse_widened(const Target& /*target*/, const Product& product) {
  if (product.a.is_quantized()) return not_preferred();
  return std::nullopt;
}

Progress record_widened(Builder& builder, const Product& product, const std::string& refusal) {
  Product widened = product;
  for (Factor* factor : {&widened.a, &widened.b}) factor->data = duplicate(builder, factor->data, DType::kFloat32);
  return record_best(builder, std::array{kBlasWithoutEpilogue}, widened, refusal);
}

}  // namespace

const GemmImplementation kDecoded{refuse_decoded, record_decoded};
const GemmImplementation kWidened{refuse_widened, record_widened};

}  // namespace octavo
