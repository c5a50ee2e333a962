#include "contracts/dequantize.h"

#include <array>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

constexpr int64_t kWidth = 512;
using Row = std::array<float, kWidth>;

// Calls body(row, column, count) on pieces of at most kWidth columns that cover a matrix.
template <class Body>
void for_each_piece(int64_t rows, int64_t columns, const Body& body) {
  if (columns == 0) return;
  const int64_t height = ceil_div(kTaskElements, columns);
  parallel_for(ceil_div(rows, height), [&](int64_t task) {
    for (int64_t row = task * height; row < lesser(rows, (task + 1) * height); ++row) {
      for (int64_t column = 0; column < columns; column += kWidth) body(row, column, lesser(kWidth, columns - column));
    }
  });
}

void dequantize(const DequantizeArgs& args, int64_t row, int64_t column, int64_t count) {
  const int64_t first = row * args.layout.columns + column;
  Row piece;
  float* values = piece.data();
  if (args.quantizer.scheme == Scheme::kNv) {
    for_each(count / 2, [=, pairs = args.codes + first / 2](int64_t i) {
      values[2 * i] = E2M1::decode(pairs[i]);
      values[2 * i + 1] = E2M1::decode(pairs[i] >> 4U);
    });
  } else {
    load(args.quantizer.format, args.codes, first, count, values);
    if (args.quantizer.rotates()) rotate_back(values, count);
  }
  const float outer = args.scale_inv.at(row);
  for (int64_t start = 0; start < count; start += kQuantizedPadding) {
    const float scale = args.block_scale(row, column + start);
    for (int64_t i = start; i < start + kQuantizedPadding; ++i) values[i] = values[i] * scale * outer;
  }
  store(args.dtype, args.to, first, count, values);
}

void rescale(const RescaleArgs& args, int64_t row, int64_t column, int64_t count) {
  const int64_t first = row * args.columns + column;
  const float* product = args.product + row * args.stride + column;
  Row values;
  Row addend;
  for (int64_t i = 0; i < count; ++i) values[i] = args.scaled(product[i], row, column + i);
  auto add = [&](const void* data, int64_t start) {
    if (data == nullptr) return;
    load(args.dtype, data, start, count, addend.data());
    for_each(count, [to = values.data(), from = addend.data()](int64_t i) { to[i] += from[i]; });
  };
  add(args.bias, column);
  add(args.residual, first);
  store(args.dtype, args.d, first, count, values.data());
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const DequantizeArgs& args) {
  cpu::for_each_piece(args.layout.rows, args.layout.columns, [&](auto... piece) { cpu::dequantize(args, piece...); });
}

void run(Cpu /*cpu*/, const RescaleArgs& args) {
  cpu::for_each_piece(args.rows, args.columns, [&](auto... piece) { cpu::rescale(args, piece...); });
}

}  // namespace octavo
