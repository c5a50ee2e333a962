// The cast of contracts/side_cast.h, for the warps of the producer warpgroup that load nothing.
//
// A warp claims a square at a time, so a block that starts late does less. It has 40 registers and no shared memory.
// It therefore fetches the square into the L2 cache and goes through it in pieces of 32 x 32, each thread with a patch
// of 4 rows by 8 columns. Four lanes lie across a piece and eight down it, so both copies leave in whole sectors.
#pragma once

#include "contracts/side_cast.h"
#include "cuda/common/cast.cuh"
#include "cuda/common/producers.cuh"

namespace octavo::sm90 {

class SideCaster : public SideCast {
 public:
  // `is_first` in one warp of the grid.
  __device__ __forceinline__ void run(bool is_first) const {
    if (claimed == nullptr) return;
    float factor = __shfl_sync(kFullWarp, source.get(), 0);
    if (lane() == 0) announce(factor, is_first);
    const unsigned across = columns / kSide;
    Amax<T> seen;
    for (;;) {
      const unsigned square = __shfl_sync(kFullWarp, lane() == 0 ? atomicAdd(claimed, 1) : 0, 0);
      const unsigned down = square / across, along = square - down * across;
      if (down >= rows / kSide) break;
      const T* corner = corner_of(down * kSide, along * kSide);
#pragma unroll
      for (unsigned line = 0; line < 8; ++line) prefetch(corner + (line / 2 * 32 + lane()) * columns + line % 2 * 64);
      if (by_squares) factor = scale_square(corner, down, along);
#pragma unroll 1
      for (unsigned piece = 0; piece < kPieces; ++piece) {
        Patch<T> patch;
        load(corner, piece, patch);
#pragma unroll
        for (const Pack<T>& pack : patch) seen.add(pack);
        store(patch, factor, down * kSide + row_of(piece), along * kSide + column_of(piece));
      }
    }
    if (amax != nullptr) seen.fold_into(amax, peek(amax));
  }

 private:
  using T = __nv_bfloat16;
  static constexpr unsigned kPiece = 32, kPiecesAcross = kSide / kPiece, kPieces = kPiecesAcross * kPiecesAcross;

  static __device__ __forceinline__ unsigned lane() { return threadIdx.x % 32; }
  // Where the thread's patch starts in its square.
  static __device__ __forceinline__ unsigned row_of(unsigned piece) {
    return piece / kPiecesAcross * kPiece + lane() / 4 * kPatchRows;
  }
  static __device__ __forceinline__ unsigned column_of(unsigned piece) {
    return piece % kPiecesAcross * kPiece + lane() % 4 * kPack;
  }

  __device__ __forceinline__ void announce(float factor, bool is_first) const {
    if (is_first && scale != nullptr) *scale = factor;
    if (is_first && scale_inv != nullptr) *scale_inv = 1 / factor;
    if (notes == nullptr) return;
    atomicMax(notes, to_bits(factor));
    atomicMax(notes + 1, ~to_bits(factor));
  }

  __device__ __forceinline__ const T* corner_of(unsigned row, unsigned column) const {
    RowPart found = parts[0];
#pragma unroll
    for (const RowPart& part : parts) {
      if (part.x != nullptr && row >= part.first_row) found = part;
    }
    return static_cast<const T*>(found.x) + (row - found.first_row) * columns + column;
  }

  __device__ __forceinline__ void load(const T* corner, unsigned piece, Patch<T>& patch) const {
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      const uint4 words =
          __ldcg(reinterpret_cast<const uint4*>(corner + ((row_of(piece) + i) * columns + column_of(piece))));
      patch[i] = {{words.x, words.y, words.z, words.w}};
    }
  }

  // Stores the square's scales, and gives what to multiply it by.
  __device__ __forceinline__ float scale_square(const T* corner, unsigned down, unsigned along) const {
    Amax<T> largest;
#pragma unroll 1
    for (unsigned piece = 0; piece < kPieces; ++piece) {
      Patch<T> patch;
      load(corner, piece, patch);
#pragma unroll
      for (const Pack<T>& pack : patch) largest.add(pack);
    }
    const float factor = source.rule.scale_for(from_bits(lanes_max(largest.bits(), 1, 32)), overflow_scale);
    // The last square of a row of scales also clears the padding.
    auto store_scale = [&](float* scales, unsigned row, unsigned block, unsigned blocks) {
      const unsigned width = (blocks + 3) / 4 * 4, count = block + 1 == blocks ? width - block : 1;
      if (scales != nullptr && lane() < count) scales[row * width + block + lane()] = lane() == 0 ? 1 / factor : 0;
    };
    store_scale(square_scales[0], down, along, columns / kSide);
    store_scale(square_scales[1], along, down, rows / kSide);
    return factor;
  }

  __device__ __forceinline__ void store(const Patch<T>& patch, float factor, unsigned row, unsigned column) const {
    uint32_t halves[2][kPatchRows];
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      const uint2 codes = cast_pack<DType::kE4M3>(patch[i], factor);
      if (rowwise != nullptr) *reinterpret_cast<uint2*>(rowwise + ((row + i) * columns + column)) = codes;
      halves[0][i] = codes.x;
      halves[1][i] = codes.y;
    }
    if (columnwise == nullptr) return;
    transpose_bytes(halves[0]);
    transpose_bytes(halves[1]);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      *reinterpret_cast<uint32_t*>(columnwise + ((column + j) * rows + row)) = halves[j / 4][j % 4];
    }
  }
};

}  // namespace octavo::sm90
