// The elementwise kernel: a producer computes a matrix, and a sink stores it in every form that is wanted.
//
// Values are rounded to the compute dtype before they reach the sink, so a fused op gives the bytes that the plain
// op followed by a cast would give.
#pragma once

#include "contracts/attention_gradient.h"
#include "contracts/gate.h"
#include "formats/activation.h"
#include "formats/quantizer.h"
#include "formats/random.h"
#include "runtime/device.h"

namespace octavo {

// Rows of a tile. Column sums are taken per tile, and a later kernel adds them up.
inline constexpr int64_t kTileRows = 128;

enum class Producer : uint8_t {
  kCopy,                // x
  kCombine,             // residual + dropout(x + bias)
  kNorm,                // (x - mean) * rstd * (gamma + gamma_offset) + bias
  kActivation,          // f(x)
  kActivationGradient,  // other * f'(x); the second sink gets f(x) again
  kAttentionGradient,   // see contracts/attention_gradient.h
};

// Where the scale comes from. Unless `known` holds one, a measuring pass first folds the amax into `measured`.
struct ScaleSource {
  const float* known;  // null, or pointing at 0, if the scale must be measured
  const float* measured;
  ScaleRule rule;

  [[nodiscard]] OCTAVO_PORTABLE bool is_known() const { return known != nullptr && *known != 0; }
  [[nodiscard]] OCTAVO_PORTABLE float get() const {
    return is_known() ? *known : rule.scale_for(measured != nullptr ? *measured : 0);
  }
};

// A null pointer is a form that is not wanted.
struct Sink {
  void* plain;          // [rows, columns], dense
  uint8_t* rowwise;     // [padded rows, padded columns]
  uint8_t* columnwise;  // [padded columns, padded rows]
  float* tile_sums;     // [row tiles, columns]
  float* amax;          // folded into by max
  float* scale;         // receives the scale used
  float* scale_inv;
  ScaleSource source;
  DType format;
  int64_t columns;

  [[nodiscard]] OCTAVO_PORTABLE bool casts() const { return rowwise != nullptr || columnwise != nullptr; }

  // One thread says which scale was used.
  OCTAVO_PORTABLE void publish(float used) const {
    if (scale != nullptr) *scale = used;
    if (scale_inv != nullptr) *scale_inv = 1.0F / used;
  }
};

// A range of the rows of x that lies apart from the others. It starts at a multiple of kPartRows.
struct RowPart {
  const void* x;
  int64_t first_row;
};
inline constexpr int64_t kPartRows = 4;
inline constexpr size_t kLaterParts = 2;

// What a producer computes from.
struct SourceArgs {
  Producer producer;
  DType dtype;
  // A gated activation reads [rows, 2 * columns], and its gradient writes that.
  int64_t rows, columns;
  const void* x;
  const void* other;  // the residual, or the activation's output gradient
  int64_t x_stride, other_stride;
  const void* gamma;
  const void* bias;
  const float* mean;  // null for RMSNorm
  const float* rstd;
  float gamma_offset;
  Activation activation;
  Dropout dropout;
  RowPart later[kLaterParts];  // for kCopy, or null
  AttentionGradientSource attention;
  Gate gate;  // for kCopy

  [[nodiscard]] OCTAVO_PORTABLE RowPart part_of(int64_t row) const {
    RowPart found{x, 0};
    for (const RowPart& part : later) {
      if (part.x != nullptr && row >= part.first_row) found = part;
    }
    return found;
  }
};

// Spares a matrix whose scale seldom changes its measuring pass. A first pass casts by the scale that an earlier call
// kept, and takes the amax. The second casts again only if that scale was not the right one, and keeps the right one.
// Another stream may replace the kept scale meanwhile, so the first pass notes every scale that it goes by.
struct ScaleGuess {
  uint32_t* notes;        // first pass: two zeros, folded into by max with a scale's bits and with their complement
  const uint32_t* noted;  // second pass: those
  float* kept;            // second pass

  [[nodiscard]] OCTAVO_PORTABLE bool was(float scale) const {
    return noted != nullptr && noted[0] == to_bits(scale) && noted[1] == ~to_bits(scale);
  }
};

struct ProduceArgs : SourceArgs {
  // The measuring pass writes only the first sink's amax, and nothing if that sink's scale is known.
  bool measure;
  // If the first sink's scale is known, an earlier kernel has written its row-wise copy and measured its amax.
  bool cast_early;
  ScaleGuess guess;  // for kCopy
  Sink sinks[2];
};

OCTAVO_PORTABLE float normalize(float x, float mean, float rstd, float gain, float bias) {
  return fmaf((x - mean) * rstd, gain, bias);
}

void run(Cpu, const ProduceArgs& args);
void run(Cuda, const ProduceArgs& args);

}  // namespace octavo
