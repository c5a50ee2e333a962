#include "ops/gemm.h"

#include "kernels/gemm.h"
#include "kernels/hopper_gemm.h"
#include "ops/copy.h"
#include "ops/dequantize.h"
#include "runtime/error.h"

namespace octavo {
namespace {

constexpr int kFirstFp8Capability = 89;
constexpr int kBlockCapability = 90;
constexpr int kFirstMicroscalingCapability = 100;

const GemmSpec kBare{.dtype = DType::kFloat32};
constexpr const char* kWideRefusal =
    "cuBLASLt cannot write this shape, dtype or bias, or apply these scales, in one call";

GemmLayout layout_of(const Factor& factor) {
  const Tensor& data = factor.data;
  if (!data.is_dense()) return {data.dtype, true, data.strides[1]};
  if (!factor.scale_inv && !factor.block_scales) return {data.dtype, false, factor.depth()};
  return {data.dtype, false, factor.depth(), factor.quantizer.scheme, factor.quantizer.square};
}

GemmProblem problem_of(const Factor& a, const Factor& b, const GemmSpec& spec) {
  return {.m = a.rows,
          .n = b.rows,
          .k = lesser(a.depth(), b.depth()),  // they differ only in padding
          .a = layout_of(a),
          .b = layout_of(b),
          .dtype = spec.dtype,
          .has_bias = static_cast<bool>(spec.bias),
          .has_residual = static_cast<bool>(spec.residual),
          .fast_accumulation = a.is_quantized() && !a.block_scales && spec.fast_accumulation};
}

// Gives the result.
template <class Args>
Tensor bind(Builder& builder, Kernel<Args>& kernel, const Factor& a, const Factor& b, const GemmSpec& spec) {
  GemmArgs& args = *kernel;
  args.problem = problem_of(a, b, spec);
  Tensor d = builder.temporary(spec.dtype, {a.rows, b.rows});
  kernel.read(args.a, a.data);
  kernel.read(args.b, b.data);
  kernel.read(args.a_scale, a.block_scales ? a.block_scales : a.scale_inv);
  kernel.read(args.b_scale, b.block_scales ? b.block_scales : b.scale_inv);
  kernel.read(args.bias, spec.bias);
  kernel.read(args.residual, spec.residual);
  kernel.offer(args.d, d);
  return d;
}

// Returns an absent tensor if cuBLASLt has no kernel for it.
Tensor try_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec,
                const std::string& refusal = "") {
  Kernel<GemmArgs> kernel;
  const Target& target = builder.target();
  if constexpr (kWithCuda) {
    if (target.is_cuda()) {
      const CublasChoice choice = choose_cublas_gemm(target, problem_of(a, b, spec));
      if (!choice.gemm) return {};
      kernel->cublas = choice.gemm;
      kernel.update(kernel->workspace, builder.temporary(DType::kUInt8, {choice.workspace_bytes}));
    }
  }
  Tensor d = bind(builder, kernel, a, b, spec);
  kernel.record(builder, name, target.is_cuda() ? "cublaslt" : "octavo", refusal);
  return d;
}

// Block scales are laid out for the padded rows, which must be those that the kernel works out.
bool fits_hopper(const Target& target, const Factor& a, const Factor& b, const GemmSpec& spec) {
  auto fits = [](const Factor& factor) {
    return factor.rows > 0 && factor.depth() > 0 && factor.data.offset * size_of(factor.data.dtype) % 16 == 0 &&
           (!factor.block_scales || factor.data.shape[0] == round_up(factor.rows, kQuantizedPadding));
  };
  if constexpr (kWithCuda) {
    return target.is_cuda() && target.capability == kBlockCapability && spec.preference != Preference::kCublas &&
           fits(a) && fits(b) && has_hopper_gemm(problem_of(a, b, spec));
  }
  return false;
}

bool fills_device(const Target& target, const Factor& a, const Factor& b) {
  return ceil_div(a.rows, 128) * ceil_div(b.rows, 256) >= int64_t{2} * target.multiprocessors;
}

// The rules come from benchmarks/single_kernels.py. They time nothing, so every run of a model gives the same bits.
bool prefers_hopper(const Target& target, const Factor& a, const Factor& b, const GemmSpec& spec) {
  if (spec.preference == Preference::kOctavo) return true;
  if (!a.is_quantized()) return false;
  // cuBLASLt would need a second kernel for rows of padding.
  if (a.block_scales && (a.rows != a.data.shape[0] || b.rows != b.data.shape[0])) return true;
  return a.block_scales && fills_device(target, a, b) && b.quantizer.square;
}

Factor without_outer_scale(Factor factor) {
  factor.scale_inv = {};
  return factor;
}

// For what cuBLASLt cannot do in one call: the product of the padded factors in FP32, and then the rest.
Tensor try_wide_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec,
                     const std::string& refusal) {
  auto padded = [](const Factor& factor) {
    Factor whole = without_outer_scale(factor);
    whole.rows = factor.data.shape[0];
    return whole;
  };
  Tensor d = try_gemm(builder, name, padded(a), padded(b), kBare, refusal);
  if (!d) return d;
  return rescale(builder, d.slice(0, 0, a.rows).slice(1, 0, b.rows), a.scale_inv, b.scale_inv, spec.bias, spec.residual,
                 spec.dtype);
}

