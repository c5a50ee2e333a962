// Sequences of different lengths, either padded to one length or packed one after another.
//
// A caller's lengths and offsets are read by one kernel only, which checks them and writes spans. Every other kernel
// trusts the spans. The CPU throws on bad input; a GPU cannot without a wait, so it marks spans, and results become
// NaN.
#pragma once

#include "formats/element.h"
#include "formats/random.h"
#include "runtime/device.h"

namespace octavo {

inline constexpr float kNotANumber = NAN;

struct Span {
  int32_t start, length;

  static OCTAVO_PORTABLE Span bad() { return {0, -1}; }
  [[nodiscard]] OCTAVO_PORTABLE bool is_bad() const { return length < 0; }
};

// A tensor's tokens are `lines()` lines of `length` positions: a line for each sequence, or one for all if packed.
struct TokenMap {
  const Span* spans;  // null if every sequence fills its line
  int64_t batch, length;
  bool packed;

  struct Place {
    int64_t sequence;
    int64_t index;  // within the sequence; negative for padding
  };

  [[nodiscard]] OCTAVO_PORTABLE int64_t lines() const { return packed ? 1 : batch; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t tokens() const { return lines() * length; }
  [[nodiscard]] OCTAVO_PORTABLE Span span(int64_t sequence) const {
    return spans != nullptr ? spans[sequence] : Span{0, static_cast<int32_t>(length)};
  }

  // The last sequence for which rank(sequence), which must not decrease, is at most `limit`; or else the first.
  template <class Rank>
  [[nodiscard]] OCTAVO_PORTABLE int64_t last_up_to(int64_t limit, const Rank& rank) const {
    int64_t low = 0;
    for (int64_t high = batch - 1; low < high;) {
      const int64_t middle = (low + high + 1) / 2;
      if (rank(middle) <= limit) {
        low = middle;
      } else {
        high = middle - 1;
      }
    }
    return low;
  }

  // Tokens are numbered line by line.
  [[nodiscard]] OCTAVO_PORTABLE Place locate(int64_t token) const {
    const int64_t sequence = packed ? last_up_to(token, [&](int64_t b) { return spans[b].start; }) : token / length;
    const Span own = span(sequence);
    const int64_t index = token % length - own.start;
    return {sequence, index < own.length ? index : -1};
  }
};

// Spans from running sums of lengths, from a padding mask, or with neither of whole lines. One bad sum spoils all
// spans; a bad row of the mask, its own.
struct MeasureArgs {
  const char* side;  // what follows "cu_seqlens" and "padding" in the inputs' names
  int64_t batch, length;
  bool packed;
  const int32_t* sums;     // [entries], or null
  const int32_t* offsets;  // [entries]: where packed sequences start, or null if there are no gaps
  int64_t entries;         // batch + 1, or 1 for no sequences, which count as one empty one
  const uint8_t* padding;  // [batch, length], not 0 past a sequence's end; or null
  int64_t padding_batch_stride, padding_stride;
  bool needs_a_token;  // a mask that is True throughout is refused, as one in which True keeps
  Span* spans;

  [[nodiscard]] OCTAVO_PORTABLE Span from_sums(int64_t sequence) const {
    const int64_t next = lesser(sequence + 1, entries - 1);
    const int32_t* starts = offsets != nullptr ? offsets : sums;
    const int64_t count = int64_t{sums[next]} - sums[sequence];
    const int64_t start = packed ? starts[sequence] : 0, end = packed ? starts[next] : length;
    if (sums[0] != 0 || count < 0 || start < 0 || start + count > end || end > length) return Span::bad();
    return {static_cast<int32_t>(start), static_cast<int32_t>(count)};
  }

  [[nodiscard]] OCTAVO_PORTABLE bool is_token(int64_t sequence, int64_t position) const {
    return padding == nullptr || padding[sequence * padding_batch_stride + position * padding_stride] == 0;
  }
  [[nodiscard]] OCTAVO_PORTABLE bool follows_padding(int64_t sequence, int64_t position) const {
    return position > 0 && is_token(sequence, position) && !is_token(sequence, position - 1);
  }
};

// The light kernels below are written once. Each of items() is worked on by `lanes` threads, which call apply().

// Each token's row of rotary angles: zeros for padding, and NaN where the table has no such position.
struct TokenAnglesArgs {
  TokenMap map;
  const void* first_positions;  // [batch] of int32 or int64, or null for zeros
  bool wide_positions;
  const float* table;  // dense [positions, width]
  int64_t positions, width;
  float* angles;  // dense [tokens, width]

  [[nodiscard]] OCTAVO_PORTABLE int64_t first_position(int64_t sequence) const {
    if (first_positions == nullptr) return 0;
    return wide_positions ? static_cast<const int64_t*>(first_positions)[sequence]
                          : static_cast<const int32_t*>(first_positions)[sequence];
  }
  [[nodiscard]] OCTAVO_PORTABLE bool fits(int64_t sequence) const {
    const Span span = map.span(sequence);
    const int64_t first = first_position(sequence);
    return span.length == 0 || (!span.is_bad() && first >= 0 && first <= positions - span.length);
  }

  [[nodiscard]] OCTAVO_PORTABLE int64_t items() const { return map.tokens(); }
  OCTAVO_PORTABLE void apply(int64_t token, int lane, int lanes) const {
    const TokenMap::Place place = map.locate(token);
    const bool good = fits(place.sequence);
    const float* row =
        good && place.index >= 0 ? table + (first_position(place.sequence) + place.index) * width : nullptr;
    for (int64_t c = lane; c < width; c += lanes) {
      angles[token * width + c] = row != nullptr ? row[c] : (good ? 0.0F : kNotANumber);
    }
  }
};

// y = residual + x * factor on dense matrices, with one dropout factor for each whole sequence.
struct DropPathArgs {
  TokenMap map;
  bool sequence_first;  // the rows are ordered by position and then by line
  DType dtype;
  int64_t columns;
  const void* x;
  const void* residual;  // or null
  Dropout dropout;
  void* y;

  [[nodiscard]] OCTAVO_PORTABLE int64_t items() const { return map.tokens(); }
  OCTAVO_PORTABLE void apply(int64_t row, int lane, int lanes) const {
    const int64_t sequence = sequence_first ? row % map.batch : map.locate(row).sequence;
    const float factor = dropout.factor(dropout.draw(sequence, 0).word[0]);
    for (int64_t at = row * columns + lane; at < (row + 1) * columns; at += lanes) {
      const float base = residual != nullptr ? load_element(dtype, residual, at) : 0.0F;
      store_element(dtype, y, at, fmaf(load_element(dtype, x, at), factor, base));
    }
  }
};

void run(Cpu, const MeasureArgs& args);
void run(Cuda, const MeasureArgs& args);
void run(Cpu, const TokenAnglesArgs& args);
void run(Cuda, const TokenAnglesArgs& args);
void run(Cpu, const DropPathArgs& args);
void run(Cuda, const DropPathArgs& args);

}  // namespace octavo
