// The back end's general GEMM: cuBLASLt on a GPU, and Octavo's own on the CPU.
#pragma once

#include "contracts/gemm.h"
#include "plan/builder.h"

namespace octavo {

bool has_blas_kernel(const Target& target, const GemmProblem& problem);
// With its problem, algorithm and workspace. The caller binds the other tensors.
Kernel<GemmArgs> blas_kernel(Builder& builder, const GemmProblem& problem);
// What a step calls it.
const char* blas_name(const Target& target);

}  // namespace octavo
