// The stages that the epilogues of dense, gated and grouped products are made of:
//
//   scale, add       on FP32 accumulators, in place
//   round            to 16-bit pairs
//   activate, cast   on those pairs, so that they give the bits of separate kernels that read d back
//   store            any of the three forms
//
// A consumer warp runs them together, on its 16 rows of a tile and on a subtile of 64 columns at a time, which leaves
// registers for what the stages load. An epilogue finds its rows, scales and addends, and calls the stages it needs.
#pragma once

#include "contracts/row_cast.h"
#include "cuda/common/cast.cuh"
#include "cuda/sm90/gemm/store_pipeline.cuh"
#include "formats/activation.h"

namespace octavo::sm90 {

inline constexpr int kSubtileColumns = 64;
inline constexpr int kPairsOfSubtile = 16;  // that one thread holds. Pair 2i + r is in its row r, 8i columns along.

// A thread's accumulators in one subtile.
struct Subtile {
  float* accumulators;
  int column;  // where it starts in the result
  int n;       // the result's columns, a multiple of 8

  // Number i of a tile.
  static __device__ __forceinline__ Subtile of(const Tile& tile, float* accumulators, int i, int n) {
    return {accumulators + 2 * kPairsOfSubtile * i, tile.b_rows[i / 2] + i % 2 * kSubtileColumns, n};
  }

  // Calls visit(r, start, first, second) for each pair. Four lanes hold the 8 columns from `start` on, which may lie
  // past the end. It is the same for the whole warp, so it takes no register of the thread's.
  template <class Visit>
  __device__ __forceinline__ void for_each_pair(const Visit& visit) const {
#pragma unroll
    for (int i = 0; i < kPairsOfSubtile; ++i)
      visit(i % 2, column + i / 2 * 8, accumulators[2 * i], accumulators[2 * i + 1]);
  }

  // Columns past the end read the last ones, and are never stored. With no branch, the loads are in flight together.
  template <class T>
  __device__ __forceinline__ float2 load_pair(const T* row, int start) const {
    const T* from = row + (min(start, n - 8) + thread_column());
    if constexpr (sizeof(T) == 4) {
      return *reinterpret_cast<const float2*>(from);
    } else {
      const uint32_t word = *reinterpret_cast<const uint32_t*>(from);
      return {Pack<T>::decode(word), Pack<T>::decode(word >> 16U)};
    }
  }
};

// A warp's rows of the result.
struct WarpRows {
  int first;
  int count;  // how many rows exist from there on, which may be more than the warp's 16

  __device__ __forceinline__ bool has(int r) const { return row_in_warp() + 8 * r < count; }
  // The thread's row r. Rows past the end read the last one, and are never stored.
  __device__ __forceinline__ int64_t row(int r) const { return first + min(row_in_warp() + 8 * r, count - 1); }
};

// The scales that come after the sum.
struct OuterScales {
  float of_rows[2];         // a's, for the thread's two rows
  float of_b;               // if b has just one
  const float* of_columns;  // or else these
};

// a's and b's are applied one after the other, since their product may underflow.
__device__ __forceinline__ void scale(const Subtile& subtile, const OuterScales& scales) {
  auto apply = [&](auto scales_of_b) {
    subtile.for_each_pair([&](int r, int start, float& first, float& second) {
      const float2 of_b = scales_of_b(start);
      first = first * scales.of_rows[r] * of_b.x;
      second = second * scales.of_rows[r] * of_b.y;
    });
  };
  if (scales.of_columns != nullptr) {
    apply([&](int start) { return subtile.load_pair(scales.of_columns, start); });
  } else {
    apply([&](int) { return float2{scales.of_b, scales.of_b}; });
  }
}

// Adds a matrix with the result's rows, `row_stride` values apart. A bias is one whose stride is 0.
template <class T>
__device__ __forceinline__ void add(const Subtile& subtile, const WarpRows& rows, const T* addend, int row_stride) {
  const T* own_rows[] = {addend + rows.row(0) * row_stride, addend + rows.row(1) * row_stride};
  subtile.for_each_pair([&](int r, int start, float& first, float& second) {
    const float2 pair = subtile.load_pair(own_rows[r], start);
    first += pair.x;
    second += pair.y;
  });
}

// A thread's pairs in one subtile, rounded to 16 bits.
using Pairs = uint32_t[kPairsOfSubtile];

template <class T>
__device__ __forceinline__ void round(const Subtile& subtile, Pairs& pairs) {
#pragma unroll
  for (int i = 0; i < kPairsOfSubtile; ++i) {
    pairs[i] = round_pair<T>(subtile.accumulators[2 * i], subtile.accumulators[2 * i + 1]);
  }
}

// result = f(gate) * linear. Rows past the end get zeros, since they are the padding of a cast.
template <class T, Curve kCurve>
__device__ __forceinline__ void activate_gated(const Activation& activation, const WarpRows& rows, const Pairs& gate,
                                               const Pairs& linear, Pairs& result) {
#pragma unroll
  for (int i = 0; i < kPairsOfSubtile; ++i) {
    auto value = [&](unsigned shift) {
      return activate<kCurve>(activation, Pack<T>::decode(gate[i] >> shift), Pack<T>::decode(linear[i] >> shift)).value;
    };
    const uint32_t pair = round_pair<T>(value(0), value(16));
    result[i] = rows.has(i % 2) ? pair : 0;
  }
}

// What a cast reads from memory. An epilogue loads it early, so that the stages in between hide the latency.
struct CastState {
  float known_scale, earlier_amax;