// Of plain data, which may have outer scales.
Tensor plain_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec,
                  const std::string& refusal) {
  if (!a.scale_inv && !b.scale_inv) {
    if (Tensor d = try_gemm(builder, name, a, b, spec, refusal)) return d;
  }
  if (Tensor d = try_wide_gemm(builder, name, a, b, spec, refusal.empty() ? kWideRefusal : refusal)) return d;
  auto widen = [&](const Factor& factor) {
    return Factor{duplicate(builder, factor.data, DType::kFloat32), factor.scale_inv, factor.rows};
  };
  const Factor wide_a = widen(a);
  const std::string widened =
      text(refusal, refusal.empty() ? "" : "; ", "cuBLASLt has no ", a.data.dtype, " kernel for this shape");
  if (Tensor d = try_wide_gemm(builder, name, wide_a, widen(b), spec, widened)) return d;
  fail(OCTAVO_UNSUPPORTED, "cuBLASLt has no kernel for a product of ", a.data.shape, " and ", b.data.shape);
}

// Why the device cannot multiply these codes as they are, or nothing if it may.
std::string refuse_native(const Target& target, const Factor& a, const Factor& b) {
  const Scheme scheme = a.quantizer.scheme;
  if (!target.is_cuda()) {
    return scheme == Scheme::kTensor && b.quantizer.scheme == scheme ? "" : "the CPU's GEMM takes one scale per factor";
  }
  if (target.capability < kFirstFp8Capability) return "FP8 needs compute capability 8.9";
  if (!a.block_scales && !b.block_scales) return "";
  if (b.quantizer.scheme != scheme) return "tensor cores cannot mix two schemes";
  if (scheme == Scheme::kBlock) {
    if (target.capability != kBlockCapability) return "blocks of 128 need compute capability 9.0";
    if (a.quantizer.square && b.quantizer.square) return "cuBLASLt cannot take squares on both sides";
  } else if (target.capability < kFirstMicroscalingCapability) {
    return text(scheme == Scheme::kMx ? "MXFP8" : "NVFP4", " needs compute capability 10.0");
  }
  if constexpr (kWithCuda) return check_block_gemm(target, layout_of(a), layout_of(b));
  return "";
}

Tensor try_native_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b,
                       const GemmSpec& spec) {
  const Scheme scheme = a.quantizer.scheme;
  // Block scales are laid out for the padded rows, and cuBLASLt has no place for a second level.
  const bool fits = !a.block_scales || (a.rows == a.data.shape[0] && b.rows == b.data.shape[0] && !a.scale_inv);
  if (fits && b.quantizer.scheme == scheme) {
    if (Tensor d = try_gemm(builder, name, a, b, spec)) return d;
  }
  // NVFP4 has no faster way that could have been refused.
  return try_wide_gemm(builder, name, a, b, spec, scheme == Scheme::kNv ? "" : kWideRefusal);
}

