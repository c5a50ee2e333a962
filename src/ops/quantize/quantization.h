// How a matrix is quantized, and the forms in which it then exists.
#pragma once

#include <optional>

#include "formats/quantizer.h"
#include "ops/checksum.h"
#include "plan/tensor.h"
#include "runtime/device.h"
#include "runtime/error.h"

namespace octavo {

// Every op that makes or reads codes asks, since a kernel would take those of another format for its own.
inline void require_kernels(const Target& target, DType format) {
  if (target.is_cuda() && format == DType::kInt8)
    fail(OCTAVO_UNSUPPORTED, "INT8 has kernels for the CPU alone, got tensors on ", name_of(target.device));
}

// Where the random bits of stochastic rounding come from.
struct RoundingSite {
  Tensor seed;  // int64 [2]
  uint32_t site = 0;
};

// A quantizer together with the state of one tensor. The default leaves a matrix unquantized.
struct Quantization {
  std::optional<Quantizer> quantizer;
  // These three are for Scheme::kTensor. The other schemes have no state, and measure every time.
  Tensor scale;           // a scale to use instead of measuring, unless it holds 0
  Tensor amax;            // where to record the amax
  bool repeated = false;  // `scale` is that of an earlier cast, so it cannot be 0
  RoundingSite rounding;
  // For outer scales: amaxes to raise and then scale by, so that the parts of a matrix can agree on them.
  Tensor rowwise_amax, columnwise_amax;
  GateSite gate;  // while it is shut, the cast of a matrix that exists already writes nothing
  Tensor guess;   // where a matrix that exists already keeps its measured scale between calls: see ScaleGuess

  [[nodiscard]] bool has_many_scales() const { return quantizer && quantizer->scheme != Scheme::kTensor; }
};

// What decodes one copy. Each is present if the scheme has it.
struct Scales {
  Tensor scale_inv;  // FP32: one, or one for each padded row
  Tensor blocks;     // in the order of ScaleLayout
};

// A matrix in every form that its producer can write. Forms that nothing reads are never computed.
struct Operand {
  int64_t rows = 0, columns = 0;
  Tensor plain;
  Tensor tile_sums;  // sum_rows() of this gives the column sums, as a bias's gradient needs
  // These are present only with a quantizer.
  std::optional<Quantizer> quantizer;
  Tensor rowwise, columnwise;
  Tensor scale, scale_inv;                   // of Scheme::kTensor, for both copies
  Scales rowwise_scales, columnwise_scales;  // of the other schemes

  // Casts the same values to the same bytes again. The backward pass does that rather than keep them.
  [[nodiscard]] Quantization again() const { return {quantizer, scale, {}, true}; }
};

// One side of a product: [rows, k], dense along one of the two axes.
struct Factor {
  Tensor data;       // quantized data is dense and padded with zeros on both axes
  Tensor scale_inv;  // as in Scales
  int64_t rows;      // without padding
  Tensor block_scales;
  Quantizer quantizer;  // of quantized data

  [[nodiscard]] bool is_quantized() const { return !is_float(data.dtype); }
  [[nodiscard]] int64_t depth() const { return data.shape[1] * quantizer.values_per_byte(); }
};

}  // namespace octavo
