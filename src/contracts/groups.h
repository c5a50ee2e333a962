// Groups of consecutive rows, whose sizes only the device knows.
//
// The operands of a grouped GEMM are padded: each group starts on a new tile of 128 rows, and zeros fill its last one.
// A table says what each tile holds. Rows after the last group are spare.
#pragma once

#include "formats/element.h"
#include "kernels/tasks.h"
#include "runtime/error.h"

namespace octavo {

inline constexpr int kGroupTile = 128;

struct alignas(16) RowTile {
  int32_t group;
  int32_t first, rows;  // among the rows without padding; a tile with none is unused, as are all after it
  // A band is a run of one group's tiles that a GEMM walks together.
  int16_t above, band;
};

// A GPU cannot raise an error, so it takes a negative count as 0 and stops at the last row.
struct LayOutGroupsArgs {
  static constexpr int kBand = 16;
  int64_t tasks = 1;
  const void* counts;
  bool wide;  // int64 instead of int32
  int64_t groups, rows, capacity;
  RowTile* tiles;   // [capacity]
  int32_t* starts;  // [groups + 2]: each group's first tile, the number of tiles, and the first spare row

  // Equal bands of about kBand tiles, in pairs. A short last one would read the whole weight again for little work.
  static OCTAVO_PORTABLE int band_for(int height) {
    return static_cast<int>(round_up(ceil_div(height, greater((height + kBand / 2) / kBand, 1)), 2));
  }

  OCTAVO_PORTABLE void perform(int64_t /*task*/, Team team) const {
    int64_t all_rows = 0, all_tiles = 0;
    for (int64_t group = team.lane; group - team.lane < groups; group += Team::kSize) {
      int64_t given = 0;
      if (group < groups) {
        given = wide ? static_cast<const int64_t*>(counts)[group] : static_cast<const int32_t*>(counts)[group];
      }
#ifndef __CUDA_ARCH__
      require(given >= 0 && given <= rows - all_rows, "counts must not be negative, and must add up to at most the ",
              rows, " rows, got ", given, " for group ", group, " after ", all_rows, " rows");
#endif
      given = lesser(greater<int64_t>(given, 0), rows);
      const int64_t first = lesser(team.take_turn(all_rows, given), rows), count = lesser(given, rows - first);
      const auto height = static_cast<int>(ceil_div(count, kGroupTile));
      const int64_t top = team.take_turn(all_tiles, height);
      if (group < groups) starts[group] = static_cast<int32_t>(top);
      const int band = band_for(height);
      for (int i = 0; i < height; ++i) {
        tiles[top + i] = {static_cast<int32_t>(group), static_cast<int32_t>(first) + i * kGroupTile,
                          lesser(static_cast<int32_t>(count) - i * kGroupTile, kGroupTile),
                          static_cast<int16_t>(i % band), static_cast<int16_t>(lesser(height - i / band * band, band))};
      }
    }
    for (int64_t tile = all_tiles + team.lane; tile < capacity; tile += Team::kSize) tiles[tile] = {};
    if (team.lane > 0) return;
    starts[groups] = static_cast<int32_t>(all_tiles);
    starts[groups + 1] = static_cast<int32_t>(lesser(all_rows, rows));
  }
};

// Writes zeros to the spare rows of a dense matrix.
struct ClearSpareArgs {
  struct alignas(16) Zeros {
    uint64_t words[2];
  };

  int64_t tasks;
  const int32_t* first;
  int64_t rows, row_bytes;
  void* data;

  OCTAVO_PORTABLE void perform(int64_t task, Team team) const {
    for (int64_t row = *first + task; row < rows; row += tasks) {
      char* const to = static_cast<char*>(data) + row * row_bytes;
      const int64_t wide = reinterpret_cast<uintptr_t>(to) % 16 == 0 ? row_bytes / 16 : 0;
      for (int64_t i = team.lane; i < wide; i += Team::kSize) reinterpret_cast<Zeros*>(to)[i] = {};
      for (int64_t i = 16 * wide + team.lane; i < row_bytes; i += Team::kSize) to[i] = 0;
    }
  }
};

// sums[group, column] = the sum of tile_sums[tile, column] over the group's tiles.
struct SumGroupsArgs {
  int64_t tasks, columns, stride;
  const int32_t* starts;
  const float* tile_sums;
  void* sums;
  DType dtype;

  OCTAVO_PORTABLE void perform(int64_t task) const {
    const int64_t group = task / columns, column = task % columns;
    float sum = 0;
    for (int64_t tile = starts[group]; tile < starts[group + 1]; ++tile) sum += tile_sums[tile * stride + column];
    store_element(dtype, sums, task, sum);
  }
};

// Puts the addresses of separate matrices where a later kernel can look them up.
struct ListAddressesArgs {
  static constexpr int kMost = 256;
  int64_t tasks;
  const void** list;
  const void* addresses[kMost];

  OCTAVO_PORTABLE void perform(int64_t task) const { list[task] = addresses[task]; }
};

}  // namespace octavo
