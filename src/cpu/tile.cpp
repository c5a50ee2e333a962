#include "cpu/tile.h"

#include <algorithm>

#include "cpu/rows.h"
#include "cpu/simd.h"

namespace octavo::cpu {
namespace {

constexpr int64_t kLineFloats = 16;

template <int kLanes>
struct Register {
  using Floats [[gnu::vector_size(kLanes * sizeof(float)), gnu::may_alias]] = float;
};

// c[r, j] += sum over k of a[r, k] * b[k, j], for kRows rows and two vectors of columns held in registers. Each sum
// runs in the order of k, wherever its element lies in a tile.
template <int kLanes, int kRows>
void multiply_block(const float* a, int64_t a_row_stride, int64_t a_depth_stride, const float* b, int64_t b_stride,
                    int64_t depth, float* c, int64_t c_stride) {
  using Floats = typename Register<kLanes>::Floats;
  Floats sums[kRows][2] = {};
  for (int64_t k = 0; k < depth; ++k) {
    const auto* right = reinterpret_cast<const Floats*>(b + k * b_stride);
#pragma GCC unroll 8
    for (int r = 0; r < kRows; ++r) {
      const float left = a[r * a_row_stride + k * a_depth_stride];
      sums[r][0] += left * right[0];
      sums[r][1] += left * right[1];
    }
  }
#pragma GCC unroll 8
  for (int r = 0; r < kRows; ++r) {
    auto* result = reinterpret_cast<Floats*>(c + r * c_stride);
    result[0] += sums[r][0];
    result[1] += sums[r][1];
  }
}

void transpose_4x4(const float* from, int64_t from_stride, float* to, int64_t to_stride) {
  using Floats = Register<4>::Floats;
  auto read = [=](int64_t r) { return *reinterpret_cast<const Floats*>(from + r * from_stride); };
  auto write = [=](int64_t r, Floats values) { *reinterpret_cast<Floats*>(to + r * to_stride) = values; };
  auto zip_low = [](Floats x, Floats y) { return Floats{x[0], y[0], x[1], y[1]}; };
  auto zip_high = [](Floats x, Floats y) { return Floats{x[2], y[2], x[3], y[3]}; };
  const Floats even_low = zip_low(read(0), read(2)), even_high = zip_high(read(0), read(2));
  const Floats odd_low = zip_low(read(1), read(3)), odd_high = zip_high(read(1), read(3));
  write(0, zip_low(even_low, odd_low));
  write(1, zip_high(even_low, odd_low));
  write(2, zip_low(even_high, odd_high));
  write(3, zip_high(even_high, odd_high));
}

}  // namespace

void Tile::reshape(int64_t rows, int64_t columns) {
  rows_ = rows;
  columns_ = columns;
  // An odd number of cache lines, so that a walk down a column uses every set of the cache.
  stride_ = round_up(columns, kPadding) + kLineFloats;
  const auto needed = static_cast<size_t>(round_up(greater<int64_t>(rows, 1), kPadding) * stride_ + kLineFloats);
  if (memory_.size() < needed) memory_.resize(needed);
  const auto address = static_cast<int64_t>(reinterpret_cast<uintptr_t>(memory_.data()) / sizeof(float));
  start_ = round_up(address, kLineFloats) - address;
}

void Tile::zeros(int64_t rows, int64_t columns) {
  reshape(rows, columns);
  std::fill_n(row(0), rows * stride_, 0.0F);
}

void Tile::load(DType dtype, const void* data, int64_t first, int64_t stride, int64_t rows, int64_t columns) {
  reshape(rows, columns);
  for (int64_t r = 0; r < rows; ++r) cpu::load(dtype, data, first + r * stride, columns, row(r));
}

void Tile::store(DType dtype, void* data, int64_t first, int64_t stride) const {
  for (int64_t r = 0; r < rows_; ++r) cpu::store(dtype, data, first + r * stride, columns_, row(r));
}

void Tile::transpose_of(const Tile& other) {
  reshape(other.columns_, other.rows_);
  vectorized([from = other.row(0), from_stride = other.stride_, to = row(0), stride = stride_, rows = rows_,
              columns = columns_](auto /*vectors*/) {
    for (int64_t r = 0; r < rows; r += 4) {
      for (int64_t c = 0; c < columns; c += 4) {
        transpose_4x4(from + c * from_stride + r, from_stride, to + r * stride + c, stride);
      }
    }
  });
}

void Tile::multiply(const float* a, int64_t a_row_stride, int64_t a_depth_stride, const Tile& b) {
  vectorized([&]<class Vectors>(Vectors /*vectors*/) {
    constexpr int kRows = Vectors::kRegisters / 4;  // the sums take half of the registers
    for (int64_t c = 0; c < columns_; c += 2 * Vectors::kLanes) {
      for (int64_t r = 0; r < rows_; r += kRows) {
        multiply_block<Vectors::kLanes, kRows>(a + r * a_row_stride, a_row_stride, a_depth_stride, b.row(0) + c,
                                               b.stride_, b.rows_, row(r) + c, stride_);
      }
    }
  });
}

}  // namespace octavo::cpu
