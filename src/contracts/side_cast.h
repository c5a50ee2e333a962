// A cast that the Hopper GEMM's idle warps do while it multiplies. It gives the bytes of the kernel that it stands for:
// that of contracts/produce.h for one scale, and that of contracts/block_scaled.h for a scale in each square.
//
// It takes a dense BF16 matrix of whole squares, with fewer than 2^31 values, to E4M3.
#pragma once

#include "contracts/produce.h"

namespace octavo {

struct SideCast {
  static constexpr int kSide = 128;

  uint32_t* claimed;               // a zero that counts the squares; null if there is no cast
  RowPart parts[1 + kLaterParts];  // each starts at a square; those past the last are null
  int rows, columns;
  uint8_t* rowwise;  // either may be null
  uint8_t* columnwise;
  ScaleSource source;  // of squares, only its rule counts

  // With one scale, as in Sink and ScaleGuess. Each may be null.
  float* amax;
  float* scale;
  float* scale_inv;
  uint32_t* notes;

  // With squares: the scales of the row-wise and of the column-wise copy, laid out as ScaleLayout says.
  bool by_squares;
  float overflow_scale;
  float* square_scales[2];
};

}  // namespace octavo
