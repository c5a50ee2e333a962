// The implementation for few tokens, whose time is that of reading the weight.
#include "contracts/thin_gemm.h"

#include <algorithm>

#include "ops/gemm/implementation.h"

namespace octavo {
namespace {

constexpr int64_t kMostWeightSide = 1 << 22;
// Past these, cuBLASLt wins. For 16-bit tokens it needs the weight decoded first.
constexpr int64_t kMostFp8Tokens = 64, kMostPlainTokens = 128;

bool has_float_scales(const Factor& factor) {
  return factor.data.dtype == DType::kE4M3 && factor.quantizer.scheme <= Scheme::kBlock;
}

void bind_scales(Kernel<ThinGemmArgs>& kernel, ThinScales& scales, const Factor& factor) {
  if (!factor.block_scales) {
    scales.row_stride = factor.quantizer.scheme == Scheme::kRow ? 1 : 0;
  } else if (factor.quantizer.square) {
    scales = {.row_stride = factor.block_scales.shape[1], .block_stride = 1, .row_shift = 7};
  } else {
    scales = {.row_stride = 1, .block_stride = factor.block_scales.shape[1]};
  }
  kernel.read(scales.values, factor.block_scales ? factor.block_scales : factor.scale_inv);
}

// One wave of thread blocks, each with enough of k to fill its pipeline. A multiprocessor holds two, but clusters
// leave some places empty.
int count_splits(const Target& target, const ThinGemmArgs& args) {
  const int64_t tiles = ceil_div(args.n, ThinGemmArgs::kWeightRows) * ceil_div(args.m, ThinGemmArgs::kTokens);
  const int64_t most = std::clamp(args.k / (4 * ThinGemmArgs::kBlock), 1, ThinGemmArgs::kMostSplits);
  return static_cast<int>(std::clamp<int64_t>(int64_t{3} * target.multiprocessors / 2 / tiles, 1, most));
}

// The other implementations are the usual way, so no refusal is worth reporting.
std::optional<Refusal> refuse_thin(const Target& target, const Product& product) {
  const Factor &tokens = product.a, &weight = product.b;
  const int64_t depth = lesser(tokens.depth(), weight.depth());
  if (target.capability != 90 || !has_float_scales(weight)) return not_preferred();
  if (tokens.rows == 0 || weight.rows == 0 || depth == 0) return not_preferred();
  if (greater(weight.rows, depth) > kMostWeightSide) return not_preferred();
  const Tensor& a = tokens.data;
  const bool plain = size_of(a.dtype) == 2 && a.is_dense() && a.has_aligned_rows() && depth % 8 == 0;
  if (has_float_scales(tokens) && tokens.rows <= kMostFp8Tokens) return std::nullopt;
  if (plain && tokens.rows <= kMostPlainTokens) return std::nullopt;
  return not_preferred();
}

// With a gated activation the kernel stores only the result of that, and no d.
Progress record_thin(Builder& builder, const Product& product, const std::string& refusal) {
  const Factor &tokens = product.a, &weight = product.b;
  const Tensor& a = tokens.data;
  const Epilogue& epilogue = product.epilogue;
  const Activation activation = epilogue.activation.value_or(Activation{});
  Kernel<ThinGemmArgs> kernel;
  *kernel = {.m = static_cast<int>(tokens.rows),
             .n = static_cast<int>(weight.rows),
             .k = static_cast<int>(lesser(tokens.depth(), weight.depth())),
             .a_dtype = a.dtype,
             .dtype = epilogue.dtype,
             .a_stride = a.columns(),
             .b_stride = weight.depth(),
             .activation = activation};
  kernel->splits = count_splits(builder.target(), *kernel);
  Tensor d = builder.temporary(epilogue.dtype, {tokens.rows, weight.rows / (activation.gated ? 2 : 1)});
  bind_scales(kernel, kernel->a_scales, tokens);
  bind_scales(kernel, kernel->b_scales, weight);
  kernel.read(kernel->a, a);
  kernel.read(kernel->b, weight.data);
  kernel.read(kernel->bias, epilogue.bias);
  kernel.read(kernel->residual, epilogue.residual);
  kernel.write(kernel->d, d);
  kernel.record(builder, product.name, "thin", refusal);
  return activation.gated ? Progress{.activated = Source::of(d)} : Progress{.d = d};
}

}  // namespace

const GemmImplementation kThin{refuse_thin, record_thin};

}  // namespace octavo
