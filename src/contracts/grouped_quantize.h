// Pads a producer's rows by group and quantizes them, with scales that no two groups share.
//
// The result is one matrix of all groups' tokens, or a matrix for each group's weight. Both axes are padded with zeros
// to whole tiles. A line is a row of a tile in the row-wise copy, or a column of it in the column-wise one. It has a
// single scale under each scheme that this kernel takes: kTensor, kRow and kBlock. INT8's lines are rotated first,
// which only the CPU does.
//
// The CPU takes Producer::kCopy alone, and so does CUDA for FP32. An activation must be whole packs of 8 wide, and the
// halves of a gated one's gradient whole tiles.
#pragma once

#include "contracts/groups.h"
#include "contracts/produce.h"

namespace octavo {

// Where the scale is for a row of a copy and a block of 128 along it. What a scale spans has stride 0.
struct ScaleStrides {
  int64_t group = 0, block = 0, row = 0;
  bool square = false;  // `row` is the stride of 128 rows

  [[nodiscard]] OCTAVO_PORTABLE int64_t index(int64_t in_group, int64_t in_row, int64_t in_block) const {
    return in_group * group + (square ? in_row / kGroupTile : in_row) * row + in_block * block;
  }
};

struct GroupedCopy {
  uint8_t* codes;  // null if the copy is not wanted
  float* scale_inv;
  float* amax;            // laid out like that, for the measuring pass to fold into
  const float* measured;  // and for the casting pass to read
  ScaleStrides strides;
};

// A tile of rows, and where it lies in the result.
struct PlacedTile {
  int64_t group, first;
  int rows;
  int64_t matrix, top;
};

struct GroupedQuantizeArgs : SourceArgs {
  bool measure;
  bool fills;                // the unused tiles of `plain` get zeros too
  const RowTile* tiles;      // null for weights, each of which has `rows` rows
  const void* const* parts;  // the weights, if they are not stacked in x
  const int32_t* used;       // null, or the groups' first tiles: the weight of a group with none is left out
  // With these, row r is x[entries[r] / slots], times factors[entries[r]] if those are given.
  const int32_t* entries;
  const float* factors;
  int slots;
  int64_t matrices, height, width;  // of the result
  Quantizer quantizer;
  float overflow_scale;  // replaces a block's scale that is too large for FP32
  // Those of delayed scaling, kSlots apart from group to group.
  const float* known;
  float* recorded;
  void* plain;
  float* tile_sums;       // [height / 128, width]
  GroupedCopy copies[2];  // [matrices, height, width] and [matrices, width, height]

  [[nodiscard]] OCTAVO_PORTABLE PlacedTile place(unsigned tile) const {
    if (tiles != nullptr) {
      const RowTile found = tiles[tile];
      return {found.group, found.first, found.rows, 0, int64_t{tile} * kGroupTile};
    }
    const unsigned down = height / kGroupTile;
    const int64_t group = tile / down, top = int64_t{tile % down} * kGroupTile;
    return {group, parts != nullptr ? top : group * rows + top,
            static_cast<int>(lesser<int64_t>(rows - top, kGroupTile)), group, top};
  }

  [[nodiscard]] OCTAVO_PORTABLE float known_scale(int64_t group) const {
    return known != nullptr ? known[group * kSlots] : 0;
  }

  [[nodiscard]] OCTAVO_PORTABLE bool skips(const PlacedTile& tile) const {
    if (tile.rows == 0) return !fills || plain == nullptr;
    if (used != nullptr && used[tile.group] == used[tile.group + 1]) return true;
    return measure && known_scale(tile.group) != 0;
  }

  // Whether all the lines of a tile take its amax in this copy. If the row-wise ones do, so do the others.
  [[nodiscard]] OCTAVO_PORTABLE bool shares_amax(int direction) const {
    return quantizer.scheme == Scheme::kTensor || quantizer.of_copy(direction == 1).square;
  }

  // What to multiply a line by, in the tile that starts at `column`. It also stores the inverse, or when measuring
  // calls fold(address) to raise an amax to this one.
  template <class Fold>
  [[nodiscard]] OCTAVO_PORTABLE float scale_line(const PlacedTile& tile, int64_t column, int direction, int line,
                                                 float amax, const Fold& fold) const {
    const GroupedCopy& copy = copies[direction];
    const int64_t index = copy.strides.index(tile.group, (direction == 0 ? tile.top : column) + line,
                                             (direction == 0 ? column : tile.top) / kGroupTile);
    const bool stores = line == 0 || (copy.strides.row != 0 && !copy.strides.square);
    if (recorded != nullptr && line == 0 && direction == 0) fold(recorded + tile.group * kSlots);
    if (copy.amax != nullptr && stores) fold(copy.amax + index);
    if (copy.codes == nullptr) return 1;
    float scale = known_scale(tile.group);
    if (scale == 0) {
      scale = quantizer.scheme == Scheme::kBlock ? quantizer.rule.scale_for(amax, overflow_scale)
                                                 : quantizer.rule.scale_for(copy.measured[index]);
    }
    if (stores) copy.scale_inv[index] = 1 / scale;
    return scale;
  }
};

void run(Cpu, const GroupedQuantizeArgs& args);
void run(Cuda, const GroupedQuantizeArgs& args);

// The values that a row-wise copy stands for. Those of unused tiles are left unwritten.
struct GroupedDecodeArgs {
  int64_t tasks, height, width;  // a task is a row
  const RowTile* tiles;          // null for weights
  const int32_t* used;           // as above
  const uint8_t* codes;
  const float* scale_inv;
  ScaleStrides strides;
  DType format, dtype;
  void* to;

  OCTAVO_PORTABLE void perform(int64_t task, Team team) const {
    if (tiles != nullptr && tiles[task / kGroupTile].rows == 0) return;
    const int64_t group = tiles != nullptr ? tiles[task / kGroupTile].group : task / height;
    if (used != nullptr && used[group] == used[group + 1]) return;
    for (int64_t column = team.lane; column < width; column += Team::kSize) {
      const uint8_t code = codes[task * width + column];
      const float value = format == DType::kE4M3 ? E4M3::decode(code) : E5M2::decode(code);
      store_element(dtype, to, task * width + column,
                    value * scale_inv[strides.index(group, task % height, column / kGroupTile)]);
    }
  }
};

}  // namespace octavo
