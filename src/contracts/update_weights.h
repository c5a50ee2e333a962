// The update of contracts/multi_tensor.h on weights, which also casts the values that it stores to E4M3.
//
// It gives both copies, their scales and the checksum, with the bytes that a cast of the updated weight would give.
// There is one scale for the weight, or one for each tile of 128 x 128. An entry is a row range of a weight, and its
// chunks are its tiles, by rows. Its sides are whole tiles, its tensors start at 16 bytes, and its state has no scales.
//
// A weight's one scale may depend on all of its new values. So the first pass casts by the scale that is expected, and
// takes the amax. The closing pass casts again if that was wrong, and stores what is known only by then.
#pragma once

#include "contracts/checksum.h"
#include "contracts/multi_tensor.h"
#include "contracts/produce.h"

namespace octavo {

struct UpdateWeightsArgs : UpdateSettings {
  static constexpr int kEntries = 20;  // as many as fit in a kernel's parameters
  static_assert(kTileRows * kTileRows == UpdateArgs::kChunk);

  // Its own members are the whole weight's, but for the first.
  struct Entry : UpdateEntry {
    int64_t first_row, rows, columns;
    uint8_t* codes[2];      // [rows, columns] and [columns, rows]
    float* scales[2];       // of each: a scale_inv, or those of the tiles as ScaleLayout has them
    const float* expected;  // a scale; or 0, or null
    uint64_t* sum;          // these two start at 0
    float* amax;
    float* scale;
    uint64_t* checksum;  // 0 if the step is skipped, so that the copies count as out of date
    bool is_delayed;     // then an expected scale is the right one

    [[nodiscard]] OCTAVO_PORTABLE float first_scale() const {
      return expected != nullptr && *expected != 0 ? *expected : 1.0F;
    }

    // The term of the weight's word of this number.
    static OCTAVO_PORTABLE uint64_t term(uint64_t word, int64_t index) {
      return ChecksumArgs::Part{nullptr, 0, ChecksumArgs::kFirstPlace}.term(word, index);
    }

    // For the tile that starts there in the weight. The last tile of a copy's row also clears that row's padding.
    OCTAVO_PORTABLE void store_tile_scale(int64_t row, int64_t column, float used) const {
      auto store = [&](float* to, int64_t down, int64_t along, int64_t length) {
        const int64_t blocks = length / kTileRows, width = round_up(blocks, 4);
        float* line = to + down / kTileRows * width;
        line[along / kTileRows] = 1 / used;
        for (int64_t block = blocks; along + kTileRows == length && block < width; ++block) line[block] = 0;
      };
      store(scales[0], row, column, columns);
      store(scales[1], column, row, rows);
    }
  };

  Entry entries[kEntries];
  int count;
  int64_t chunks;
  bool closes, by_tiles;
  ScaleRule scale_rule;
  float overflow_scale;  // replaces a tile's scale that is too large for FP32

  [[nodiscard]] OCTAVO_PORTABLE float tile_scale(const Entry& entry, float amax) const {
    return by_tiles ? scale_rule.scale_for(amax, overflow_scale) : entry.first_scale();
  }

  // These three are for the closing pass.
  [[nodiscard]] OCTAVO_PORTABLE float right_scale(const Entry& entry) const {
    return skips() ? entry.first_scale()
                   : ScaleSource{entry.is_delayed ? entry.expected : nullptr, entry.amax, scale_rule}.get();
  }

  [[nodiscard]] OCTAVO_PORTABLE bool casts_again(const Entry& entry) const {
    return !by_tiles && !skips() && right_scale(entry) != entry.first_scale();
  }

  // One thread calls it for each entry.
  OCTAVO_PORTABLE void publish(const Entry& entry) const {
    if (entry.first_row > 0) return;
    *entry.checksum = *entry.sum;
    if (by_tiles) return;
    const float used = right_scale(entry);
    *entry.scale = used;
    *entry.scales[0] = *entry.scales[1] = 1 / used;
  }
};
static_assert(sizeof(UpdateWeightsArgs) <= 4096);

// Lets copies that were cast ahead of time stand for a cast that is due now. Their gate opens if that cast would take
// another scale, and the weight's amax is recorded even if it stays shut.
struct ScaleCheckArgs {
  ScaleSource source;  // of that cast
  const float* used;
  const uint64_t* present;  // the gate's checksums
  uint64_t* earlier;
  float* amax;  // folded into by max; or null

  OCTAVO_PORTABLE void compare() const {
    if (source.get() != *used) *earlier = ~*present;
  }
};

void run(Cpu, const UpdateWeightsArgs& args);
void run(Cuda, const UpdateWeightsArgs& args);
void run(Cpu, const ScaleCheckArgs& args);
void run(Cuda, const ScaleCheckArgs& args);

}  // namespace octavo
