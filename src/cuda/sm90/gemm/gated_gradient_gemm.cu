// A GEMM whose result dy is the gradient of f(x[:, j]) * x[:, n + j], and whose epilogue gives that of x instead, with
// the activation's value once more. dy never reaches memory.
//
// The epilogue goes through the subtiles in a loop that is not unrolled, since its body is long. Fetching x into the L2
// cache during the main loop made it slower.
#include "cuda/sm90/gemm/dense.cuh"
#include "cuda/sm90/gemm/patch_stages.cuh"

namespace octavo {
namespace sm90 {
namespace {

template <bool kSilu>
struct GatedGradientEpilogue {
  using Gradient = GatedGradient<kSilu>;
  static constexpr int kParts = Gradient::kParts;  // the first two go side by side into the first sink

  // Loaded for each tile, these would be three trips to the L2 cache in a row.
  struct Scales {
    float of_a, of_b, of_sinks[2];
  };

  ProduceArgs results;
  const float* a_scale;
  const float* b_scale;
  int m, n;

  __device__ __forceinline__ bool is_needless() const { return results.measure && results.sinks[0].source.is_known(); }

  __device__ __forceinline__ Scales prepare() const {
    Scales scales{warp_uniform(*a_scale), warp_uniform(*b_scale)};
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      scales.of_sinks[i] = warp_uniform(results.sinks[i].source.get());
      if (blockIdx.x == 0 && threadIdx.x == 0) results.sinks[i].publish(scales.of_sinks[i]);
    }
    return scales;
  }

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned, Accumulators<C>& accumulators,
                                        StorePipeline<C>& stores, const Scales& scales) const {
    static_assert(2 * C::kHalves == Gradient::kSubtiles);
    const TileRows rows{warp_uniform(tile.a_row), m, static_cast<int>(round_up(m, kQuantizedPadding))};
    const int left = warp_uniform(tile.b_rows[0]);
    if (rows.top >= m) return;
    Gradient gradient(results, rows, left);
    const float earlier_amax = peek(results.sinks[0].amax);
    Rows dy[Gradient::kSubtiles];
#pragma unroll
    for (int i = 0; i < Gradient::kSubtiles; ++i) {
      const Subtile subtile = Subtile::of(tile, accumulators, i, n);
      Pairs pairs;
      scale(subtile, {{scales.of_a, scales.of_a}, scales.of_b, nullptr});
      round<__nv_bfloat16>(subtile, pairs);
      to_patch(pairs, stores, dy[i]);
    }
    consumers_sync();
    Amax<__nv_bfloat16> amax;
#pragma unroll 1
    for (int column = left; column < gradient.end(); column += kSubtileColumns) {
      Rows parts[kParts];
      gradient.next(rows, column, dy[0], parts);
      store_parts(parts, rows, column, scales, amax, stores.template of_all_warps<ColumnLines[kParts]>());
#pragma unroll
      for (int i = kPatchRows; i < Gradient::kSubtiles * kPatchRows; ++i) {
        dy[i / kPatchRows - 1][i % kPatchRows] = dy[i / kPatchRows][i % kPatchRows];
      }
    }
    if (results.sinks[0].amax != nullptr) amax.fold_into(results.sinks[0].amax, earlier_amax);
  }

  __device__ __forceinline__ void store_parts(Rows (&parts)[kParts], const TileRows& rows, int column,
                                              const Scales& scales, Amax<__nv_bfloat16>& amax,
                                              ColumnLines (&lines)[kParts]) const {
    auto column_of = [&](int part) { return part % 2 * n + column; };
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      const Sink& sink = results.sinks[part / 2];
#pragma unroll
      for (int i = 0; part < 2 && i < kPatchRows; ++i) amax.add(largest(parts[part][i]));
      if (sink.plain != nullptr) store_plain(parts[part], rows, column_of(part), sink.columns, sink.plain);
      if (!sink.casts()) continue;
      PatchCodes codes;
      turn_infinities_to_nan(parts[part]);
      if (sink.format == DType::kE4M3) {
        cast_rows<DType::kE4M3>(parts[part], scales.of_sinks[part / 2], codes);
      } else {
        cast_rows<DType::kE5M2>(parts[part], scales.of_sinks[part / 2], codes);
      }
      if (sink.rowwise != nullptr) store_rowwise(codes, rows, column_of(part), sink.columns, sink.rowwise);
      if (sink.columnwise != nullptr) lines[part].gather(codes);
    }
    consumers_sync();
#pragma unroll
    for (int part = 0; part < kParts; ++part) {
      uint8_t* columnwise = results.sinks[part / 2].columnwise;
      if (columnwise != nullptr) lines[part].store(rows, column_of(part), columnwise);
    }
    consumers_sync();
  }
};

template <DType kGradient, bool kSilu>
void launch_for_curve(Cuda cuda, const GatedGradientGemmArgs& args) {
  const GatedGradientEpilogue<kSilu> epilogue{args.results, static_cast<const float*>(args.a_scale),
                                              static_cast<const float*>(args.b_scale), static_cast<int>(args.problem.m),
                                              static_cast<int>(args.problem.n)};
  launch_dense<Config<kGradient, DType::kE4M3, Promotion::kPlain>>(cuda, args, epilogue);
}

template <DType kGradient>
void launch_gated_gradient(Cuda cuda, const GatedGradientGemmArgs& args) {
  const Activation& swish = args.results.activation;
  if (swish.alpha == 1 && swish.beta == 0) return launch_for_curve<kGradient, true>(cuda, args);
  launch_for_curve<kGradient, false>(cuda, args);
}

}  // namespace
}  // namespace sm90

bool has_gated_gradient_gemm(const GemmProblem& problem, const Activation& activation) {
  return has_hopper_gemm(problem) && problem.a.scheme == Scheme::kTensor && problem.dtype == DType::kBFloat16 &&
         !problem.has_bias && !problem.has_residual && problem.n % sm90::kSubtileColumns == 0 && problem.n <= 1 << 29 &&
         activation.gated && activation.curve == Curve::kSwish;
}

void run(Cuda cuda, const GatedGradientGemmArgs& args) {
  if (args.problem.a.dtype == DType::kE5M2) return sm90::launch_gated_gradient<DType::kE5M2>(cuda, args);
  sm90::launch_gated_gradient<DType::kE4M3>(cuda, args);
}

}  // namespace octavo
