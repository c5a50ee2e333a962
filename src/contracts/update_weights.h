// The update of contracts/multi_tensor.h on weights, which also casts the values that it stores to E4M3.
//
// It gives both copies, their scales and the checksum, with the bytes that a cast of the updated weight would give.
// A weight is a matrix, or a stack of experts' matrices whose rows are counted through. There is one scale for each
// matrix, or one for each tile of 128 x 128. An entry is a row range of a weight: a part of one matrix, or whole ones.
// Its chunks are its tiles, by rows. Its sides are whole tiles, its tensors start at 16 bytes, and its state has no
// scales.
//
// A matrix's one scale may depend on all of its new values. So the first pass casts by the scale that is expected, and
// takes the amax. The closing pass casts again if that was wrong, and stores what is known only by then.
#pragma once

#include "contracts/checksum.h"
#include "contracts/multi_tensor.h"
#include "contracts/produce.h"

namespace octavo {

struct UpdateWeightsArgs : UpdateSettings {
  static constexpr int kEntries = 19;  // as many as fit in a kernel's parameters
  static_assert(kTileRows * kTileRows == UpdateArgs::kChunk);

  // Its own members are the whole weight's, but for the first. Each pointer is to the first matrix's share.
  struct Entry : UpdateEntry {
    int64_t first_row;
    int64_t rows, columns;  // of a matrix
    uint8_t* codes[2];      // [rows, columns] and [columns, rows]
    float* scales[2];       // of each: a scale_inv, or those of the tiles as ScaleLayout has them
    const float* expected;  // a scale; or 0, or null
    uint64_t* sum;          // these two start at 0
    float* measured;
    float *scale, *amax;
    uint64_t* checksum;  // 0 if the step is skipped, so that the copies count as out of date
    bool is_delayed;     // then the expected scales are the right ones, and kSlots apart

    [[nodiscard]] OCTAVO_PORTABLE const float* expected_of(int64_t matrix) const {
      return expected != nullptr ? expected + matrix * (is_delayed ? kSlots : 1) : nullptr;
    }

    [[nodiscard]] OCTAVO_PORTABLE float first_scale(int64_t matrix) const {
      return expected != nullptr && *expected_of(matrix) != 0 ? *expected_of(matrix) : 1.0F;
    }

    // Where the column-wise code of this place in the weight is.
    [[nodiscard]] OCTAVO_PORTABLE uint8_t* transposed(int64_t matrix, int64_t row, int64_t column) const {
      return codes[1] + (matrix * columns + column) * rows + (row - matrix * rows);
    }

    // The term of the weight's word of this number.
    static OCTAVO_PORTABLE uint64_t term(uint64_t word, int64_t index) {
      return ChecksumArgs::Part{nullptr, 0, ChecksumArgs::kFirstPlace}.term(word, index);
    }

    // For the tile that starts there in the weight. The last tile of a copy's row also clears that row's padding.
    OCTAVO_PORTABLE void store_tile_scale(int64_t matrix, int64_t row, int64_t column, float used) const {
      auto store = [&](float* to, int64_t down, int64_t along, int64_t length) {
        const int64_t blocks = length / kTileRows, width = round_up(blocks, 4);
        float* line = to + down / kTileRows * width;
        line[along / kTileRows] = 1 / used;
        for (int64_t block = blocks; along + kTileRows == length && block < width; ++block) line[block] = 0;
      };
      store(scales[0], row, column, columns);
      store(scales[1], matrix * columns + column, row - matrix * rows, rows);
    }
  };

  Entry entries[kEntries];
  int count;
  int64_t chunks;
  bool closes, by_tiles;
  ScaleRule scale_rule;
  float overflow_scale;  // replaces a tile's scale that is too large for FP32

  [[nodiscard]] OCTAVO_PORTABLE float tile_scale(const Entry& entry, int64_t matrix, float amax) const {
    return by_tiles ? scale_rule.scale_for(amax, overflow_scale) : entry.first_scale(matrix);
  }

  // The rest is for the closing pass.
  [[nodiscard]] OCTAVO_PORTABLE float right_scale(const Entry& entry, int64_t matrix) const {
    if (skips()) return entry.first_scale(matrix);
    return ScaleSource{entry.is_delayed ? entry.expected_of(matrix) : nullptr, entry.measured + matrix, scale_rule}
        .get();
  }

  [[nodiscard]] OCTAVO_PORTABLE bool casts_again(const Entry& entry, int64_t matrix) const {
    return !by_tiles && !skips() && right_scale(entry, matrix) != entry.first_scale(matrix);
  }

  // One thread calls it for each matrix that an entry has rows of, with the first of those.
  OCTAVO_PORTABLE void publish(const Entry& entry, int64_t matrix, int64_t row) const {
    if (row == 0) *entry.checksum = *entry.sum;
    if (by_tiles || row != matrix * entry.rows) return;
    const float used = right_scale(entry, matrix);
    entry.scale[matrix] = used;
    entry.amax[matrix] = entry.measured[matrix];
    entry.scales[0][matrix] = entry.scales[1][matrix] = 1 / used;
  }
};
static_assert(sizeof(UpdateWeightsArgs) <= 4096);

// Lets copies that were cast ahead of time stand for a cast that is due now. While their gate is shut, it records the
// amaxes as that cast would, and opens the gate if that would take another scale for any matrix.
struct ScaleCheckArgs {
  int64_t matrices;
  const float *used, *amaxes;  // as the closing pass gave them
  ScaleRule rule;
  // Those of delayed scaling, kSlots apart; or null.
  const float* known;
  float* recorded;
  const uint64_t* present;  // the gate's checksums
  uint64_t* earlier;

  OCTAVO_PORTABLE void compare(int64_t matrix) const {
    const ScaleSource source{known != nullptr ? known + matrix * kSlots : nullptr, amaxes + matrix, rule};
    if (source.get() != used[matrix]) *earlier = ~*present;
  }
};

void run(Cpu, const UpdateWeightsArgs& args);
void run(Cuda, const UpdateWeightsArgs& args);
void run(Cpu, const ScaleCheckArgs& args);
void run(Cuda, const ScaleCheckArgs& args);

}  // namespace octavo
