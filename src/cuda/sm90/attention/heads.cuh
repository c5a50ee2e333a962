// How tiles of heads enter Hopper's attention, go through wgmma, and leave it.
//
// In shared memory a tile is boxes of all its rows by 64 columns, one after the other.
#pragma once

#include <array>

#include "contracts/hopper_attention.h"
#include "cuda/sm90/arch/pipeline.cuh"
#include "cuda/sm90/arch/tensor_map.h"
#include "cuda/sm90/arch/wgmma.cuh"

namespace octavo::sm90::attention {

inline constexpr int kBoxColumns = 64, kRowBytes = 128;
inline constexpr int kConsumerWarps = 8, kConsumerThreads = 32 * kConsumerWarps, kThreads = kConsumerThreads + 128;

template <class T>
inline constexpr DType kDTypeOf = std::is_same_v<T, __half> ? DType::kFloat16 : DType::kBFloat16;

// A tensor map that gives zeros past the end of each sequence, although the lengths are known only on the device. So no
// NaN in padding or in another sequence is ever loaded.
//
// TMA checks each coordinate against its own axis. A sequence is therefore addressed as the last rows of an axis of
// kRows positions. One more axis, in steps of 16 bytes, adds the offset of the sequence's end. The last takes kRows
// positions off again: its stride is 2^34 bytes less a position, and kRows times 2^34 wraps round to 0. A map that
// simply started before the tensor would fault, since TMA touches its start for rows that are out of bounds.
struct HeadMap {
  static constexpr int kRows = 1 << 30;
  CUtensorMap map;
  int line_step, position_step;  // in 16 bytes

  static HeadMap of(const void* data, DType dtype, const HeadStrides& strides, const TokenMap& tokens, int64_t heads,
                    int64_t size, int box_rows) {
    // An axis of one may have any stride.
    auto stride_of = [](int64_t count, int64_t stride) { return count > 1 ? stride : kPack; };
    const int64_t position = stride_of(tokens.length, strides.position);
    const std::array axes{Axis{size, 1}, Axis{kRows, position}, Axis{heads, stride_of(heads, strides.head)},
                          Axis{INT32_MAX, kPack}, Axis{kRows + 1, (int64_t{1} << 34) / size_of(dtype) - position}};
    return {make_tensor_map(data, dtype, axes, box_rows),
            static_cast<int>(tokens.lines() > 1 ? strides.batch / kPack : 0), static_cast<int>(position / kPack)};
  }

  // The rows from `first` on, into a tile from its row `offset` on. They start at their column `left`.
  template <int kTileRows, int kSize>
  __device__ __forceinline__ void load(uint8_t (&tile)[kTileRows * kSize * 2], int line, Span span, int head, int first,
                                       uint32_t barrier, int offset = 0, int left = 0) const {
    const int4 at{kRows - span.length + first, head, line * line_step + (span.start + span.length) * position_step,
                  kRows};
#pragma unroll
    for (int box = 0; box < kSize / kBoxColumns; ++box) {
      tma_load(shared_address(tile) + (box * kTileRows + offset) * kRowBytes, map, left + box * kBoxColumns, at,
               barrier);
    }
  }

  // A tile of keys or values that may lie in pages. Those before the position `needed` may be another sequence's by
  // now.
  template <int kTileRows, int kSize>
  __device__ __forceinline__ void load(uint8_t (&tile)[kTileRows * kSize * 2], const Pages& pages, int needed,
                                       int sequence, Span span, int head, int first, uint32_t barrier) const {
    if (pages.table == nullptr) return load<kTileRows, kSize>(tile, sequence, span, head, first, barrier);
    int number = first / pages.size, row = first - number * pages.size;
#pragma unroll 1
    for (int offset = 0; offset < kTileRows; offset += pages.box_rows, row += pages.box_rows) {
      if (row == pages.size) ++number, row = 0;
      const int filled = min(span.length - number * pages.size, pages.size);
      const bool exists = filled > 0 && number * pages.size + filled > needed;
      const int page = exists ? __ldg(pages.table + int64_t{sequence} * pages.width + number) : 0;
      load<kTileRows, kSize>(tile, page, {0, exists ? filled : 0}, head, row, barrier, offset);
    }
  }
};

struct HeadMaps {
  HeadMap q, k, v;
  HeadMap bias;  // if it is staged: with a row for each query, and a column for each key