  static __device__ __forceinline__ CastState load(const RowCast& cast) {
    return {warp_uniform(cast.known != nullptr ? *cast.known : 0.0F), peek(cast.amax)};
  }
};

// Does what contracts/row_cast.h says for the 128 columns from `column` on, which are one block of each row. `codes` is
// the tensor map of cast.codes, which has `padded_rows`.
template <class T, class C>
__device__ __forceinline__ void cast_and_store(const RowCast& cast, const CastState& state, const Pairs (&block)[2],
                                               const WarpRows& rows, int column, int64_t padded_rows,
                                               const CUtensorMap& codes, StorePipeline<C>& stores) {
  if (cast.amax == nullptr && cast.codes == nullptr) return;
  auto pair = [&](int i) { return block[i / kPairsOfSubtile][i % kPairsOfSubtile]; };
  Amax<T> amaxes[2];
#pragma unroll
  for (int i = 0; i < 2 * kPairsOfSubtile; ++i) amaxes[i % 2].add(pair(i));

  float scales[] = {state.known_scale, state.known_scale};
  if (cast.block_scales != nullptr) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      // Four neighbouring lanes hold a row.
      scales[r] = cast.rule.scale_for(from_bits(lanes_max(amaxes[r].bits(), 1, 4)), cast.overflow_scale);
      const int64_t row = rows.first + row_in_warp() + 8 * r;
      if (threadIdx.x % 4 == 0) cast.block_scales[column / kTile * padded_rows + row] = 1 / scales[r];
    }
  }
  if (cast.codes != nullptr && (cast.known == nullptr || state.known_scale != 0)) {
    uint8_t* buffer = stores.acquire();
#pragma unroll
    for (int i = 0; i < 2 * kPairsOfSubtile; ++i) {
      const int r = i % 2, along = i / 2 * 8;  // in codes, which are bytes
      uint8_t* to = buffer + swizzled_offset(row_in_warp() + 8 * r, along / 16) + along % 16 + thread_column();
      *reinterpret_cast<uint16_t*>(to) =
          cast_pair<DType::kE4M3>(Pack<T>::decode(pair(i)), Pack<T>::decode(pair(i) >> 16U), scales[r]);
    }
    stores.commit(codes, {column, rows.first, 0});
  }
  if (cast.amax != nullptr) {
    amaxes[0].add(amaxes[1]);
    amaxes[0].fold_into(cast.amax, state.earlier_amax);
  }
}

// To a dense d, straight from the registers. Through for_each_pair() the compiler would split each store in two.
__device__ __forceinline__ void store_fp32(const Subtile& subtile, const WarpRows& rows, float* d) {
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    auto* to = reinterpret_cast<float2*>(d + rows.row(r) * subtile.n + subtile.column + thread_column());
    const int pairs = rows.has(r) ? (subtile.n - subtile.column) / 8 : 0;
#pragma unroll
    for (int i = 0; i < kPairsOfSubtile / 2; ++i) {
      const float* pair = subtile.accumulators + 2 * (2 * i + r);
      if (i < pairs) to[4 * i] = make_float2(pair[0], pair[1]);
    }
  }
}

// What a lane gives stmatrix or ldmatrix for the four pairs from number i on, in a store buffer.
__device__ __forceinline__ uint32_t address_of_pairs(const uint8_t* buffer, int i) {
  const unsigned lane = threadIdx.x % 32;
  return shared_address(buffer) + swizzled_offset(lane % 16, i / 2 + lane / 16);
}

