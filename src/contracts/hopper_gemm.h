// Octavo's own GEMM, for compute capability 9.0. It computes what contracts/gemm.h says.
#pragma once

#include "contracts/gemm.h"
#include "contracts/produce.h"
#include "contracts/row_cast.h"
#include "contracts/side_cast.h"
#include "formats/activation.h"

namespace octavo {

// cuBLASLt's fields are not used, and neither are alpha and beta.
struct HopperGemmArgs : GemmArgs {
  uint32_t* tile_counter;  // two zeros, for the tiles claimed and the clusters finished
  SideCast side_cast;      // only for FP8 factors
};

// d, which may be null, is the input of a gated activation. Its result goes to `plain`, to `cast`, or to neither.
struct GatedGemmArgs : HopperGemmArgs {
  Activation activation;
  void* plain;  // [m, n / 2]
  RowCast cast;
};

// The product is the gradient of a gated activation's result. It is rounded, takes the place of `results.other`, and is
// not stored. The sinks take no tile sums.
struct GatedGradientGemmArgs : HopperGemmArgs {
  ProduceArgs results;
};

// Whether there is a kernel for these formats and sizes.
bool has_hopper_gemm(const GemmProblem& problem);
bool has_gated_gemm(const GemmProblem& problem, const Activation& activation);
bool has_gated_gradient_gemm(const GemmProblem& problem, const Activation& activation);

void run(Cuda, const HopperGemmArgs& args);
void run(Cuda, const GatedGemmArgs& args);
void run(Cuda, const GatedGradientGemmArgs& args);

}  // namespace octavo
