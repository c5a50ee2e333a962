// What the dense and the gated product share: the linear epilogue, and the way from their arguments to a launch.
#pragma once

#include "contracts/hopper_gemm.h"
#include "cuda/sm90/gemm/epilogue_stages.cuh"
#include "cuda/sm90/gemm/side_cast.cuh"
#include "cuda/sm90/gemm/tile_scheduler.cuh"

namespace octavo::sm90 {

// d = accumulators * a_scale * b_scale + bias + residual. d and the residual are dense [m, n], and may be the same
// memory.
struct LinearEpilogue {
  CUtensorMap map;  // of a 16-bit d
  void* d;
  const void* bias;
  const void* residual;
  const float* a_scale;  // both or neither
  const float* b_scale;
  bool scales_rows;  // whether those have a number for each row, or just one
  DType dtype;
  int m, n;

  static LinearEpilogue of(const GemmArgs& args) {
    const GemmProblem& problem = args.problem;
    LinearEpilogue epilogue{.d = args.d,
                            .bias = args.bias,
                            .residual = args.residual,
                            .a_scale = static_cast<const float*>(args.a_scale),
                            .b_scale = static_cast<const float*>(args.b_scale),
                            .scales_rows = problem.a.scheme == Scheme::kRow,
                            .dtype = problem.dtype,
                            .m = static_cast<int>(problem.m),
                            .n = static_cast<int>(problem.n)};
    if (args.d != nullptr && problem.dtype != DType::kFloat32) {
      epilogue.map = make_tensor_map({args.d, problem.dtype, problem.m, problem.n, problem.n}, kWarpRows);
    }
    return epilogue;
  }

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned, Accumulators<C>& accumulators,
                                        StorePipeline<C>& stores) const {
    const WarpRows rows = rows_of(tile);
    if (rows.count <= 0) return;
    apply_scales<C>(tile, accumulators, rows);
    if (dtype == DType::kBFloat16) return add_and_store<__nv_bfloat16>(tile, accumulators, rows, stores);
    if (dtype == DType::kFloat16) return add_and_store<__half>(tile, accumulators, rows, stores);
    add_and_store_fp32<C>(tile, accumulators, rows);
  }

  __device__ __forceinline__ WarpRows rows_of(const Tile& tile) const {
    const int first = tile.a_row + warp_uniform(warp_row());
    return {first, m - first};
  }

  template <class C>
  __device__ __forceinline__ void apply_scales(const Tile& tile, float* accumulators, const WarpRows& rows) const {
    if (C::kBlockScaled || a_scale == nullptr) return;
    OuterScales scales{{*a_scale, *a_scale}, *b_scale, nullptr};
    if (scales_rows) scales = {{a_scale[rows.row(0)], a_scale[rows.row(1)]}, 1, b_scale};
#pragma unroll
    for (int i = 0; i < 2 * C::kHalves; ++i) scale(Subtile::of(tile, accumulators, i, n), scales);
  }

  template <class T, class C>
  __device__ __forceinline__ void add_bias_and_residual(const Tile& tile, float* accumulators, const WarpRows& rows,
                                                        StorePipeline<C>& stores) const {
#pragma unroll
    for (int i = 0; i < 2 * C::kHalves; ++i) {
      if (bias != nullptr) add(Subtile::of(tile, accumulators, i, n), rows, static_cast<const T*>(bias), 0);
    }
    if (residual != nullptr) add_staged(tile, accumulators, rows, static_cast<const T*>(residual), n, stores);
  }

  template <class T, class C>
  __device__ __forceinline__ void add_and_store(const Tile& tile, float* accumulators, const WarpRows& rows,
                                                StorePipeline<C>& stores) const {
    add_bias_and_residual<T>(tile, accumulators, rows, stores);
#pragma unroll
    for (int i = 0; i < 2 * C::kHalves; ++i) {
      const Subtile subtile = Subtile::of(tile, accumulators, i, n);
      Pairs pairs;
      round<T>(subtile, pairs);
      store_16bit(pairs, rows, subtile.column, map, stores);
    }
  }

  // One loop that is not unrolled adds both addends, to keep the kernel small.
  template <class C>
  __device__ __forceinline__ void add_and_store_fp32(const Tile& tile, float* accumulators,
                                                     const WarpRows& rows) const {
#pragma unroll
    for (int i = 0; i < 2 * C::kHalves; ++i) {
      const Subtile subtile = Subtile::of(tile, accumulators, i, n);
#pragma unroll 1
      for (int turn = 0; turn < 2; ++turn) {
        const auto* addend = static_cast<const float*>(turn == 0 ? bias : residual);
        if (addend != nullptr) add(subtile, rows, addend, turn == 0 ? 0 : n);
      }
      store_fp32(subtile, rows, static_cast<float*>(d));
    }
  }
};

inline CUtensorMap map_factor(const void* data, const GemmLayout& factor, int64_t rows, int64_t k, int box_rows) {
  const int64_t outer = factor.transposed ? k : rows, inner = factor.transposed ? rows : k;
  return make_tensor_map({data, factor.dtype, outer, inner, factor.stride}, box_rows);
}

inline BlockScales block_scales(const void* data, const GemmLayout& factor, int64_t rows, int64_t k) {
  const ScaleLayout layout = ScaleLayout::of({.scheme = Scheme::kBlock, .square = factor.square}, rows, k);
  return {static_cast<const float*>(data), 0, layout.width, static_cast<int>(layout.rows)};
}

template <class C, class Epilogue>
void launch_dense(Cuda cuda, const HopperGemmArgs& args, const Epilogue& epilogue, bool paired = false) {
  const int64_t m = args.problem.m, n = args.problem.n, k = args.problem.k;
  const GemmLayout &a = args.problem.a, &b = args.problem.b;
  using SideJob = std::conditional_t<C::kIsFp8, SideCaster, NoSideJob>;
  Arguments<OddRowTileScheduler, Epilogue, SideJob> arguments{map_factor(args.a, a, m, k, C::kBoxRowsOfA),
                                                              map_factor(args.b, b, n, k, C::kBoxRowsOfB),
                                                              epilogue,
                                                              OddRowTileScheduler::of<C>(m, n, k, paired),
                                                              block_scales(args.a_scale, a, m, k),
                                                              block_scales(args.b_scale, b, n, k),
                                                              args.tile_counter};
  if constexpr (C::kIsFp8) arguments.side_job = {args.side_cast};
  launch_gemm<C>(cuda, arguments, arguments.scheduler.tiles());
}

}  // namespace octavo::sm90