// Puts a subtile into the warp's next store buffer, which the caller then commits.
template <class C>
__device__ __forceinline__ const uint8_t* fill_buffer(const Pairs& pairs, StorePipeline<C>& stores) {
  const uint8_t* buffer = stores.acquire();
#pragma unroll
  for (int i = 0; i < kPairsOfSubtile; i += 4) {
    stmatrix_x4(address_of_pairs(buffer, i), pairs[i], pairs[i + 1], pairs[i + 2], pairs[i + 3]);
  }
  return buffer;
}

// Adds what the warp has just written to a store buffer, which is then free again.
template <class T>
__device__ __forceinline__ void add_buffer(const Subtile& subtile, const uint8_t* buffer) {
  __syncwarp();
#pragma unroll
  for (int first = 0; first < kPairsOfSubtile; first += 4) {
    uint32_t pairs[4];
    ldmatrix_x4(address_of_pairs(buffer, first), pairs);
#pragma unroll
    for (int i = 0; i < 8; ++i) subtile.accumulators[2 * first + i] += Pack<T>::decode(pairs[i / 2] >> (i % 2 * 16));
  }
  __syncwarp();
}

// Adds a dense 16-bit matrix to a whole tile. With add(), each of a warp's loads would touch eight cache lines. Here
// eight lanes load a row, 16 bytes each, and a store buffer turns that into the accumulators' layout.
template <class T, class C>
__device__ __forceinline__ void add_staged(const Tile& tile, float* accumulators, const WarpRows& rows, const T* addend,
                                           int n, StorePipeline<C>& stores) {
  constexpr int kLoads = 4;
  const int piece = static_cast<int>(threadIdx.x % 8), top = static_cast<int>(threadIdx.x % 32 / 8);
  uint8_t* buffer = stores.acquire();
#pragma unroll
  for (int half = 0; half < C::kHalves; ++half) {
    auto subtile = [&](int i) { return Subtile::of(tile, accumulators, 2 * half + i, n); };
    uint4 pieces[2][kLoads];
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      // Places past the end read the last ones, and are never stored.
      const T* row = addend + int64_t{rows.first + min(top + 4 * load, rows.count - 1)} * n;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        pieces[i][load] = *reinterpret_cast<const uint4*>(row + min(subtile(i).column + 8 * piece, n - 8));
      }
    }
#pragma unroll
    for (int i = 0; i < 2; ++i) {
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        *reinterpret_cast<uint4*>(buffer + swizzled_offset(top + 4 * load, piece)) = pieces[i][load];
      }
      add_buffer<T>(subtile(i), buffer);
    }
  }
  stores.commit_nothing();
}

// By TMA, which drops what lies outside the tensor map. The map's box is one subtile.
template <class C>
__device__ __forceinline__ void store_16bit(const Pairs& pairs, const WarpRows& rows, int column,
                                            const CUtensorMap& map, StorePipeline<C>& stores) {
  fill_buffer(pairs, stores);
  stores.commit(map, {column, rows.first, 0});
}

// Likewise where the rows past `rows.count` are another tile's, so that TMA would overwrite them. d is dense [*, n].
template <class C>
__device__ __forceinline__ void store_16bit_ragged(const Pairs& pairs, const WarpRows& rows, int column, uint16_t* d,
                                                   int n, const CUtensorMap& map, CacheHint hint,
                                                   StorePipeline<C>& stores) {
  const uint8_t* buffer = fill_buffer(pairs, stores);
  if (rows.count >= kWarpRows) return stores.commit(map, {column, rows.first, 0}, hint);
  // Eight lanes copy a row, in pieces of 16 bytes.
  __syncwarp();
  const int piece = static_cast<int>(threadIdx.x % 8), top = static_cast<int>(threadIdx.x % 32 / 8);
  uint16_t* to = d + int64_t{rows.first + top} * n + column + piece * 8;
#pragma unroll
  for (int below = 0; below < kWarpRows; below += 4) {
    const uint4 values = *reinterpret_cast<const uint4*>(buffer + swizzled_offset(top + below, piece));
    if (top + below < rows.count && column + piece * 8 < n) *reinterpret_cast<uint4*>(to + int64_t{below} * n) = values;
  }
  stores.commit_nothing();
}

}  // namespace octavo::sm90
