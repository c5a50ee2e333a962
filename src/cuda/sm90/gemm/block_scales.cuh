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
template <class C>
class ScaleLoads {
 public:
  __device__ __forceinline__ ScaleLoads(const BlockScales& of_a, const BlockScales& of_b, const Tile& tile)
      : a_stride_(of_a.stride), b_stride_(of_b.stride) {
#pragma unroll
    for (int i = 0; C::kBlockScaled && i < kLoads; ++i) {
      const BlockScales& scales = i == 0 ? of_a : of_b;
      const int row = i == 0 ? tile.a_row : tile.b_rows[i - 1];
      from_[i] = scales.data + (i == 0 ? tile.a_matrix : tile.b_matrix) * scales.matrix_stride +
                 (is_square(i) ? row / kTile * scales.stride : row);
      bytes_[i] = 4 * max(min(scales.rows - row, is_square(i) ? int{SquareRing::kBlocksOfSlot} : kTile), 0);
    }
  }

  // Makes the stage's full mbarrier expect its operands and its scales, and starts to load the scales. `slot` is the
  // latest of the SquareRing.
  __device__ __forceinline__ void start(typename C::SharedStorage& shared, unsigned stage, int k_block,
                                        bool starts_tile, unsigned& slot) const {
    const uint32_t full = shared_address(&shared.full[stage]);
    const bool starts_slot = SquareRing::starts_slot(k_block, starts_tile);
    auto bytes = [&](int i) { return C::kBlockScaled && (starts_slot || !is_square(i)) ? bytes_[i] : 0; };
    uint32_t total = C::kStageBytes;
#pragma unroll
    for (int i = 0; i < kLoads; ++i) total += bytes(i);
    mbarrier_arrive_expect_tx(full, total);
    if (starts_slot) slot = (slot + 1) % SquareRing::kSlots;
#pragma unroll
    for (int i = 0; C::kBlockScaled && i < kLoads; ++i) {
      const int64_t offset =
          is_square(i) ? k_block & -int{SquareRing::kBlocksOfSlot} : k_block * (i == 0 ? a_stride_ : b_stride_);
      const float* to = is_square(i) ? shared.squares.scales[slot][i - 1] : shared.scales[stage] + i * kTile;
      if (bytes(i) > 0) tma_load_bulk(shared_address(to), from_[i] + offset, bytes(i), full);
    }
  }

 private:
  static constexpr int kLoads = 1 + C::kHalves;

  static __device__ __forceinline__ bool is_square(int load) {
    return C::kPromotion == Promotion::kSquares && load > 0;
  }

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