  static HeadMaps of(const TiledInputs& args) {
    const AttentionProblem& p = args.problem;
    const auto [owns_keys, qk_size, v_size, own_rows, other_rows] = args.tiling;
    const Pages& pages = args.pages;
    const TokenMap keys = pages.table != nullptr ? TokenMap{nullptr, pages.count, pages.size} : args.key_map();
    const int key_rows = pages.table != nullptr ? pages.box_rows : (owns_keys ? own_rows : other_rows);
    const int query_rows = owns_keys ? other_rows : own_rows;
    const HeadStrides bias{p.bias.batch, p.bias.query, p.bias.head};
    const int64_t bias_heads = bias.head != 0 ? p.heads : 1;
    return {HeadMap::of(args.q, p.dtype, p.q, args.query_map(), p.heads, p.qk_size, query_rows),
            HeadMap::of(args.k, p.dtype, p.k, keys, p.groups, p.qk_size, key_rows),
            HeadMap::of(args.v, p.dtype, p.v, keys, p.groups, p.v_size, key_rows),
            args.stages_bias ? HeadMap::of(args.bias, p.dtype, bias, args.query_map(), bias_heads, p.keys, query_rows)
                             : HeadMap{}};
  }
};

// A ring of tiles, which one producer thread fills and all consumer warps read.
template <int kStages, int kBytes>
struct Barriers {
  uint64_t full[kStages], empty[kStages];
  using State = PipelineState<kStages>;

  __device__ __forceinline__ void init() {
    for (int stage = 0; stage < kStages; ++stage) {
      mbarrier_init(shared_address(&full[stage]), 1);
      mbarrier_init(shared_address(&empty[stage]), kConsumerWarps * kArrivingLanes);
    }
  }

  __device__ __forceinline__ void wait_empty(State write) {
    mbarrier_wait(shared_address(&empty[write.stage]), write.phase ^ 1U);
  }
  // Publishes the producer's own writes, and gives the mbarrier for the stage's loads.
  __device__ __forceinline__ uint32_t expect(State write, uint32_t bytes = kBytes) {
    mbarrier_arrive_expect_tx(shared_address(&full[write.stage]), bytes);
    return shared_address(&full[write.stage]);
  }

  __device__ __forceinline__ void wait_full(State read) {
    mbarrier_wait(shared_address(&full[read.stage]), read.phase);
  }
  __device__ __forceinline__ void release(unsigned stage) {
    __syncwarp();
    if (threadIdx.x % 32 < kArrivingLanes) mbarrier_arrive(shared_address(&empty[stage]));
  }
};

// The ring of a bias's tiles. They go by their numbers in a block's stream, which spares registers for a pipeline
// state.
template <int kStages, int kQueries, int kKeys>
struct BiasRing {
  static constexpr int kBytes = 2 * kQueries * kKeys;
  uint8_t tiles[kStages][kBytes];
  Barriers<kStages, kBytes> barriers;

  static __device__ __forceinline__ PipelineState<kStages> state_of(unsigned number) {
    return {number % kStages, number / kStages % 2};
  }

  __device__ __forceinline__ void init() { barriers.init(); }

  __device__ __forceinline__ void load(unsigned number, const HeadMap& map, const AttentionProblem& p, int sequence,
                                       Span queries, int head, int first_query, int first_key) {
    barriers.wait_empty(state_of(number));
    map.load<kQueries, kKeys>(tiles[number % kStages], sequence, queries, p.bias.head != 0 ? head : 0, first_query,
                              barriers.expect(state_of(number)), 0, first_key);
  }

  // Gives the tile's address.
  __device__ __forceinline__ uint32_t wait_full(unsigned number) {
    barriers.wait_full(state_of(number));
    return shared_address(tiles[number % kStages]);
  }
  __device__ __forceinline__ void release(unsigned number) { barriers.release(number % kStages); }
};

// For the variants that stage none.
template <int kQueries, int kKeys>
struct BiasRing<0, kQueries, kKeys> {
  __device__ __forceinline__ void init() {}
  __device__ __forceinline__ uint32_t wait_full(unsigned /*number*/) { return 0; }
  __device__ __forceinline__ void release(unsigned /*number*/) {}
};

// A place in a tile of kRows, as a wgmma descriptor.
template <int kRows>
struct TilePlace {
  uint32_t descriptor;

  __device__ __forceinline__ TilePlace down(unsigned rows) const { return {descriptor + rows * (kRowBytes / 16)}; }
  // `columns` is a multiple of 16.
  __device__ __forceinline__ TilePlace across(unsigned columns) const {
    return {descriptor + columns / kBoxColumns * (kRows * kRowBytes / 16) + columns % kBoxColumns / 8};
  }
  // For a product across the columns: those after this place's box continue at `next`, and not in the box beside it.
  __device__ __forceinline__ TilePlace continued_at(TilePlace next) const {
    return {descriptor + ((next.descriptor - across(kBoxColumns).descriptor) << 16U)};
  }
};

// Descriptors belong in uniform registers. The compiler keeps them there only if the start of shared memory is a
// constant. It lies past the KiB that CUDA reserves, and the kernel stops if it finds it anywhere else.
class SharedOrigin {
 public:
  explicit __device__ SharedOrigin(const void* shared) : start_(static_cast<const uint8_t*>(shared)) {}

  __device__ __forceinline__ void check() const {
    if (smem_descriptor(shared_address(start_)) != smem_descriptor(kAddress)) __trap();
  }

