// The kernels before and after the backward pass of Hopper's attention. A block takes one head of one tile of queries.
//
// The first works out delta = sum(do * o), lays it beside the lse as the main kernel loads them, and clears the turns
// and the work counter. The later ones add up dk and dv where several blocks shared a group's heads, and either round
// the sums of dq or say where each token's are.
#include "cuda/sm90/attention/heads.cuh"
#include "cuda/sm90/attention/scores.cuh"

namespace octavo {
namespace sm90::attention {
namespace {

struct QueryTile {
  int sequence, head, first;
  Span span;

  static __device__ __forceinline__ QueryTile of(const TiledInputs& args, unsigned number) {
    const TileSlots slots = args.other_slots();
    const auto heads = static_cast<unsigned>(args.problem.heads);
    const auto slot = static_cast<int>(number / heads);
    const int b = slots.sequence_of(slot);
    return {b, static_cast<int>(number % heads), (slot - slots.first_of(b)) * slots.rows, slots.map.span(b)};
  }
  __device__ __forceinline__ bool exists() const { return first >= 0 && first < span.length; }
  __device__ __forceinline__ bool has(int query) const { return first + query < span.length; }
  __device__ __forceinline__ int64_t at(const HeadStrides& strides, int query) const {
    return strides.at(sequence, span.start + first + query, head);
  }
};

template <class T>
__global__ void __launch_bounds__(kConsumerThreads)
    open_backward_kernel(const __grid_constant__ OpenAttentionBackwardArgs args) {
  constexpr int kLanes = 8, kApart = kConsumerThreads / kLanes, kTogether = 2;  // of a query, and a thread's queries
  if (blockIdx.x == 0 && threadIdx.x == 0) *args.work_counter = 0;
  const AttentionProblem& p = args.problem;
  const QueryTile tile = QueryTile::of(args, blockIdx.x);
  if (!tile.exists()) return;
  const int queries = args.tiling.other_rows;
  float* statistics = args.buffers.statistics + int64_t{blockIdx.x} * 2 * queries;
  for (int first = threadIdx.x / kLanes; first < queries; first += kTogether * kApart) {
    float deltas[kTogether] = {}, lse[kTogether];
    int64_t starts[kTogether];
#pragma unroll
    for (int r = 0; r < kTogether; ++r) {
      const int query = tile.has(first + r * kApart) ? first + r * kApart : 0;
      starts[r] = tile.at(p.o, query);
      lse[r] = args.lse[tile.at(p.rows, query)];
    }
#pragma unroll 2
    for (int column = threadIdx.x % kLanes * kPack; column < p.v_size; column += kLanes * kPack) {
#pragma unroll
      for (int r = 0; r < kTogether; ++r) {
        const auto values = Pack<T>::load(static_cast<const T*>(args.o) + starts[r] + column);
        const auto gradients = Pack<T>::load(static_cast<const T*>(args.d_o) + starts[r] + column);
#pragma unroll
        for (int i = 0; i < kPack; ++i) deltas[r] = fmaf(values[i], gradients[i], deltas[r]);
      }
    }
#pragma unroll
    for (int r = 0; r < kTogether; ++r) {
      for (int lanes = 1; lanes < kLanes; lanes *= 2) deltas[r] += __shfl_xor_sync(kFullWarp, deltas[r], lanes);
      if (threadIdx.x % kLanes != 0) continue;
      const int query = first + r * kApart, place = QueryTileBuffers::place_of_statistic(query);
      // A query that sees no key, or lies past the end, gets probabilities of 0.
      const bool attends = tile.has(query) && lse[r] != -kInfinity;
      statistics[place] = attends ? lse[r] * (is_general(args.variant()) ? 1 : kLog2E) : kInfinity;
      statistics[queries + place] = tile.has(query) ? deltas[r] : 0;
    }
  }
  if (threadIdx.x < kDqRounds) args.buffers.turns[int64_t{blockIdx.x} * kDqRounds + threadIdx.x] = 0;
}

// A warp takes four queries by 64 columns at a time. The last tiles come first, since they may still be in the L2
// cache.
template <class T>
__global__ void __launch_bounds__(kConsumerThreads) round_dq_kernel(const __grid_constant__ RoundDqArgs args) {
  constexpr int kLanes = DqPiece::kSide / kPack, kQueriesAtOnce = kConsumerThreads / kLanes;
  const AttentionProblem& p = args.problem;
  const unsigned number = gridDim.x - 1 - blockIdx.x;
  const QueryTile tile = QueryTile::of(args, number);
  if (!tile.exists()) return;
  const bool written = args.turns[int64_t{number} * kDqRounds] != 0;
  const int pieces = args.tiling.other_rows * args.tiling.qk_size / DqPiece::kFloats;
#pragma unroll 2
  for (int index = 0; index < pieces; ++index) {
    const float* sums = args.dq_sums + (int64_t{number} * pieces + index) * DqPiece::kFloats;
    const DqPiece piece = DqPiece::of(index, args.tiling.other_rows);
    const int column = threadIdx.x % kLanes * kPack, first_row = threadIdx.x / kLanes;
    Pack<float> runs[DqPiece::kSide / kQueriesAtOnce];
#pragma unroll
    for (int i = 0; i < DqPiece::kSide / kQueriesAtOnce; ++i) {
      runs[i] = Pack<float>::load(sums + DqPiece::offset_in_piece(first_row + i * kQueriesAtOnce, column));
    }
#pragma unroll
    for (int i = 0; i < DqPiece::kSide / kQueriesAtOnce; ++i) {
      const int query = piece.first_query + first_row + i * kQueriesAtOnce, channel = piece.first_column + column;
      float values[kPack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] = written ? runs[i][j] * p.scale : 0;
      if (!tile.has(query) || channel >= p.qk_size) continue;
      Pack<T>::round(values).store(static_cast<T*>(args.dq) + tile.at(p.dq, query) + channel);
    }
  }
}

__global__ void __launch_bounds__(kConsumerThreads) place_tokens_kernel(const __grid_constant__ PlaceTokensArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kConsumerThreads + threadIdx.x;
  if (row < args.slots.map.tokens()) args.places[row] = args.of_row(row);
}

// A thread takes eight values of dk or, in the second row of blocks, of dv. Padding is summed too, and filled later.
template <class T>
__global__ void __launch_bounds__(kConsumerThreads) sum_partials_kernel(const __grid_constant__ SumPartialsArgs args) {
  const AttentionProblem& p = args.problem;
  const bool of_keys = blockIdx.y == 0;
  const int64_t size = of_keys ? p.qk_size : p.v_size, parts = args.work_heads() / p.groups;
  const int64_t index = (int64_t{blockIdx.x} * kConsumerThreads + threadIdx.x) * kPack;
  const int64_t row = index / size, column = index % size, token = row / p.groups;
  if (token >= args.key_map().tokens()) return;
  const T* from = static_cast<const T*>(of_keys ? args.partial_dk : args.partial_dv) + row * parts * size + column;
  float sums[kPack] = {};
  for (int64_t part = 0; part < parts; ++part) {
    const auto values = Pack<T>::load(from + part * size);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sums[i] += values[i];
  }
  const int64_t at = (of_keys ? p.dk : p.dv).at(token / p.keys, token % p.keys, row % p.groups) + column;
  Pack<T>::round(sums).store(static_cast<T*>(of_keys ? args.dk : args.dv) + at);
}

Launch block_per_tile(const TiledInputs& args) {
  return {blocks_for(args.other_slots().count() * args.problem.heads), kConsumerThreads};
}

}  // namespace
}  // namespace sm90::attention

void run(Cuda cuda, const OpenAttentionBackwardArgs& args) {
  using namespace sm90::attention;
  const bool half = args.problem.dtype == DType::kFloat16;
  launch(cuda, "attention_deltas", half ? open_backward_kernel<__half> : open_backward_kernel<__nv_bfloat16>,
         block_per_tile(args), args);
}

void run(Cuda cuda, const SumPartialsArgs& args) {
  using namespace sm90::attention;
  const AttentionProblem& p = args.problem;
  const int64_t packs = args.key_map().tokens() * p.groups * greater(p.qk_size, p.v_size) / kPack;
  launch(cuda, "attention_dk_dv",
         p.dtype == DType::kFloat16 ? sum_partials_kernel<__half> : sum_partials_kernel<__nv_bfloat16>,
         {{blocks_for(ceil_div(packs, kConsumerThreads)), 2}, kConsumerThreads}, args);
}

void run(Cuda cuda, const RoundDqArgs& args) {
  using namespace sm90::attention;
  const bool half = args.problem.dtype == DType::kFloat16;
  launch(cuda, "attention_dq", half ? round_dq_kernel<__half> : round_dq_kernel<__nv_bfloat16>, block_per_tile(args),
         args);
}

void run(Cuda cuda, const PlaceTokensArgs& args) {
  using namespace sm90::attention;
  launch(cuda, "place_tokens", place_tokens_kernel,
         {blocks_for(ceil_div(args.slots.map.tokens(), kConsumerThreads)), kConsumerThreads}, args);
}

}  // namespace octavo
