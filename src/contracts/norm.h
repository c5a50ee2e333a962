// LayerNorm and RMSNorm over the rows of a dense matrix. `mean` is null for RMSNorm.
#pragma once

#include "contracts/produce.h"
#include "contracts/row_cast.h"

namespace octavo {

// Takes each row's statistics. While the row is at hand it can also write the result, measure it or cast it.
struct NormArgs {
  DType dtype;
  int64_t rows, columns;
  const void* x;
  const void* gamma;
  const void* beta;  // or null
  float gamma_offset, eps;
  float* mean;
  float* rstd;
  void* y;  // or null
  RowCast cast;
  int multiprocessors;  // that it should fill
};

// With n = (x - mean) * rstd and g = dy * gain: dx = rstd * (g - mean(g) - n * mean(g * n)) + residual.
// Part p sums dy * n and dy over the rows p, p + parts, and so on.
struct NormBackwardArgs {
  DType dtype;
  int64_t rows, columns, parts;
  const void* dy;
  const void* x;
  const void* gamma;
  const void* residual;  // or null
  const float* mean;
  const float* rstd;
  float gamma_offset;
  void* dx;            // or null
  float* gamma_parts;  // [parts, columns], or null
  float* beta_parts;   // likewise
  float* amax;         // of dx, folded into by max; or null, as it must be on the CPU
};

void run(Cpu, const NormArgs& args);
void run(Cuda, const NormArgs& args);
void run(Cpu, const NormBackwardArgs& args);
void run(Cuda, const NormBackwardArgs& args);

}  // namespace octavo
