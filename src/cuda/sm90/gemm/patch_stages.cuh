// Stages for epilogues that store both FP8 layouts. They work on the patches of the elementwise kernel, four rows of
// eight columns to a thread, so that rows move in whole lines and a column's four codes make a word.
//
// A warp still covers its 16 rows of one subtile. The column-wise codes of all consumer warps are gathered in the store
// buffers, so that each column leaves as one 128-byte line. Values are BF16.
#pragma once

#include "cuda/common/producers.cuh"
#include "cuda/sm90/gemm/epilogue_stages.cuh"

namespace octavo::sm90 {

using Row = Pack<__nv_bfloat16>;
using Rows = Patch<__nv_bfloat16>;

inline constexpr int kPatchesAcross = kSubtileColumns / kPack;

__device__ __forceinline__ void consumers_sync() { named_barrier_sync<32 * kConsumerWarps>(1); }

// Where the thread's patch starts, in the tile and in a subtile.
__device__ __forceinline__ unsigned patch_row() { return threadIdx.x / kPatchesAcross * kPatchRows; }
__device__ __forceinline__ unsigned patch_column() { return threadIdx.x % kPatchesAcross * kPack; }

// A tile's rows of the result.
struct TileRows {
  int top;
  int end, padded_end;  // of the result, and of its codes

  // The first of the thread's patch.
  __device__ __forceinline__ int own() const { return top + static_cast<int>(patch_row()); }
};

template <class C>
__device__ __forceinline__ void to_patch(const Pairs& pairs, StorePipeline<C>& stores, Rows& patch) {
  const uint8_t* buffer = fill_buffer(pairs, stores);
  __syncwarp();
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    const unsigned offset = swizzled_offset(patch_row() % kWarpRows + i, patch_column() / kPack);
    patch[i] = Row::load(reinterpret_cast<const __nv_bfloat16*>(buffer + offset));
  }
  stores.commit_nothing();
}

// activate<Curve::kSwish>() with its gate. The tensor cores wait for an epilogue, so SiLU, whose alpha is 1 and whose
// beta is 0, leaves out five instructions. It still rounds where the others do.
template <bool kSilu>
__device__ __forceinline__ Activated gated_swish(const Activation& activation, float a, float b) {
  if constexpr (!kSilu) return activate<Curve::kSwish>(activation, a, b);
  const float s = sigmoid(a), value = a * s;
  return {value * b, (s + __fmul_rn(a, fmaf(-s, s, s))) * b, value};
}

// The gradient of f(gate) * linear by the gate and by the linear part, and its value: three parts for each subtile in
// turn. The next subtile's inputs are loaded as their registers come free.
template <bool kSilu>
class GatedGradient {
 public:
  static constexpr int kParts = 3, kSubtiles = 4;

  // `x` holds the gates of a result with `source.columns`, and then the linear parts. The tile starts at `column`.
  __device__ __forceinline__ GatedGradient(const SourceArgs& source, const TileRows& rows, int column)
      : source_(source), end_(min(column + kSubtiles * kSubtileColumns, static_cast<int>(source.columns))) {
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) load_row(rows, i, column);
  }

  __device__ __forceinline__ int end() const { return end_; }

  // Rows past the end get zeros, since they are the padding of a cast.
  __device__ __forceinline__ void next(const TileRows& rows, int column, const Rows& dy, Rows (&parts)[kParts]) {
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      float values[kParts][kPack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        const Activated f = gated_swish<kSilu>(source_.activation, gate_[i][j], linear_[i][j]);
        values[0][j] = dy[i][j] * f.by_a;
        values[1][j] = dy[i][j] * f.by_b;
        values[2][j] = f.value;
      }
#pragma unroll
      for (int part = 0; part < kParts; ++part) parts[part][i] = Row::round(values[part]);
      if (column + kSubtileColumns < end_) load_row(rows, i, column + kSubtileColumns);
    }
    if (rows.top + kTile <= rows.end) return;
#pragma unroll
    for (int i = 0; i < kParts * kPatchRows; ++i) {
      if (rows.own() + i % kPatchRows >= rows.end) parts[i / kPatchRows][i % kPatchRows] = {};
    }
  }

 private:
  // Here and in the stores, what is used once should not push the factors out of the L2 cache.
  __device__ __forceinline__ void load_row(const TileRows& rows, int i, int column) {
    const auto* from = static_cast<const __nv_bfloat16*>(source_.x) +
                       min(rows.own() + i, rows.end - 1) * source_.x_stride + (column + patch_column());
    const uint4 gate = __ldcs(reinterpret_cast<const uint4*>(from));
    const uint4 linear = __ldcs(reinterpret_cast<const uint4*>(from + source_.columns));
    gate_[i] = {{gate.x, gate.y, gate.z, gate.w}};
    linear_[i] = {{linear.x, linear.y, linear.z, linear.w}};
  }

  const SourceArgs& source_;
  const int end_;
  Rows gate_, linear_;
};

