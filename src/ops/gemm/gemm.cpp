#include "ops/gemm/gemm.h"

#include <array>

#include "ops/copy.h"
#include "ops/gemm/implementation.h"
#include "ops/gemm/thin_gemm.h"

namespace octavo {
namespace {

std::optional<Refusal> refuse_empty(const Target& /*target*/, const Product& product) {
  if (product.a.rows == 0 || product.b.rows == 0 || product.a.depth() == 0) return std::nullopt;
  return not_preferred();
}

Progress record_empty(Builder& builder, const Product& product, const std::string& /*refusal*/) {
  const Tensor zeros = builder.temporary(DType::kFloat32, {product.a.rows, product.b.rows});
  clear(builder, zeros);
  return {.accumulators = zeros};
}

constexpr GemmImplementation kEmpty{refuse_empty, record_empty};

GemmResult multiply(Builder& builder, const Product& product) {
  require_kernels(builder.target(), product.a.data.dtype);
  const std::array ranking{kEmpty, kHopperGated, kHopper, kBlas, kBlasWithoutEpilogue, kDecoded, kWidened};
  return finish_epilogue(builder, product.epilogue, record_best(builder, ranking, product));
}

Factor quantized_factor(const Operand& operand, bool columnwise) {
  const Scales& scales = columnwise ? operand.columnwise_scales : operand.rowwise_scales;
  return {columnwise ? operand.columnwise : operand.rowwise, operand.scale_inv ? operand.scale_inv : scales.scale_inv,
          columnwise ? operand.columns : operand.rows, scales.blocks, operand.quantizer->of_copy(columnwise)};
}

}  // namespace

Factor over_columns(const Operand& operand) {
  if (!operand.quantizer) return {operand.plain, {}, operand.rows};
  return quantized_factor(operand, false);
}

Factor over_rows(const Operand& operand) {
  if (!operand.quantizer) return {operand.plain.swap_axes(0, 1), {}, operand.columns};
  return quantized_factor(operand, true);
}

Tensor gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec) {
  return multiply(builder, Product::of(name, a, b, spec)).d;
}

std::pair<Tensor, Operand> activated_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b,
                                          const GemmSpec& spec, const Activation& activation,
                                          const Quantization& quantization) {
  Product product = Product::of(name, a, b, spec);
  product.epilogue.activation = activation;
  product.epilogue.quantization = quantization;
  const auto [d, activated] = multiply(builder, product);
  return {d, activated};
}

Tensor try_thin_gemm(Builder& builder, const std::string& name, const Factor& tokens, const Factor& weight,
                     const GemmSpec& spec, const Activation& activation) {
  Product product = Product::of(name, tokens, weight, spec);
  if (activation.gated) product.epilogue.activation = activation;
  const std::array ranking{kThin};
  const auto [implementation, refusal] = choose(ranking, builder.target(), product);
  if (implementation == nullptr) return {};
  const auto [d, activated] =
      finish_epilogue(builder, product.epilogue, implementation->record(builder, product, refusal));
  return activation.gated ? activated.plain : d;
}

}  // namespace octavo
