// A small FP32 matrix that stays in cache, and the one matrix product behind both the GEMM and attention.
#pragma once

#include <vector>

#include "formats/dtype.h"

namespace octavo::cpu {

// Both axes are padded, so that no loop needs an edge case. The padding holds anything and never reaches a result.
class Tile {
 public:
  static constexpr int64_t kPadding = 32;

  // Keeps its memory from shape to shape, but not its values.
  void reshape(int64_t rows, int64_t columns);
  void zeros(int64_t rows, int64_t columns);
  // Row r starts at data[first + r * stride].
  void load(DType dtype, const void* data, int64_t first, int64_t stride, int64_t rows, int64_t columns);
  void store(DType dtype, void* data, int64_t first, int64_t stride) const;
  void transpose_of(const Tile& other);

  // Adds a * b, or a^T * b.
  void add_product(const Tile& a, const Tile& b) { multiply(a.row(0), a.stride_, 1, b); }
  void add_transposed_product(const Tile& a, const Tile& b) { multiply(a.row(0), 1, a.stride_, b); }

  [[nodiscard]] int64_t rows() const { return rows_; }
  [[nodiscard]] int64_t columns() const { return columns_; }
  [[nodiscard]] float* row(int64_t r) { return memory_.data() + start_ + r * stride_; }
  [[nodiscard]] const float* row(int64_t r) const { return memory_.data() + start_ + r * stride_; }

 private:
  void multiply(const float* a, int64_t a_row_stride, int64_t a_depth_stride, const Tile& b);

  std::vector<float> memory_;
  int64_t start_ = 0, rows_ = 0, columns_ = 0, stride_ = 0;
};

}  // namespace octavo::cpu
