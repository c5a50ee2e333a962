// Matrix multiplication: d = (a * a_scale) * (b * b_scale)^T + bias + residual, summed in FP32.
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "formats/quantizer.h"
#include "runtime/device.h"

namespace octavo {

// One operand, seen as [rows, k].
struct GemmLayout {
  DType dtype;
  bool transposed;               // stored as [k, rows]
  int64_t stride;                // in values
  std::optional<Scheme> scheme;  // of its scales, if it has any; the CPU takes kTensor alone
  bool square;
};

// d and the residual are dense [m, n] and the bias is [n], all of `dtype`.
struct GemmProblem {
  int64_t m, n, k;
  GemmLayout a, b;
  DType dtype;
  bool has_bias, has_residual, fast_accumulation;
  int64_t batch = 1;  // of plain factors, whose matrices follow each other with no gap, like those of d
};

// cuBLASLt's descriptors and algorithm for one problem.
struct CublasGemm;

struct CublasChoice {
  std::shared_ptr<const CublasGemm> gemm;  // null if cuBLASLt has no kernel for the problem
  int64_t workspace_bytes = 0;
};

// Takes the heuristic's first answer and times nothing, so that every run of a model gives the same bits.
CublasChoice choose_cublas_gemm(const Target& target, const GemmProblem& problem);

// Why cuBLASLt must not be given row or block scales like these, or nothing. The first call for each kind runs a small
// product on the device and compares it with the emulation.
std::string check_scale_modes(const Target& target, const GemmLayout& a, const GemmLayout& b);

struct GemmArgs {
  GemmProblem problem;
  const void* a;
  const void* b;
  const void* a_scale;  // the block scales, or else the outer ones
  const void* b_scale;
  const void* bias;
  const void* residual;
  void* d;
  void* workspace;
  std::shared_ptr<const CublasGemm> cublas;
  float alpha = 1, beta = 1;  // multiply the product and the residual
};

void run(Cpu, const GemmArgs& args);
void run(Cuda, const GemmArgs& args);

}  // namespace octavo
