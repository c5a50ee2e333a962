// A GEMM whose epilogue applies a gated activation and casts the result: f(d[:, j]) * d[:, n / 2 + j].
//
// The halves of a tile are the same 128 columns of the gate and of the linear part, so each thread holds both inputs of
// its activations, and a tile's results are one block of each row.
#include "cuda/sm90/gemm/dense.cuh"

namespace octavo {
namespace sm90 {
namespace {

using T = __nv_bfloat16;

struct GatedEpilogue {
  LinearEpilogue linear;
  CUtensorMap map;  // of the plain result or of the codes
  Activation activation;
  RowCast cast;
  bool stores_plain;

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned, Accumulators<C>& accumulators,
                                        StorePipeline<C>& stores) const {
    const WarpRows rows = linear.rows_of(tile);
    if (rows.count <= 0) return;
    linear.apply_scales<C>(tile, accumulators, rows);
    linear.add_bias_and_residual<T>(tile, accumulators, rows, stores);
    auto subtile = [&](int i) { return Subtile::of(tile, accumulators, i, linear.n); };
    Pairs d[4], results[2];
#pragma unroll
    for (int i = 0; i < 4; ++i) round<T>(subtile(i), d[i]);
    const CastState state = CastState::load(cast);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      if (linear.d != nullptr) {
        store_16bit(d[i], rows, subtile(i).column, linear.map, stores);
        store_16bit(d[2 + i], rows, subtile(2 + i).column, linear.map, stores);
      }
      activate_gated<T, Curve::kSwish>(activation, rows, d[i], d[2 + i], results[i]);
      if (stores_plain) store_16bit(results[i], rows, subtile(i).column, map, stores);
    }
    cast_and_store<T>(cast, state, results, rows, tile.b_rows[0], round_up(linear.m, kQuantizedPadding), map, stores);
  }
};

template <DType kOperands, Promotion kPromotion>
void launch_gated(Cuda cuda, const GatedGemmArgs& args) {
  const int64_t rows = args.problem.m, columns = args.problem.n / 2;
  GatedEpilogue epilogue{LinearEpilogue::of(args), {}, args.activation, args.cast, args.plain != nullptr};
  if (args.plain != nullptr) {
    epilogue.map = make_tensor_map({args.plain, DType::kBFloat16, rows, columns, columns}, kWarpRows);
  } else if (args.cast.codes != nullptr) {
    const int64_t padded_rows = round_up(rows, kQuantizedPadding);
    epilogue.map = make_tensor_map({args.cast.codes, DType::kE4M3, padded_rows, columns, columns}, kWarpRows);
  }
  launch_dense<Config<kOperands, kOperands, kPromotion>>(cuda, args, epilogue, true);
}

}  // namespace
}  // namespace sm90

bool has_gated_gemm(const GemmProblem& problem, const Activation& activation) {
  const GemmLayout &a = problem.a, &b = problem.b;
  const bool compiled = a.scheme ? a.dtype == DType::kE4M3 && (a.scheme != Scheme::kBlock || b.square) : !b.transposed;
  return has_hopper_gemm(problem) && compiled && problem.dtype == DType::kBFloat16 && problem.n % 256 == 0 &&
         activation.gated && activation.curve == Curve::kSwish;
}

void run(Cuda cuda, const GatedGemmArgs& args) {
  using sm90::launch_gated;
  using sm90::Promotion;
  if (!args.problem.a.scheme) return launch_gated<DType::kBFloat16, Promotion::kNone>(cuda, args);
  if (args.problem.b.square) return launch_gated<DType::kE4M3, Promotion::kSquares>(cuda, args);
  if (args.problem.fast_accumulation) return launch_gated<DType::kE4M3, Promotion::kNone>(cuda, args);
  launch_gated<DType::kE4M3, Promotion::kPlain>(cuda, args);
}

}  // namespace octavo
