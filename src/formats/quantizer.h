// The ways to quantize a matrix, and where each keeps its scales.
#pragma once

#include "formats/scale.h"

namespace octavo {

// Two E2M1 values in a byte, the even-indexed one in its low half.
inline constexpr DType kE2M1Pairs = DType::kUInt8;
// Both axes of a quantized matrix are padded with zeros to a multiple of this, which is what GEMMs need.
inline constexpr int64_t kQuantizedPadding = 16;

// What shares a scale. Rows and blocks run along the axis that a GEMM sums over.
enum class Scheme : uint8_t {
  kTensor,  // everything: one FP32 scale
  kRow,     // a row: FP32
  kBlock,   // 128 values: FP32
  kMx,      // 32 values: E8M0
  kNv,      // 16 values: E4M3, under an FP32 scale of the whole
};

// Whether a block's amax may map to 4 instead of 6, and by which error that is decided.
enum class FourOverSix : uint8_t { kOff, kAbsolute, kSquared };

struct Quantizer {
  DType format = DType::kE4M3;
  ScaleRule rule;
  Scheme scheme = Scheme::kTensor;
  bool square = false;             // blocks are as high as they are long, so both copies hold the same values
  bool square_columnwise = false;  // for kBlock: so are those of the column-wise copy, whatever the other's are
  // These are for kNv.
  bool hadamard = false;    // the column-wise copy is transformed first
  bool stochastic = false;  // values are rounded up or down at random
  bool row_scaled = false;  // the row-wise copy has an FP32 scale for each row
  FourOverSix four_over_six = FourOverSix::kOff;

  // As one copy sees it.
  [[nodiscard]] OCTAVO_PORTABLE Quantizer of_copy(bool columnwise) const {
    Quantizer result = *this;
    result.square = square || (columnwise && square_columnwise);
    return result;
  }
  [[nodiscard]] OCTAVO_PORTABLE bool has_blocks() const { return scheme >= Scheme::kBlock; }
  [[nodiscard]] OCTAVO_PORTABLE bool has_outer_scale() const { return !has_blocks() || scheme == Scheme::kNv; }
  // Whether the outer scale of the row-wise or the column-wise copy is one for each of its rows.
  [[nodiscard]] OCTAVO_PORTABLE bool scales_rows(bool columnwise) const {
    return scheme == Scheme::kRow || (row_scaled && !columnwise);
  }
  [[nodiscard]] OCTAVO_PORTABLE int block() const {
    return scheme == Scheme::kNv ? 16 : (scheme == Scheme::kMx ? 32 : 128);
  }
  [[nodiscard]] OCTAVO_PORTABLE int values_per_byte() const { return scheme == Scheme::kNv ? 2 : 1; }
  [[nodiscard]] int64_t padding() const { return scheme >= Scheme::kMx ? 2 * kQuantizedPadding : kQuantizedPadding; }
  // Whether each copy is rotated along its rows, as formats/int8.h says. Its scheme is then kRow.
  [[nodiscard]] bool rotates() const { return format == DType::kInt8; }
  // That of a copy's summed axis.
  [[nodiscard]] int64_t depth_padding() const { return rotates() ? kRotationBlock : padding(); }
  [[nodiscard]] DType block_scale_dtype() const {
    return scheme == Scheme::kNv ? DType::kE4M3 : (scheme == Scheme::kMx ? DType::kUInt8 : DType::kFloat32);
  }
};

// The block scales of one copy, in the order in which cuBLASLt reads them. Every device uses it.
//
//   kBlock          [blocks, rows]
//   kBlock, square  [rows / 128, blocks padded to 4]
//   kMx, kNv        [rows padded to 128, blocks padded to 4], cut into pieces of 128 rows by 4 blocks. The pieces are
//                   in row-major order, and one is stored as [row % 32][row / 32][block].
struct ScaleLayout {
  enum class Order : uint8_t { kBlockMajor, kSquares, kInterleaved };

  Order order;
  int64_t rows, columns;  // of the codes, with their padding
  int64_t blocks;         // in a row
  int64_t height, width;  // of the scales

  static ScaleLayout of(const Quantizer& quantizer, int64_t rows, int64_t columns) {
    rows = round_up(rows, quantizer.padding());
    columns = round_up(columns, quantizer.depth_padding());
    const int64_t blocks = ceil_div(columns, quantizer.block());
    if (quantizer.scheme >= Scheme::kMx) {
      return {Order::kInterleaved, rows, columns, blocks, round_up(rows, 128), round_up(blocks, 4)};
    }
    if (quantizer.square) return {Order::kSquares, rows, columns, blocks, ceil_div(rows, 128), round_up(blocks, 4)};
    return {Order::kBlockMajor, rows, columns, blocks, blocks, rows};
  }

  [[nodiscard]] OCTAVO_PORTABLE int64_t index(int64_t row, int64_t block) const {
    if (order == Order::kBlockMajor) return block * width + row;
    return order == Order::kSquares ? (row >> 7) * width + block : interleaved_index(row, block);
  }

  [[nodiscard]] OCTAVO_PORTABLE int64_t interleaved_index(int64_t row, int64_t block) const {
    return ((row >> 7) * width + (block & ~int64_t{3})) * 128 + (row & 31) * 16 + (row >> 5 & 3) * 4 + (block & 3);
  }
};

}  // namespace octavo
