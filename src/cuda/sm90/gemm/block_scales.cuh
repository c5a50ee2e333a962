// How block scales get from global memory to the consumers of the Hopper GEMM.
#pragma once

#include "cuda/sm90/gemm/config.cuh"

namespace octavo::sm90 {

// The scale of a row's K block is at k_block * stride + row within its matrix, and a square's at row / 128 * stride +
// k_block. They are loaded 16 bytes at a time, so both strides, `rows` and the rows where tiles start must be multiples
// of 4.
struct BlockScales {
  const float* data;
  int64_t matrix_stride, stride;
  int rows;
};

// The producer's loads of one tile's scales: one for a, and one for each half of b. Scales past the last row are not
// loaded, and what shared memory holds there reaches no result that is stored.
//
// Each of the producer's instructions holds up two consumer warps, so the addresses move on by one addition.
template <class C>
class ScaleLoads {
 public:
  __device__ __forceinline__ ScaleLoads(const BlockScales& of_a, const BlockScales& of_b, const Tile& tile)
      : a_stride_(of_a.stride), b_stride_(kSquares ? SquareRing::kBlocksOfSlot : of_b.stride) {
    const int k_block = tile.k_start / kRowBytes;
#pragma unroll
    for (int i = 0; C::kBlockScaled && i < kLoads; ++i) {
      const BlockScales& scales = i == 0 ? of_a : of_b;
      const int row = i == 0 ? tile.a_row : tile.b_rows[i - 1];
      const bool is_square = kSquares && i > 0;
      const int slot_start = k_block & -int{SquareRing::kBlocksOfSlot};
      from_[i] = scales.data + (i == 0 ? tile.a_matrix : tile.b_matrix) * scales.matrix_stride +
                 (is_square ? row / kTile * scales.stride + slot_start : k_block * scales.stride + row);
      bytes_[i] = 4 * max(min(scales.rows - row, is_square ? int{SquareRing::kBlocksOfSlot} : kTile), 0);
    }
  }

  // What a stage's full mbarrier must expect of them.
  __device__ __forceinline__ uint32_t bytes(bool starts_slot) const {
    if constexpr (!C::kBlockScaled) return 0;
    return bytes_[0] + (starts_slot || !kSquares ? bytes_[1] + (C::kHalves == 2 ? bytes_[kLoads - 1] : 0) : 0);
  }

  // Starts to load those of the tile's next K block. `slot` is the latest of the SquareRing.
  __device__ __forceinline__ void start(typename C::SharedStorage& shared, unsigned stage, bool starts_slot,
                                        unsigned& slot) {
    if constexpr (C::kBlockScaled) {
      const uint32_t full = shared_address(&shared.full[stage]);
      auto load = [&](int i, const float* to, int64_t stride) {
        if (bytes_[i] > 0) tma_load_bulk(shared_address(to), from_[i], bytes_[i], full);
        from_[i] += stride;
      };
      load(0, shared.scales[stage], a_stride_);
      if (kSquares && !starts_slot) return;
      slot = (slot + 1) % SquareRing::kSlots;
#pragma unroll
      for (int i = 1; i < kLoads; ++i) {
        load(i, kSquares ? shared.squares.scales[slot][i - 1] : shared.scales[stage] + i * kTile, b_stride_);
      }
    }
  }

 private:
  static constexpr int kLoads = 1 + C::kHalves;
  static constexpr bool kSquares = C::kPromotion == Promotion::kSquares;

  const int64_t a_stride_, b_stride_;
  const float* from_[kLoads];
  uint32_t bytes_[kLoads];
};

// The scales of a thread's columns in one half of a tile. There are no registers for all 32, so the first pairs are
// read from shared memory while wgmma runs, and the rest as those are used up.
template <bool kPresent>
class ColumnScales {
 public:
  __device__ __forceinline__ ColumnScales(uint32_t of_stage, int half) : address_(of_stage + 4 * half * kTile) {
#pragma unroll
    for (int pair = 0; kPresent && pair < kPrefetched; ++pair) read(pair);
  }

  // That of accumulator number i. Call it for each i in turn.
  __device__ __forceinline__ float next(int i) {
    if (i % 4 == 0 && i / 4 + kPrefetched < kPairs) read(i / 4 + kPrefetched);
    return i % 2 == 0 ? pairs_[i / 4].x : pairs_[i / 4].y;
  }

 private:
  static constexpr int kPairs = 16, kPrefetched = 6;

  __device__ __forceinline__ void read(int pair) { pairs_[pair] = load_shared_pair(address_ + 32 * pair); }

  uint32_t address_;
  float2 pairs_[kPairs];
};

}  // namespace octavo::sm90
