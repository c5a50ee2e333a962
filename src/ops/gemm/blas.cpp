#include "ops/gemm/blas.h"

#include "ops/gemm/implementation.h"

namespace octavo {
namespace {

constexpr const char* kLacksEpilogue =
    "cuBLASLt cannot write this shape, dtype or bias, or apply these scales, in one call";

// Runs a small product the first time.
std::optional<Refusal> refuse_scale_modes([[maybe_unused]] const Target& target,
                                          [[maybe_unused]] const Product& product) {
  if constexpr (kWithCuda) {
    const GemmProblem problem = product.problem();
    if (std::string reason = check_scale_modes(target, problem.a, problem.b); !reason.empty()) return refuse(reason);
  }
  return std::nullopt;
}

// Why the device cannot multiply these codes as they are.
std::optional<Refusal> refuse_formats(const Target& target, const Product& product) {
  const Factor &a = product.a, &b = product.b;
  if (!a.is_quantized()) return std::nullopt;
  const Scheme scheme = a.quantizer.scheme;
  if (!target.is_cuda()) {
    if (scheme == Scheme::kTensor && b.quantizer.scheme == scheme) return std::nullopt;
    return refuse("the CPU's GEMM takes one scale per factor");
  }
  if (target.capability < 89) return refuse("FP8 needs compute capability 8.9");
  if (!a.block_scales && !b.block_scales) return std::nullopt;
  if (b.quantizer.scheme != scheme) return refuse("tensor cores cannot mix two schemes");
  if (scheme == Scheme::kBlock) {
    if (target.capability != 90) return refuse("blocks of 128 need compute capability 9.0");
    if (a.quantizer.square && b.quantizer.square) return refuse("cuBLASLt cannot take squares on both sides");
  } else if (target.capability < 100) {
    return refuse(scheme == Scheme::kMx ? "MXFP8" : "NVFP4", " needs compute capability 10.0");
  }
  return refuse_scale_modes(target, product);
}

std::optional<Refusal> refuse_blas(const Target& target, const Product& product) {
  if (auto refusal = refuse_formats(target, product)) return refusal;
  const Factor &a = product.a, &b = product.b;
  // cuBLASLt has no place for the outer scales of decoded factors or of NVFP4, and nothing faster has either.
  if ((!a.is_quantized() || a.block_scales) && (a.scale_inv || b.scale_inv)) return not_preferred();
  if (a.is_quantized() && a.quantizer.scheme != b.quantizer.scheme) return refuse(kLacksEpilogue);
  // Block scales are laid out for the padded rows.
  if (a.block_scales && (a.rows != a.data.shape[0] || b.rows != b.data.shape[0])) return refuse(kLacksEpilogue);
  if (!has_blas_kernel(target, product.problem())) return refuse(kLacksEpilogue);
  return a.is_quantized() && a.quantizer.scheme == Scheme::kRow ? refuse_scale_modes(target, product) : std::nullopt;
}

Progress record_blas(Builder& builder, const Product& product, const std::string& refusal) {
  Kernel<GemmArgs> kernel = blas_kernel(builder, product.problem());
  const Tensor d = product.bind(builder, kernel);
  kernel.record(builder, product.name, blas_name(builder.target()), refusal);
  return {.d = d};
}

// The FP32 product of the factors with their padding, and without their outer scales.
Product without_epilogue(const Product& product) {
  Product bare{product.name, product.a, product.b, {DType::kFloat32}};
  for (Factor* factor : {&bare.a, &bare.b}) {
    factor->scale_inv = {};
    factor->rows = factor->data.shape[0];
  }
  return bare;
}

std::optional<Refusal> refuse_without_epilogue(const Target& target, const Product& product) {
  if (auto refusal = refuse_formats(target, product)) return refusal;
  if (has_blas_kernel(target, without_epilogue(product).problem())) return std::nullopt;
  if (product.a.is_quantized()) return refuse("cuBLASLt has no kernel for these formats on this GPU");
  return refuse("cuBLASLt has no ", product.a.data.dtype, " kernel for this shape");
}

Progress record_without_epilogue(Builder& builder, const Product& product, const std::string& refusal) {
  const Tensor padded = record_blas(builder, without_epilogue(product), refusal).d;
  return {.accumulators = padded.slice(0, 0, product.a.rows).slice(1, 0, product.b.rows),
          .row_scale = product.a.scale_inv,
          .column_scale = product.b.scale_inv};
}

}  // namespace

bool has_blas_kernel([[maybe_unused]] const Target& target, [[maybe_unused]] const GemmProblem& problem) {
  if constexpr (kWithCuda) {
    if (target.is_cuda()) return choose_cublas_gemm(target, problem).gemm != nullptr;
  }
  return true;
}

Kernel<GemmArgs> blas_kernel([[maybe_unused]] Builder& builder, const GemmProblem& problem) {
  Kernel<GemmArgs> kernel;
  kernel->problem = problem;
  if constexpr (kWithCuda) {
    if (builder.target().is_cuda()) {
      const CublasChoice choice = choose_cublas_gemm(builder.target(), problem);
      kernel->cublas = choice.gemm;
      kernel.update(kernel->workspace, builder.temporary(DType::kUInt8, {choice.workspace_bytes}));
    }
  }
  return kernel;
}

const char* blas_name(const Target& target) { return target.is_cuda() ? "cublaslt" : "octavo"; }

const GemmImplementation kBlas{refuse_blas, record_blas};
const GemmImplementation kBlasWithoutEpilogue{refuse_without_epilogue, record_without_epilogue};

}  // namespace octavo
