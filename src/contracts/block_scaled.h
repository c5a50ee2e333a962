// The quantizer for every scheme with more than one scale. It takes 128 x 128 tiles of a producer's values, rounded to
// the compute dtype, and casts each by rows and by columns. Both copies come from those values, not from each other.
//
// INT8 is rotated before it is measured or cast, and only the CPU has that.
//
// The CPU takes Producer::kCopy alone, and so does CUDA for FP32 and for NVFP4. No back end takes kCombine. The halves
// of a gated activation's gradient must be whole tiles wide.
#pragma once

#include "contracts/produce.h"
#include "formats/microscaling.h"

namespace octavo {

// The row-wise or the column-wise copy. Its rows are the matrix's rows or columns, and blocks run along them.
struct BlockCopy {
  uint8_t* codes;  // null if the copy is not wanted
  void* block_scales;
  float* scale_inv;       // the outer scale's inverse: one, or one for each row
  float* amax;            // what that comes from, for the measuring pass to fold into
  const float* measured;  // and for the casting pass to read
  ScaleLayout layout;
  bool scales_rows, hadamard, square;
};

struct BlockSink {
  Quantizer quantizer;
  float overflow_scale;  // replaces a scale too large for FP32
  BlockCopy copies[2];   // row-wise, column-wise
  float* tile_sums;      // [row tiles, columns], or null
  int64_t columns;
};

struct BlockArgs : SourceArgs {
  bool measure;
  const int64_t* seed;  // for stochastic rounding
  uint32_t site;
  BlockSink sinks[2];
};

// The outer scale at a place in a copy. Its inverse is stored from the first place that it covers.
OCTAVO_PORTABLE float outer_scale(const BlockSink& sink, const BlockCopy& copy, int64_t row, int64_t column) {
  if (row >= copy.layout.rows) return 1;
  const int64_t index = copy.scales_rows ? row : 0;
  const float scale = sink.quantizer.rule.scale_for(copy.measured[index]);
  if (column == 0 && row == index) copy.scale_inv[index] = 1 / scale;
  return scale;
}

// These two give what to multiply the values by at a place in a copy, in a block with this amax. Scales are stored from
// the first place that they cover. Call them for the padding of a tile too, which has scales but may have no codes.
OCTAVO_PORTABLE float mx_scale(const BlockSink& sink, const BlockCopy& copy, int64_t row, int64_t column, float amax) {
  const uint32_t code = E8M0::round_up(amax * (sink.quantizer.format == DType::kE4M3 ? 1 / 448.0F : 1 / 57344.0F));
  auto* scales = static_cast<uint8_t*>(copy.block_scales);
  if ((column & 31) == 0) scales[copy.layout.interleaved_index(row, column >> 5)] = static_cast<uint8_t>(code);
  return E8M0::inverse(code);
}

OCTAVO_PORTABLE float fp32_scale(const BlockSink& sink, const BlockCopy& copy, int64_t row, int64_t column,
                                 float amax) {
  const Quantizer& quantizer = sink.quantizer;
  const ScaleLayout& layout = copy.layout;
  if (quantizer.scheme == Scheme::kRow) return outer_scale(sink, copy, row, column);
  const float scale = quantizer.rule.scale_for(amax, sink.overflow_scale);
  if ((column & 127) == 0 && (copy.square ? (row & 127) == 0 : row < layout.rows)) {
    const int64_t block = column >> 7;
    float* to = static_cast<float*>(copy.block_scales) + layout.index(row, block);
    *to = 1 / scale;
    if (copy.square && block + 1 == layout.blocks) {
      for (int unused = 1; unused < 4; ++unused) {
        if (block + unused < layout.width) to[unused] = 0;
      }
    }
  }
  return scale;
}

// The scale of an NVFP4 block whose amax maps to `top`.
struct NvScale {
  OCTAVO_PORTABLE NvScale(float outer, float amax, float top)
      : code(E4M3::cast(amax, outer * (1 / top))),
        factor(lesser(1 / (E4M3::decode(code) * (1 / outer)), kLargestFloat)) {}

  uint32_t code;
  float factor;  // to multiply the values by
};

// How much less error a block has with its amax at 4 than at 6. In FP64, so that a square's rows and its columns add
// up to the same choice.
OCTAVO_PORTABLE double gain_at_four(const BlockSink& sink, const BlockCopy& copy, int64_t row, int64_t column,
                                    const float* values, float amax) {
  if (!is_finite(amax)) return 0;
  const float outer = outer_scale(sink, copy, row, column);
  const NvScale four(outer, amax, 4), six(outer, amax, E2M1::kLargest);
  const double inverse = 1 / outer;
  auto error = [&](const NvScale& scale, float value) {
    return fabs(E2M1::decode(E2M1::encode(value * scale.factor)) * E4M3::decode(scale.code) * inverse - value);
  };
  double gain = 0;
  OCTAVO_UNROLL
  for (int i = 0; i < kNvBlock; ++i) {
    const double at_four = error(four, values[i]), at_six = error(six, values[i]);
    gain += (at_six - at_four) * (sink.quantizer.four_over_six == FourOverSix::kSquared ? at_six + at_four : 1);
  }
  return gain;
}

// Quantizes one NVFP4 block and stores it. E2M1 has no NaN, so a block that is not finite gets a NaN for its scale.
OCTAVO_PORTABLE void store_nv_block(const BlockArgs& args, const BlockSink& sink, int direction, int64_t row,
                                    int64_t column, const float* values, float amax, bool at_four) {
  const BlockCopy& copy = sink.copies[direction];
  const ScaleLayout& layout = copy.layout;
  const int64_t block = column >> 4;
  if (block >= layout.width) return;
  const NvScale scale(outer_scale(sink, copy, row, column), amax, at_four ? 4 : E2M1::kLargest);
  static_cast<uint8_t*>(copy.block_scales)[layout.interleaved_index(row, block)] = static_cast<uint8_t>(scale.code);
  if (row >= layout.rows || column >= layout.columns) return;

  uint64_t codes = 0;
  if (is_finite(amax) && sink.quantizer.stochastic) {
    OCTAVO_UNROLL
    for (int half = 0; half < 2; ++half) {
      const uint64_t stream = uint64_t{args.site} << 48U | static_cast<uint64_t>(direction) << 47U;
      const RandomBits bits = philox(static_cast<uint64_t>(*args.seed), static_cast<uint64_t>(row),
                                     stream | static_cast<uint64_t>(2 * block + half));
      OCTAVO_UNROLL
      for (int i = 0; i < 8; ++i) {
        const float threshold = (static_cast<float>(bits.word[i / 2] >> (i % 2 * 16) & 0xFFFFU) + 0.5F) * 0x1p-16F;
        codes |= uint64_t{E2M1::encode(values[8 * half + i] * scale.factor, threshold)} << (32 * half + 4 * i);
      }
    }
  } else if (is_finite(amax)) {
    OCTAVO_UNROLL
    for (int i = 0; i < kNvBlock; ++i) codes |= uint64_t{E2M1::encode(values[i] * scale.factor)} << (4 * i);
  }
  uint8_t* to = copy.codes + (row * layout.columns + column) / 2;
#ifdef __CUDA_ARCH__
  *reinterpret_cast<uint64_t*>(to) = codes;
#else
  memcpy(to, &codes, sizeof codes);
#endif
}

void run(Cpu, const BlockArgs& args);
void run(Cuda, const BlockArgs& args);

}  // namespace octavo
