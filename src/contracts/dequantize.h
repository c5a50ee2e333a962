// The kernels before and after an emulated GEMM.
#pragma once

#include "formats/microscaling.h"
#include "formats/quantizer.h"
#include "runtime/device.h"

namespace octavo {

// An FP32 factor for a whole matrix, or one for each of its rows or columns.
struct OuterScale {
  const float* values;  // null for 1
  bool many;

  [[nodiscard]] OCTAVO_PORTABLE float at(int64_t index) const {
    return values != nullptr ? values[many ? index : 0] : 1.0F;
  }
};

// to = value * block scale * outer scale, for one copy with its padding. Rotated codes are first rotated back.
struct DequantizeArgs {
  Quantizer quantizer;
  ScaleLayout layout;
  const uint8_t* codes;
  const void* block_scales;
  OuterScale scale_inv;
  void* to;  // dense [layout.rows, layout.columns]
  DType dtype;

  [[nodiscard]] OCTAVO_PORTABLE float block_scale(int64_t row, int64_t column) const {
    const auto* bytes = static_cast<const uint8_t*>(block_scales);
    switch (quantizer.scheme) {
      case Scheme::kBlock:
        return static_cast<const float*>(block_scales)[layout.index(row, column >> 7)];
      case Scheme::kMx:
        return E8M0::decode(bytes[layout.index(row, column >> 5)]);
      case Scheme::kNv:
        return E4M3::decode(bytes[layout.index(row, column >> 4)]);
      default:
        return 1;
    }
  }
};

// d = product * row scale * column scale + bias + residual, rounded once. All but the product are dense and of `dtype`.
struct RescaleArgs {
  int64_t rows, columns, stride;
  const float* product;
  OuterScale row_scale, column_scale;
  const void* bias;      // or null
  const void* residual;  // or null
  void* d;
  DType dtype;

  // In FP64, since a partial product may leave FP32's range when the result does not.
  [[nodiscard]] OCTAVO_PORTABLE float scaled(float value, int64_t row, int64_t column) const {
    return static_cast<float>(double{row_scale.at(row)} * column_scale.at(column) * value);
  }
};

void run(Cpu, const DequantizeArgs& args);
void run(Cuda, const DequantizeArgs& args);
void run(Cpu, const RescaleArgs& args);
void run(Cuda, const RescaleArgs& args);

}  // namespace octavo
