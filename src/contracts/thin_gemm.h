// A product of few rows with an E4M3 weight, whose time is that of reading the weight once. It exists on Hopper alone.
// d = a * b^T + bias + residual, summed in FP32. Scales are applied to the sum over each block of 128.
#pragma once

#include "formats/activation.h"
#include "formats/dtype.h"
#include "runtime/device.h"

namespace octavo {

// The scale of a row's block is values[(row >> row_shift) * row_stride + block * block_stride], or 1 without values.
struct ThinScales {
  const float* values;
  int64_t row_stride, block_stride;
  int row_shift;
};

struct ThinGemmArgs {
  static constexpr int kBlock = 128;       // summed values under one scale
  static constexpr int kWeightRows = 128;  // of a thread block
  static constexpr int kTokens = 32;       // rows of `a` that a thread block takes at most
  static constexpr int kMostSplits = 6;    // larger clusters do not all fit on an H100 at once

  int m, n, k;  // a row of `a` is a whole number of 16-byte chunks
  DType a_dtype, dtype;
  const void* a;
  const uint8_t* b;
  int64_t a_stride, b_stride;  // in values
  ThinScales a_scales, b_scales;
  const void* bias;
  const void* residual;
  Activation activation;  // if it is gated, d is [m, n / 2] and holds the activation of the rounded result
  void* d;
  int splits;  // thread blocks that share k, as a cluster
};

void run(Cuda, const ThinGemmArgs& args);

}  // namespace octavo
