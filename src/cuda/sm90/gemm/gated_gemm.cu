// A GEMM whose epilogue applies a gated activation and casts the result: f(d[:, j]) * d[:, n / 2 + j].
//
// The halves of a tile are the same 128 columns of the gate and of the linear part, so each thread holds both numbers
// of its pairs, and four lanes hold one block of a row. Both are rounded to BF16 first, as if read back from d.
#include "cuda/cast.cuh"
#include "cuda/sm90/dense.cuh"

namespace octavo {
namespace sm90 {
namespace {

using T = __nv_bfloat16;

// Word 2i + r of these has a thread's pair number i of row r.
using Words = uint32_t[16];

struct GatedEpilogue {
  LinearEpilogue hidden;
  CUtensorMap map;  // of the plain result or of the codes
  Activation activation;
  RowCast cast;
  bool plain;

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned, Sums<C>& sums, Chunks<C>& chunks) const {
    const int top = tile.a_row + uniform(warp_row());
    if (top >= hidden.m) return;
    hidden.scale<C>(tile, sums);
    hidden.add<C, T>(tile, sums);
    Words rounded[4], results[2];
#pragma unroll
    for (int chunk = 0; chunk < 4; ++chunk) round_chunk<T>(sums + 32 * chunk, rounded[chunk]);
    const float known = uniform(cast.known != nullptr ? *cast.known : 0.0F), seen = peek(cast.amax);
#pragma unroll
    for (int side = 0; side < 2; ++side) {
      const Words &gate = rounded[side], &linear = rounded[2 + side];
      if (hidden.d != nullptr) {
        send_chunk(chunks, gate, hidden.map, {tile.b_rows[0] + 64 * side, top, 0});
        send_chunk(chunks, linear, hidden.map, {tile.b_rows[1] + 64 * side, top, 0});
      }
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        auto value = [&](unsigned shift) {
          const float a = Pack<T>::decode(gate[i] >> shift), b = Pack<T>::decode(linear[i] >> shift);
          return activate<Curve::kSwish>(activation, a, b).value;
        };
        const uint32_t word = round_pair<T>(value(0), value(16));
        results[side][i] = tile.a_row + own_row() + 8 * (i % 2) < hidden.m ? word : 0;
      }
      if (plain) send_chunk(chunks, results[side], map, {tile.b_rows[0] + 64 * side, top, 0});
    }
    if (cast.amax == nullptr && cast.codes == nullptr) return;

    Amax<T> amaxes[2];
#pragma unroll
    for (int i = 0; i < 32; ++i) amaxes[i % 2].add(results[i / 16][i % 16]);
    float scales[] = {known, known};
    if (cast.block_scales != nullptr) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
        scales[r] = cast.rule.scale_for(from_bits(lanes_max(amaxes[r].bits(), 1, 4)), cast.overflow_scale);
        const int64_t block = tile.b_rows[0] / kTile, row = tile.a_row + own_row() + 8 * r;
        if (threadIdx.x % 4 == 0)
          cast.block_scales[block * round_up(hidden.m, kQuantizedPadding) + row] = 1 / scales[r];
      }
    }
    if (cast.codes != nullptr && (cast.known == nullptr || known != 0)) {
      uint8_t* chunk = chunks.take();
#pragma unroll
      for (int i = 0; i < 32; ++i) {
        const uint32_t word = results[i / 16][i % 16];
        uint8_t* to = chunk + Chunks<C>::offset(threadIdx.x % 32 / 4 + i % 2 * 8, i / 4) + i / 2 % 2 * 8 + own_column();
        *reinterpret_cast<uint16_t*>(to) =
            cast_pair<DType::kE4M3>(Pack<T>::decode(word), Pack<T>::decode(word >> 16U), scales[i % 2]);
      }
      chunks.send(map, {tile.b_rows[0], top, 0});
    }
    if (cast.amax != nullptr) {
      amaxes[0].add(amaxes[1]);
      amaxes[0].fold_into(cast.amax, seen);
    }
  }
};

template <DType kOperands, Promotion kPromotion>
void launch_gated(Cuda cuda, const GatedGemmArgs& args) {
  const int64_t rows = args.problem.m, columns = args.problem.n / 2;
  GatedEpilogue epilogue{linear_epilogue(args), {}, args.activation, args.cast, args.plain != nullptr};
  if (args.plain != nullptr) {
    epilogue.map = map_boxes({args.plain, DType::kBFloat16, rows, columns, columns}, 16);
  } else if (args.cast.codes != nullptr) {
    epilogue.map = map_boxes({args.cast.codes, DType::kE4M3, round_up(rows, kQuantizedPadding), columns, columns}, 16);
  }
  launch_dense<Config<kOperands, kOperands, kPromotion, 2>>(cuda, args, epilogue, true);
}

}  // namespace
}  // namespace sm90

bool has_gated_gemm(const GemmProblem& problem, const Activation& activation) {
  const GemmLayout &a = problem.a, &b = problem.b;
  const bool compiled = a.scheme ? a.dtype == DType::kE4M3 && (b.square || problem.fast_accumulation) : !b.transposed;
  return has_hopper_gemm(problem) && compiled && problem.dtype == DType::kBFloat16 && problem.n % 256 == 0 &&
         activation.gated && activation.curve == Curve::kSwish;
}

void run(Cuda cuda, const GatedGemmArgs& args) {
  using sm90::Promotion;
  if (!args.problem.a.scheme) return sm90::launch_gated<DType::kBFloat16, Promotion::kNone>(cuda, args);
  if (args.problem.b.square) return sm90::launch_gated<DType::kE4M3, Promotion::kSquares>(cuda, args);
  sm90::launch_gated<DType::kE4M3, Promotion::kNone>(cuda, args);
}

}  // namespace octavo
