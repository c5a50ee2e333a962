// A task loads one tile in FP32, and quantizes the rows of its transpose and its own.
#include "contracts/block_scaled.h"

#include <array>
#include <memory>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/error.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

constexpr int64_t kTile = kTileRows;

struct Square {
  float values[kTile][kTile];
  uint32_t amaxes[kTile][kTile / kNvBlock];  // of each block, as bits

  [[nodiscard]] std::unique_ptr<Square> transposed() const {
    auto result = std::make_unique<Square>();
    for (int64_t r = 0; r < kTile; ++r) {
      for (int64_t c = 0; c < kTile; ++c) result->values[r][c] = values[c][r];
    }
    return result;
  }

  void measure(const Quantizer& quantizer) {
    const int64_t block = quantizer.block();
    const int64_t height = quantizer.square ? block : 1;
    for (int64_t first = 0; first < kTile; first += height) {
      for (int64_t b = 0; b < kTile / block; ++b) {
        uint32_t bits = 0;
        for (int64_t r = first; r < first + height; ++r) bits = largest_magnitude(&values[r][b * block], block, bits);
        for (int64_t r = first; r < first + height; ++r) amaxes[r][b] = bits;
      }
    }
  }
};

// In these two the square starts at (row, column) of the copy.
void store_nv_blocks(const BlockArgs& args, int direction, const Square& square, int64_t row, int64_t column) {
  const BlockSink& sink = args.sinks[0];
  const int64_t height = sink.quantizer.square ? kNvBlock : 1;
  for (int64_t first = 0; first < kTile; first += height) {
    for (int64_t c = 0; c < kTile; c += kNvBlock) {
      const float amax = from_bits(square.amaxes[first][c / kNvBlock]);
      double gain = 0;
      for (int64_t r = first; r < first + height && sink.quantizer.four_over_six != FourOverSix::kOff; ++r) {
        gain += gain_at_four(sink, sink.copies[direction], row + r, column + c, &square.values[r][c], amax);
      }
      vectorized([&](auto /*vectors*/) {
        for (int64_t r = first; r < first + height; ++r) {
          store_nv_block(args, sink, direction, row + r, column + c, &square.values[r][c], amax, gain > 0);
        }
      });
    }
  }
}

// Like mx_scale() and fp32_scale().
float int8_scale(const BlockSink& sink, const BlockCopy& copy, int64_t row, int64_t column, float /*amax*/) {
  if (row >= copy.layout.rows || is_finite(copy.measured[row])) return outer_scale(sink, copy, row, column);
  if (column == 0) copy.scale_inv[row] = NAN;
  return NAN;
}

// It leaves the square transformed, if the copy is.
void quantize_rows(const BlockArgs& args, int direction, Square& square, int64_t row, int64_t column) {
  const BlockSink& sink = args.sinks[0];
  const BlockCopy& copy = sink.copies[direction];
  const ScaleLayout& layout = copy.layout;
  if (args.measure ? copy.amax == nullptr : copy.codes == nullptr) return;
  if (copy.hadamard) {
    for (auto& values : square.values) {
      for (int64_t c = 0; c < kTile; c += kNvBlock) hadamard_transform(values + c);
    }
  }
  if (sink.quantizer.rotates()) {
    for (auto& values : square.values) rotate(values, kTile);
  }
  square.measure(sink.quantizer.of_copy(direction == 1));
  if (!args.measure && sink.quantizer.scheme == Scheme::kNv)
    return store_nv_blocks(args, direction, square, row, column);
  const int64_t block = sink.quantizer.block();
  const auto scale_at =
      sink.quantizer.rotates() ? int8_scale : (sink.quantizer.scheme == Scheme::kMx ? mx_scale : fp32_scale);
  for (int64_t r = 0; r < kTile; ++r) {
    for (int64_t c = 0; c < kTile; c += block) {
      const uint32_t bits = square.amaxes[r][c / block];
      const float* values = &square.values[r][c];
      const bool inside = row + r < layout.rows && column + c < layout.columns;
      if (args.measure) {
        if (inside) fold_amax(copy.amax + (copy.scales_rows ? row + r : 0), bits);
      } else {
        const float scale = scale_at(sink, copy, row + r, column + c, from_bits(bits));
        if (!inside) continue;
        cast(sink.quantizer.format, values, lesser(block, layout.columns - column - c), scale,
             copy.codes + (row + r) * layout.columns + column + c);
      }
    }
  }
}

void quantize_tile(const BlockArgs& args, int64_t row, int64_t column) {
  const BlockSink& sink = args.sinks[0];
  const int64_t rows = lesser(kTile, args.rows - row);
  const int64_t columns = lesser(kTile, args.columns - column);
  const auto square = std::make_unique<Square>();
  for (int64_t r = 0; r < rows; ++r) {
    const RowPart part = args.part_of(row + r);
    load(args.dtype, part.x, (row + r - part.first_row) * args.x_stride + column, columns, square->values[r]);
  }
  if (sink.tile_sums != nullptr) {
    std::array<float, kTile> sums{};
    for (const float* values : square->values)
      for_each(kTile, [=, to = sums.data()](int64_t i) { to[i] += values[i]; });
    store(DType::kFloat32, sink.tile_sums, row / kTile * sink.columns + column, columns, sums.data());
  }
  if (sink.copies[1].codes != nullptr || sink.copies[1].amax != nullptr) {
    quantize_rows(args, 1, *square->transposed(), column, row);
  }
  quantize_rows(args, 0, *square, row, column);
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const BlockArgs& args) {
  if (args.gate.is_shut()) return;
  if (args.producer != Producer::kCopy) fail(OCTAVO_FAILED, "the CPU fuses no producer with block scaling");
  const int64_t across = ceil_div(args.columns, cpu::kTile);
  parallel_for(ceil_div(args.rows, cpu::kTile) * across,
               [&](int64_t task) { cpu::quantize_tile(args, task / across * cpu::kTile, task % across * cpu::kTile); });
}

}  // namespace octavo