  template <int kRows>
  __device__ __forceinline__ TilePlace<kRows> tile(const uint8_t* data) const {
    return {smem_descriptor(kAddress, kRows) + static_cast<uint32_t>(data - start_) / 16};
  }

 private:
  static constexpr uint32_t kAddress = 1024;
  const uint8_t* start_;
};

// Each of these starts one group of wgmma. The first gives d (+)= a * b^T over kDepth columns.
template <class T, int kDepth, int kCount, int kRowsOfA, int kRowsOfB>
__device__ __forceinline__ void start_dot_products(float (&d)[kCount], TilePlace<kRowsOfA> a, TilePlace<kRowsOfB> b,
                                                   bool accumulate = false) {
  wgmma_arrive();
#pragma unroll
  for (int k = 0; k < kDepth; k += 16) {
    wgmma<WgmmaTypes<kDTypeOf<T>, kDTypeOf<T>>>(d, a.across(k).descriptor, b.across(k).descriptor, accumulate || k > 0);
  }
  wgmma_commit();
}

// d (+)= weights * b with weights that were accumulators, one for each row of b.
template <class T, int kCount, int kPairs, int kRows>
__device__ __forceinline__ void start_weighted_rows(float (&d)[kCount], uint32_t (&weights)[kPairs], TilePlace<kRows> b,
                                                    bool accumulate) {
  wgmma_fence_operand(weights);
  wgmma_fence_operand(d);
  wgmma_arrive();
#pragma unroll
  for (int k = 0; k < 4 * kPairs; k += 16) {
    wgmma<WgmmaTypes<kDTypeOf<T>, kDTypeOf<T>, false, true>>(d, weights + k / 4, b.down(k).descriptor,
                                                             accumulate || k > 0);
  }
  wgmma_commit();
}

// The same with weights in shared memory, which may be stored transposed.
template <class T, bool kTransposed, int kCount, int kRowsOfWeights, int kRows>
__device__ __forceinline__ void start_weighted_rows(float (&d)[kCount], TilePlace<kRowsOfWeights> weights,
                                                    TilePlace<kRows> b, bool accumulate) {
  wgmma_arrive();
#pragma unroll
  for (int k = 0; k < kRows; k += 16) {
    const uint32_t a = (kTransposed ? weights.down(k) : weights.across(k)).descriptor;
    wgmma<WgmmaTypes<kDTypeOf<T>, kDTypeOf<T>, kTransposed, true>>(d, a, b.down(k).descriptor, accumulate || k > 0);
  }
  wgmma_commit();
}

template <class T, int kCount>
__device__ __forceinline__ void round_pairs(const float (&values)[kCount], uint32_t (&pairs)[kCount / 2]) {
#pragma unroll
  for (int i = 0; i < kCount / 2; ++i) pairs[i] = round_pair<T>(values[2 * i], values[2 * i + 1]);
}

// Calls body.operator()<kVariant>().
template <bool kCanStageBias, class Body>
void with_variant(ScoreVariant variant, const Body& body) {
  if constexpr (kCanStageBias) {
    if (variant == ScoreVariant::kStagedBias) return body.template operator()<ScoreVariant::kStagedBias>();
  }
  if (variant == ScoreVariant::kPlain) return body.template operator()<ScoreVariant::kPlain>();
  if (variant == ScoreVariant::kDropout) return body.template operator()<ScoreVariant::kDropout>();
  body.template operator()<ScoreVariant::kGeneral>();
}

// The thread's first row among its warpgroup's 64.
__device__ __forceinline__ int row_in_warpgroup() {
  return static_cast<int>(threadIdx.x / 32 % 4) * kWarpRows + row_in_warp();
}

// Stores the thread's row r of accumulators, times `factor`, to the first `columns` of `row`. The four lanes of a row
// trade pairs until each has eight neighbouring values.
template <class T, int kCount>
__device__ __forceinline__ void store_row(const float (&accumulators)[kCount], int r, float factor, T* row,
                                          int columns) {
  const unsigned lane = threadIdx.x % 4;
  auto trade = [&](uint32_t& low, uint32_t& high, unsigned bit) {
    const bool upper = (lane & bit) != 0;
    const uint32_t received = __shfl_xor_sync(kFullWarp, upper ? low : high, bit);
    low = upper ? received : low;
    high = upper ? high : received;
  };
#pragma unroll
  for (int first = 0; first < 2 * kCount; first += 32) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* pair = accumulators + first / 2 + 4 * i + 2 * r;
      pairs[i] = round_pair<T>(pair[0] * factor, pair[1] * factor);
    }
    trade(pairs[0], pairs[1], 1);
    trade(pairs[2], pairs[3], 1);
    trade(pairs[0], pairs[2], 2);
    trade(pairs[1], pairs[3], 2);
    const int column = first + static_cast<int>(lane) * kPack;
    // The compiler would split a plain store into four.
    if (column < columns) __stwb(reinterpret_cast<uint4*>(row + column), {pairs[0], pairs[1], pairs[2], pairs[3]});
  }
}

}  // namespace octavo::sm90::attention