// BF16 holds a code times its block's scale exactly, unless that scale is any FP32 number. Outer scales come after the
// sum, so the tensor cores multiply the very numbers that native ones would.
Tensor emulated_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec,
                     const std::string& reason) {
  auto is_short = [](const Quantizer& quantizer) {
    return quantizer.scheme != Scheme::kBlock || quantizer.rule.power_of_two;
  };
  const DType dtype = is_short(a.quantizer) && is_short(b.quantizer) ? DType::kBFloat16 : DType::kFloat32;
  auto decode = [&](const Factor& factor) {
    const Builder::Scope scope(builder, name);
    return Factor{dequantize(builder, without_outer_scale(factor), dtype), factor.scale_inv, factor.rows};
  };
  const Factor plain_a = decode(a);
  return plain_gemm(builder, name, plain_a, decode(b), spec, text("emulated in ", dtype, ": ", reason));
}

Factor quantized_factor(const Operand& operand, const Tensor& codes, const Scales& scales, int64_t rows) {
  return {codes, operand.scale_inv ? operand.scale_inv : scales.scale_inv, rows, scales.blocks, *operand.quantizer};
}

}  // namespace

Factor over_columns(const Operand& operand) {
  if (!operand.quantizer) return {operand.plain, {}, operand.rows};
  return quantized_factor(operand, operand.rowwise, operand.rowwise_scales, operand.rows);
}

Factor over_rows(const Operand& operand) {
  if (!operand.quantizer) return {operand.plain.swap_axes(0, 1), {}, operand.columns};
  return quantized_factor(operand, operand.columnwise, operand.columnwise_scales, operand.columns);
}

Tensor gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec) {
  if (a.rows == 0 || b.rows == 0 || a.depth() == 0) {
    const Tensor zeros = builder.temporary(DType::kFloat32, {a.rows, b.rows});
    clear(builder, zeros);
    return rescale(builder, zeros, {}, {}, spec.bias, spec.residual, spec.dtype);
  }
  if (fits_hopper(builder.target(), a, b, spec) && prefers_hopper(builder.target(), a, b, spec)) {
    Kernel<HopperGemmArgs> kernel;
    Tensor d = bind(builder, kernel, a, b, spec);
    kernel.record(builder, name);
    return d;
  }
  if (!a.is_quantized()) return plain_gemm(builder, name, a, b, spec, "");
  std::string reason = refuse_native(builder.target(), a, b);
  if (reason.empty()) {
    if (Tensor d = try_native_gemm(builder, name, a, b, spec)) return d;
    reason = "cuBLASLt has no kernel for these formats on this GPU";
  }
  return emulated_gemm(builder, name, a, b, spec, reason);
}

std::pair<Tensor, Operand> activated_gemm(Builder& builder, const std::string& name, const Factor& a, const Factor& b,
                                          const GemmSpec& spec, const Activation& activation,
                                          const Quantization& quantization) {
  if constexpr (kWithCuda) {
    // The other schemes would have to read the product again anyway.
    const bool gains = !quantization.has_many_scales() || quantization.quantizer->scheme == Scheme::kBlock;
    if (gains && fits_hopper(builder.target(), a, b, spec) && fills_device(builder.target(), a, b) &&
        has_gated_gemm(problem_of(a, b, spec), activation)) {
      Kernel<GatedGemmArgs> kernel;
      kernel->activation = activation;
      Source source = Source::activated(bind(builder, kernel, a, b, spec), activation);
      if (!quantization.quantizer) source.plain = builder.temporary(spec.dtype, {a.rows, source.columns()});
      kernel.offer(kernel->plain, source.plain);
      source.cast_early(builder, kernel, quantization);
      kernel.record(builder, name + "_activation");
      return {source.x, produce(builder, source, quantization)};
    }
  }
  const Tensor d = gemm(builder, name, a, b, spec);
  return {d, produce(builder, Source::activated(d, activation), quantization)};
}

}  // namespace octavo
