// What the producer that closes attention's backward pass reads besides x, which has a token's heads in each row.
//
// The gradients of keys and values are in x. That of the queries still lies in the FP32 sums of Hopper's attention, and
// is in x only for the tokens that attention leaves out. The producer scales and rounds the sums, and turns queries and
// keys back as contracts/rope.h says. Only CUDA has it, for 16-bit heads whose size is a power of two.
#pragma once

#include "contracts/sequences.h"

namespace octavo {

// The sums of one tile of queries and one head lie in pieces of 64 queries by 64 columns, down the tile and then
// across. A piece holds query after query. Their runs of eight columns are swizzled, which spreads the
// accumulators of four neighbouring queries over the banks of shared memory.
struct DqPiece {
  static constexpr int kSide = 64, kFloats = kSide * kSide, kRun = 8;
  int first_query, first_column;

  static OCTAVO_PORTABLE DqPiece of(int number, int tile_queries) {
    const int down = tile_queries / kSide;
    return {number % down * kSide, number / down * kSide};
  }
  static OCTAVO_PORTABLE unsigned offset_in_piece(unsigned query, unsigned column) {
    return query * kSide + (column ^ query % 4 * kRun);
  }
  // From an offset in the first run, by a multiple of four queries and by whole runs.
  static OCTAVO_PORTABLE unsigned moved(unsigned offset, unsigned queries, unsigned columns) {
    return (offset ^ columns % (4 * kRun)) + columns / (4 * kRun) * (4 * kRun) + queries * kSide;
  }
  static OCTAVO_PORTABLE unsigned offset_in_tile(unsigned query, unsigned column, unsigned tile_queries) {
    return (column / kSide * (tile_queries / kSide) + query / kSide) * kFloats +
           offset_in_piece(query % kSide, column % kSide);
  }
};

inline constexpr int kDqRounds = 2;  // in which a tile's sums may be added up

// Where to find what belongs to a row of x.
struct alignas(8) TokenPlace {
  int32_t query;       // slot * tile_queries + its row in the tile; negative if attention leaves it out
  int32_t angles_row;  // of both tables
};

struct AttentionGradientShape {
  int heads, size;
  // A row of x repeats runs of heads: this many of queries, and then this many each of keys and of values.
  int run_queries, run_keys;
  int tile_shift;  // log2 of the queries of a tile
  int tile_floats;
  float scale;
  int width;  // of the angles: a multiple of 16, or 0
  float rope_scale;
  bool rope_interleaved;
};

struct AttentionGradientSource : AttentionGradientShape {
  const float* dq_sums;      // [slots, heads, tile_floats]
  const uint32_t* turns;     // [slots, heads, kDqRounds]: 0 if no key met the tile, whose sums are then undefined
  const TokenPlace* places;  // [rows]
  const float* query_angles;
  const float* key_angles;
};

}  // namespace octavo
