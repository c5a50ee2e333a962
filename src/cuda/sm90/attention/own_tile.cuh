// Where a block's own tile lies, and which tiles of the other side its band meets.
#pragma once

#include "contracts/hopper_attention.h"
#include "cuda/common/common.cuh"

namespace octavo::sm90::attention {

// Rows count from the start of their sequence.
struct OwnTile {
  int sequence, first;
  Span own, other;
  int low, high;  // own row i meets the other rows from i + low to i + high

  static __device__ __forceinline__ OwnTile in_slot(const TiledInputs& args, int slot) {
    const TileSlots slots = args.own_slots();
    const int b = slots.sequence_of(slot);
    return of(args, b, (slot - slots.first_of(b)) * slots.rows);
  }

  static __device__ __forceinline__ OwnTile of(const TiledInputs& args, int b, int first) {
    constexpr int64_t kFar = 1 << 29;  // past the end of any sequence
    const Sequence sequence = args.sequence(b);
    const auto left = static_cast<int>(min(sequence.band.left, kFar));
    const auto right = static_cast<int>(min(sequence.band.right, kFar));
    const auto shift = static_cast<int>(sequence.band.shift);
    if (args.tiling.owns_keys) return {b, first, sequence.keys, sequence.queries, -shift - right, left - shift};
    return {b, first, sequence.queries, sequence.keys, shift - left, shift + right};
  }

  // Sequences with an empty side are left to FillPaddingArgs.
  __device__ __forceinline__ bool exists() const { return first >= 0 && first < own.length && other.length > 0; }

  // The keys up to the last that any query sees. Later ones are not loaded, so they may hold anything.
  __device__ __forceinline__ Span seen_keys(bool owns_keys) const {
    if (owns_keys) return {own.start, max(min(other.length - low, own.length), 0)};
    return {other.start, max(min(own.length + high, other.length), 0)};
  }

  __device__ __forceinline__ OwnTile before(const AttentionTiling& tiling) const {
    OwnTile earlier = *this;
    earlier.first -= tiling.own_rows;
    return earlier;
  }

  struct Range {
    int begin, end;
  };

  // The numbers of the other tiles within the band; {0, 0} for none.
  __device__ __forceinline__ Range band_tiles(const AttentionTiling& tiling) const {
    const int begin = max(first + low, 0), end = min(min(first + tiling.own_rows, own.length) + high, other.length);
    if (first < 0 || begin >= end) return {0, 0};
    return {begin / tiling.other_rows, (end + tiling.other_rows - 1) / tiling.other_rows};
  }

  // Whether the band or the end of a sequence cuts that tile. Queries past the end do not count in the forward pass,
  // whose results for them are never stored.
  __device__ __forceinline__ bool cuts(const AttentionTiling& tiling, int number) const {
    const int begin = number * tiling.other_rows, end = begin + tiling.other_rows, own_end = first + tiling.own_rows;
    return begin < own_end - 1 + low || end - 1 > first + high || end > other.length ||
           (tiling.owns_keys && own_end > own.length);
  }
};

// What the mask's cells do that lie under a pair of tiles, in any head of the work.
__device__ __forceinline__ unsigned effect_on(const TiledInputs& args, const OwnTile& tile, int number, int work_head) {
  const MaskBits& bits = args.bits;
  auto cells_under = [&](Span span, int first, int rows, int size) {
    const int start = args.mask.by_token ? span.start : 0, last = min(first + rows, span.length) - 1;
    return int2{min(start + first, size - 1) / MaskBits::kCell, min(start + last, size - 1) / MaskBits::kCell};
  };
  const int2 down = cells_under(tile.own, tile.first, args.tiling.own_rows, bits.own);
  const int2 across = cells_under(tile.other, number * args.tiling.other_rows, args.tiling.other_rows, bits.other);
  unsigned effect = 0;
  for (int head = 0; head < (bits.heads > 1 ? args.heads_of_work : 1); ++head) {
    const int64_t matrix = bits.matrix(tile.sequence, work_head * args.heads_of_work + head);
    for (int row = down.x; row <= down.y; ++row) {
      const uint8_t* cells = bits.cells + (matrix * bits.cells_down() + row) * bits.cells_across();
      for (int column = across.x; column <= across.y; ++column) effect |= cells[column];
    }
  }
  return effect;
}

}  // namespace octavo::sm90::attention
