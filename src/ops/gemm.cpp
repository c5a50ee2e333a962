#include "ops/gemm.h"

#include "kernels/gemm.h"
#include "ops/copy.h"
#include "ops/produce.h"
#include "runtime/error.h"

namespace octavo {
namespace {

constexpr int kFirstFp8Capability = 89;

GemmLayout layout_of(const Tensor& data) {
  if (data.is_dense()) return {data.dtype, false, data.shape[1]};
  return {data.dtype, true, data.strides[1]};
}

// Returns an absent tensor if cuBLASLt has no kernel for it.
Tensor try_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec,
                const std::string& refusal = "") {
  const bool fp8 = is_fp8(a.data.dtype);
  Kernel<GemmArgs> kernel;
  GemmArgs& args = *kernel;
  args.problem = {.m = a.rows,
                  .n = b.rows,
                  .k = a.data.shape[1],
                  .a = layout_of(a.data),
                  .b = layout_of(b.data),
                  .dtype = spec.dtype,
                  .has_bias = static_cast<bool>(spec.bias),
                  .has_residual = static_cast<bool>(spec.residual),
                  .fast_accumulation = fp8 && spec.fast_accumulation};
  const Target& target = builder.target();
  if constexpr (kWithCuda) {
    if (target.is_cuda()) {
      if (fp8 && target.capability < kFirstFp8Capability) return {};
      const CublasChoice choice = choose_cublas_gemm(target, args.problem);
      if (!choice.gemm) return {};
      args.cublas = choice.gemm;
      kernel.update(args.workspace, builder.temporary(DType::kUInt8, {choice.workspace_bytes}));
    }
  }
  Tensor d = builder.temporary(spec.dtype, {a.rows, b.rows});
  kernel.read(args.a, a.data);
  kernel.read(args.b, b.data);
  kernel.read(args.a_scale, a.scale_inv);
  kernel.read(args.b_scale, b.scale_inv);
  kernel.read(args.bias, spec.bias);
  kernel.read(args.residual, spec.residual);
  kernel.write(args.d, d);
  kernel.record(builder, name, target.is_cuda() ? "cublaslt" : "octavo", refusal);
  return d;
}

// The bare product in FP32, for what cuBLASLt cannot do in one call.
Tensor wide_product(Builder& builder, const std::string& name, const Factor& a, const Factor& b) {
  const GemmSpec wide{.dtype = DType::kFloat32};
  const Factor padded{b.data, b.scale_inv, b.data.shape[0]};
  if (const Tensor d = try_gemm(builder, name, a, padded, wide, "cuBLASLt cannot write this width, dtype or bias")) {
    return d.slice(1, 0, b.rows);
  }
  auto widen = [&](const Factor& factor) {
    return Factor{duplicate(builder, factor.data, DType::kFloat32, factor.scale_inv), {}, factor.rows};
  };
  const Factor wide_a = widen(a);
  const std::string refusal = text("cuBLASLt has no ", a.data.dtype, " x ", b.data.dtype, " kernel for this GPU and shape");
  if (Tensor d = try_gemm(builder, name, wide_a, widen(b), wide, refusal)) return d;
  fail(OCTAVO_UNSUPPORTED, "cuBLASLt has no kernel for a product of ", a.data.shape, " and ", b.data.shape);
}

}  // namespace

Factor over_columns(const Operand& operand) {
  return {operand.quantizer ? operand.rowwise : operand.plain, operand.scale_inv, operand.rows};
}

Factor over_rows(const Operand& operand) {
  return {operand.quantizer ? operand.columnwise : operand.plain.swap_axes(0, 1), operand.scale_inv, operand.columns};
}

Tensor gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec) {
  Tensor product;
  if (a.rows == 0 || b.rows == 0 || a.data.shape[1] == 0) {
    product = builder.temporary(spec.dtype, {a.rows, b.rows});
    clear(builder, product);
  } else if (Tensor d = try_gemm(builder, name, a, b, spec)) {
    return d;
  } else {
    product = dense(builder, wide_product(builder, name, a, b), DType::kFloat32);
  }
  // In the product's dtype, so that the result is rounded once.
  const Tensor bias = dense(builder, spec.bias, product.dtype);
  const Tensor residual = dense(builder, spec.residual, product.dtype);
  return dense(builder, produce(builder, Source::combination(product, bias, {}, residual)).plain, spec.dtype);
}

}  // namespace octavo