// In these, the subtile starts at `column` of a dense result with `columns`.
__device__ __forceinline__ void store_plain(const Rows& patch, const TileRows& rows, int column, int64_t columns,
                                            void* result) {
  auto* to = static_cast<__nv_bfloat16*>(result) + rows.own() * columns + (column + patch_column());
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    const uint4 values{patch[i].words[0], patch[i].words[1], patch[i].words[2], patch[i].words[3]};
    auto* at = reinterpret_cast<uint4*>(to + i * columns);
    if (rows.own() + i < rows.end) __stcs(at, values);
  }
}

using PatchCodes = uint2[kPatchRows];

__device__ __forceinline__ void store_rowwise(const PatchCodes& codes, const TileRows& rows, int column,
                                              int64_t columns, uint8_t* result) {
  if (rows.own() >= rows.padded_end) return;
  uint8_t* to = result + rows.own() * columns + (column + patch_column());
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) {
    auto* at = reinterpret_cast<uint2*>(to + i * columns);
    __stcs(at, codes[i]);
  }
}

// The larger magnitudes of two pairs, with any sign. Amax would mask each word first.
__device__ __forceinline__ uint32_t larger(uint32_t pair, uint32_t other) {
  asm("max.NaN.xorsign.abs.bf16x2 %0, %0, %1;" : "+r"(pair) : "r"(other));
  return pair;
}

__device__ __forceinline__ uint32_t largest(const Row& row) {
  return larger(larger(row.words[0], row.words[1]), larger(row.words[2], row.words[3]));
}

// Does what cast_pair() would do to each value, but two at a time. cast_rows() needs it.
__device__ __forceinline__ void turn_infinities_to_nan(Rows& patch) {
#pragma unroll
  for (Row& row : patch) {
#pragma unroll
    for (uint32_t& word : row.words) asm("fma.rn.bf16x2 %0, %0, %1, %0;" : "+r"(word) : "r"(0));
  }
}

template <DType kFormat>
__device__ __forceinline__ void cast_rows(const Rows& patch, float scale, PatchCodes& codes) {
#pragma unroll
  for (int i = 0; i < kPatchRows; ++i) codes[i] = cast_pack<kFormat, true>(patch[i], scale);
}

// The column-wise codes of one subtile. Piece p of column c is kept at p ^ (c / 8), which spreads a warp over the
// banks.
class ColumnLines {
 public:
  __device__ __forceinline__ void gather(const PatchCodes& codes) {
    uint32_t halves[2][4] = {{codes[0].x, codes[1].x, codes[2].x, codes[3].x},
                             {codes[0].y, codes[1].y, codes[2].y, codes[3].y}};
    transpose_bytes(halves[0]);
    transpose_bytes(halves[1]);
#pragma unroll
    for (int j = 0; j < kPack; ++j) word(j) = halves[j / 4][j % 4];
  }

  // Call it between two of consumers_sync().
  __device__ __forceinline__ void store(const TileRows& rows, int column, uint8_t* result) const {
    const int piece = static_cast<int>(threadIdx.x % kPieces), row = rows.top + 16 * piece;
#pragma unroll
    for (int first = 0; first < kSubtileColumns; first += 32 * kConsumerWarps / kPieces) {
      const int line = first + static_cast<int>(threadIdx.x / kPieces);
      const uint4 codes = pieces_[line][piece ^ line / kPack];
      auto* at = reinterpret_cast<uint4*>(result + int64_t{column + line} * rows.padded_end + row);
      if (row < rows.padded_end) __stcs(at, codes);
    }
  }

 private:
  static constexpr int kPieces = kTile / 16;

  // The codes of column j of the thread's patch.
  __device__ __forceinline__ uint32_t& word(int j) {
    uint4& piece = pieces_[patch_column() + j][patch_row() / 16 ^ patch_column() / kPack];
    return reinterpret_cast<uint32_t*>(&piece)[patch_row() % 16 / kPatchRows];
  }

  uint4 pieces_[kSubtileColumns][kPieces];
};

}  // namespace octavo::sm90
