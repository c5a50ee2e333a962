// The order in which the Hopper GEMM visits the tiles of a dense product.
#pragma once

#include "cuda/sm90/main_loop.cuh"

namespace octavo::sm90 {

// Walks bands of rows column by column, so that the tiles in flight form a square whose operands share the L2 cache.
struct DenseScheduler {
  unsigned down, across;  // in tiles of a cluster
  unsigned band;
  int cluster_rows, tile_columns;
  int second_half;  // how many of b's rows it starts after the first
  int stages;

  // With `paired`, the halves of a tile are the same columns of the two halves of b.
  template <class C>
  static DenseScheduler of(int64_t m, int64_t n, int64_t k, bool paired = false) {
    const int cluster_rows = C::kCluster * kTile;
    return {.down = static_cast<unsigned>(ceil_div(m, cluster_rows)),
            .across = static_cast<unsigned>(ceil_div(n, C::kHalves * kTile)),
            .band = 16 / C::kCluster,
            .cluster_rows = cluster_rows,
            .tile_columns = paired ? kTile : C::kHalves * kTile,
            .second_half = paired ? static_cast<int>(n / 2) : kTile,
            .stages = static_cast<int>(ceil_div(k, C::kDepth))};
  }

  [[nodiscard]] int64_t tiles() const { return int64_t{down} * across; }

  __device__ __forceinline__ bool find(unsigned index, unsigned rank, Tile& tile) const {
    if (index >= down * across) return false;
    const unsigned number = index / (band * across), top = number * band, height = min(band, down - top);
    const unsigned within = index - top * across, step = within / height;
    // Every other band runs backwards, to start on the columns that are still cached.
    const int column = static_cast<int>(number % 2 == 0 ? step : across - 1 - step) * tile_columns;
    const int row = static_cast<int>((top + within - step * height) * cluster_rows + rank * kTile);
    tile = {.a_row = row, .b_rows = {column, column + second_half}, .stages = stages};
    return true;
  }
};

}  // namespace octavo::sm90
