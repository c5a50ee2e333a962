// Groups of consecutive rows, whose sizes only the device knows.
//
// The operands of a grouped GEMM are padded: each group starts on a new tile of 128 rows, and zeros fill its last one.
// A table says what each tile holds. Rows after the last group are spare.
#pragma once

#include "contracts/tasks.h"
#include "formats/element.h"
#include "runtime/error.h"

namespace octavo {

inline constexpr int kGroupTile = 128;
// NaN in every floating-point type, however many values it holds.
inline constexpr uint32_t kNanWord = 0xFFFFFFFFU;

struct alignas(16) RowTile {
  int32_t group;
  int32_t first, rows;  // among the rows without padding; a tile with none is unused, as are all after it
  // A band is a run of one group's tiles that a GEMM walks together. This one has `above` before it, of `band` in all.
  int16_t above, band;
};

// Counts are bad if one is negative or they add up to more than the rows. The CPU then raises an error. A GPU cannot,
// so it leaves every group empty and sets `invalid`, by which later kernels write NaN for every result.
struct LayOutGroupsArgs {
  static constexpr int kBand = 16;
  int64_t tasks = 1;
  const void* counts;
  bool wide;  // int64 instead of int32
  int64_t groups, rows, capacity;
  RowTile* tiles;   // [capacity]
  int32_t* starts;  // [groups + 2]: each group's first tile, the number of tiles, and the first spare row
  int32_t* invalid;

  // Equal bands of about kBand tiles, in pairs. A short last one would read the whole weight again for little work.
  static OCTAVO_PORTABLE int band_for(int height) {
    return static_cast<int>(round_up(ceil_div(height, greater((height + kBand / 2) / kBand, 1)), 2));
  }

  [[nodiscard]] OCTAVO_PORTABLE int64_t count_of(int64_t group) const {
    return wide ? static_cast<const int64_t*>(counts)[group] : static_cast<const int32_t*>(counts)[group];
  }

  [[nodiscard]] OCTAVO_PORTABLE bool has_bad_counts(Team team) const {
    int64_t total = 0;
    for (int64_t group = team.lane; group < groups; group += Team::kSize) {
      const int64_t count = count_of(group);
      const bool fits = count >= 0 && count <= rows - total;
#ifndef __CUDA_ARCH__
      require(fits, "counts must not be negative, and must add up to at most the ", rows, " rows, got ", count,
              " for group ", group, " after ", total, " rows");
#endif
      total = fits ? total + count : rows + 1;  // which cannot overflow, as a sum of the counts might
    }
    return team.sum(total) > rows;
  }

  OCTAVO_PORTABLE void perform(int64_t /*task*/, Team team) const {
    const bool bad = has_bad_counts(team);
    int64_t all_rows = 0, all_tiles = 0;
    // All lanes take part in each round, since they scan together.
    for (int64_t group = team.lane; group - team.lane < groups; group += Team::kSize) {
      const int64_t count = group < groups && !bad ? count_of(group) : 0;
      const int64_t first = team.exclusive_scan(all_rows, count);
      const auto height = static_cast<int>(ceil_div(count, kGroupTile));
      const int64_t top = team.exclusive_scan(all_tiles, height);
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
    starts[groups + 1] = static_cast<int32_t>(all_rows);
    *invalid = bad ? 1 : 0;
  }
};

// Writes NaN to all rows of a dense matrix if `invalid` is set, and otherwise zeros to its spare rows.
struct FillRowsArgs {
  struct alignas(16) Piece {
    uint32_t words[4];
  };

  int64_t tasks;
  const int32_t* invalid;
  const int32_t* first_spare;  // or null if there are none
  int64_t rows, row_bytes;
  void* data;

  OCTAVO_PORTABLE void perform(int64_t task, Team team) const {
    const int64_t spare = first_spare != nullptr ? *first_spare : rows;
    const uint32_t word = *invalid != 0 ? kNanWord : 0;
    for (int64_t row = (*invalid != 0 ? 0 : spare) + task; row < rows; row += tasks) {
      uint8_t* const to = static_cast<uint8_t*>(data) + row * row_bytes;
      const int64_t pieces = reinterpret_cast<uintptr_t>(to) % 16 == 0 ? row_bytes / 16 : 0;
      for (int64_t i = team.lane; i < pieces; i += Team::kSize)
        reinterpret_cast<Piece*>(to)[i] = {word, word, word, word};
      for (int64_t i = 16 * pieces + team.lane; i < row_bytes; i += Team::kSize) to[i] = static_cast<uint8_t>(word);
    }
  }
};

// sums[group, column] = the sum of tile_sums[tile, column] over the group's tiles.
struct SumGroupsArgs {
  int64_t tasks, columns, stride;
  const int32_t* starts;
  const int32_t* invalid;
  const float* tile_sums;
  void* sums;
  DType dtype;

  OCTAVO_PORTABLE void perform(int64_t task) const {
    const int64_t group = task / columns, column = task % columns;
    float sum = *invalid != 0 ? NAN : 0;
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
