// The order in which the Hopper GEMM visits the tiles of a dense product.
#pragma once

#include "cuda/sm90/gemm/main_loop.cuh"

namespace octavo::sm90 {

// Rasterizes bands of 16 tile rows column by column, so that the tiles in flight form a square whose operands share
// the L2 cache.
struct DenseTileScheduler {
  unsigned down, across;  // in tiles of a cluster
  unsigned band_height;   // likewise
  int cluster_rows, tile_columns;
  int second_half;  // how many of b's rows it starts after the first
  int k_blocks;

  // With `paired`, the halves of a tile are the same columns of the two halves of b.
  template <class C>
  static DenseTileScheduler of(int64_t m, int64_t n, int64_t k, bool paired = false) {
    const int cluster_rows = C::kCluster * kTile;
    return {.down = static_cast<unsigned>(ceil_div(m, cluster_rows)),
            .across = static_cast<unsigned>(ceil_div(n, C::kHalves * kTile)),
            .band_height = 16 / C::kCluster,
            .cluster_rows = cluster_rows,
            .tile_columns = paired ? kTile : C::kHalves * kTile,
            .second_half = paired ? static_cast<int>(n / 2) : kTile,
            .k_blocks = static_cast<int>(ceil_div(k, C::kBlockK))};
  }

  [[nodiscard]] int64_t tiles() const { return int64_t{down} * across; }

  __device__ __forceinline__ bool get_tile(unsigned index, unsigned rank, Tile& tile) const {
    if (index >= down * across) return false;
    const unsigned band = index / (band_height * across), top = band * band_height;
    const unsigned height = min(band_height, down - top);
    const unsigned in_band = index - top * across, step = in_band / height, row_in_band = in_band - step * height;
    // Every other band runs backwards, to start on the columns that are still cached.
    const int column = static_cast<int>(band % 2 == 0 ? step : across - 1 - step) * tile_columns;
    const int row = static_cast<int>((top + row_in_band) * cluster_rows + rank * kTile);
    tile = {.a_row = row, .b_rows = {column, column + second_half}, .k_blocks = k_blocks};
    return true;
  }
};

// The same, but the clusters take a last, odd row of tiles two columns at a time. Half of each would idle there
// otherwise, which can cost a whole wave.
struct OddRowTileScheduler {
  DenseTileScheduler even;  // of the rows that fill clusters
  unsigned odd_tiles;       // in tiles of a cluster

  template <class C>
  static OddRowTileScheduler of(int64_t m, int64_t n, int64_t k, bool paired) {
    DenseTileScheduler even = DenseTileScheduler::of<C>(m, n, k, paired);
    if (C::kCluster == 1 || ceil_div(m, kTile) % 2 == 0) return {even, 0};
    --even.down;
    return {even, (even.across + 1) / 2};
  }

  [[nodiscard]] int64_t tiles() const { return even.tiles() + odd_tiles; }

  __device__ __forceinline__ bool get_tile(unsigned index, unsigned rank, Tile& tile) const {
    if (even.get_tile(index, rank, tile)) return true;
    index -= even.down * even.across;
    // A block that is left over takes rows past the last, which are loaded as zeros and never stored.
    const unsigned place = 2 * index + rank;
    const int row = static_cast<int>(even.down) * even.cluster_rows + (place < even.across ? 0 : kTile);
    const int column = static_cast<int>(min(place, even.across - 1)) * even.tile_columns;
    tile = {
        .a_row = row, .b_rows = {column, column + even.second_half}, .k_blocks = even.k_blocks, .no_multicast = true};
    return index < odd_tiles;
  }
};

}  // namespace octavo::sm90
