// From the arguments of a dense product to those of the main loop.
#pragma once

#include "cuda/sm90/epilogues.cuh"
#include "cuda/sm90/schedulers.cuh"
#include "kernels/hopper_gemm.h"

namespace octavo::sm90 {

inline CUtensorMap map_factor(const void* data, const GemmLayout& factor, int64_t rows, int64_t k) {
  return map_boxes({data, factor.dtype, factor.transposed ? k : rows, factor.transposed ? rows : k, factor.stride},
                   kSlabRows);
}

inline BlockScales block_scales(const void* data, const GemmLayout& factor, int64_t rows, int64_t k) {
  const ScaleLayout layout = ScaleLayout::of({.scheme = Scheme::kBlock, .square = factor.square}, rows, k);
  return {static_cast<const float*>(data), 0, layout.width, static_cast<int>(layout.rows)};
}

inline LinearEpilogue linear_epilogue(const GemmArgs& args) {
  const GemmProblem& problem = args.problem;
  const bool mapped = args.d != nullptr && problem.dtype != DType::kFloat32;
  return {.map = mapped ? map_boxes({args.d, problem.dtype, problem.m, problem.n, problem.n}, 16) : CUtensorMap{},
          .d = args.d,
          .bias = args.bias,
          .residual = args.residual,
          .a_scale = static_cast<const float*>(args.a_scale),
          .b_scale = static_cast<const float*>(args.b_scale),
          .scales_rows = problem.a.scheme == Scheme::kRow,
          .dtype = problem.dtype,
          .m = static_cast<int>(problem.m),
          .n = static_cast<int>(problem.n)};
}

template <class C, class Epilogue>
void launch_dense(Cuda cuda, const GemmArgs& args, const Epilogue& epilogue, bool paired = false) {
  const int64_t m = args.problem.m, n = args.problem.n, k = args.problem.k;
  const GemmLayout &a = args.problem.a, &b = args.problem.b;
  const Arguments<DenseScheduler, Epilogue> arguments{map_factor(args.a, a, m, k),
                                                      map_factor(args.b, b, n, k),
                                                      epilogue,
                                                      DenseScheduler::of<C>(m, n, k, paired),
                                                      block_scales(args.a_scale, a, m, k),
                                                      block_scales(args.b_scale, b, n, k)};
  launch_gemm<C>(cuda, arguments, arguments.scheduler.tiles());
}

}  // namespace octavo::sm90
