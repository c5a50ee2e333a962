// The implementations of a dense GEMM. A new one is an entry here, and a place in a ranking of gemm.cpp.
#pragma once

#include <span>

#include "contracts/gemm.h"
#include "ops/gemm/epilogue.h"
#include "ops/gemm/gemm.h"
#include "ops/ranking.h"

namespace octavo {

// a * b^T, and then the epilogue.
struct Product {
  std::string name;  // of its step
  Factor a, b;
  Epilogue epilogue;
  bool fast_accumulation = false;
  Preference preference = Preference::kFaster;

  static Product of(const std::string& name, const Factor& a, const Factor& b, const GemmSpec& spec);

  // For kernels that take GemmArgs, which hold the stages up to the rounding.
  [[nodiscard]] GemmProblem problem() const;

  // Gives d.
  template <class Args>
  Tensor bind(Builder& builder, Kernel<Args>& kernel) const {
    GemmArgs& args = *kernel;
    args.problem = problem();
    Tensor d = epilogue.destination ? epilogue.destination : builder.temporary(epilogue.dtype, {a.rows, b.rows});
    kernel.read(args.a, a.data);
    kernel.read(args.b, b.data);
    kernel.read(args.a_scale, a.block_scales ? a.block_scales : a.scale_inv);
    kernel.read(args.b_scale, b.block_scales ? b.block_scales : b.scale_inv);
    kernel.read(args.bias, epilogue.bias);
    kernel.read(args.residual, epilogue.residual);
    kernel.offer(args.d, d);
    return d;
  }
};

struct GemmImplementation {
  std::optional<Refusal> (*refusal)(const Target& target, const Product& product);
  // `refusal` is why no better implementation was taken, for the step to report.
  Progress (*record)(Builder& builder, const Product& product, const std::string& refusal);
};

// hopper.cpp: Octavo's kernel for compute capability 9.0, with and without a gated activation and its cast.
extern const GemmImplementation kHopperGated, kHopper;
// Whether its tiles would fill the device twice, from where on it was measured to gain.
bool fills_two_waves(const Target& target, const Product& product);
// thin_gemm.cpp: few tokens times an FP8 weight.
extern const GemmImplementation kThin;
// blas.cpp: cuBLASLt or the CPU's GEMM. The second leaves the whole epilogue to other kernels.
extern const GemmImplementation kBlas, kBlasWithoutEpilogue;
// emulation.cpp: the BLAS on decoded codes, and on plain factors that are widened to FP32.
extern const GemmImplementation kDecoded, kWidened;

// Records the first implementation that accepts, and throws if none does. Its step reports `earlier` and their
// refusals.
Progress record_best(Builder& builder, std::span<const GemmImplementation> ranking, const Product& product,
                     const std::string& earlier = "");

}  // namespace octavo
