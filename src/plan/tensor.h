// A tensor at planning time: a view of a buffer that has no address yet.
#pragma once

#include <octavo/octavo.h>

#include <cstdint>
#include <ostream>
#include <string_view>
#include <vector>

#include "formats/dtype.h"

namespace octavo {

inline constexpr size_t kMaxRank = 8;
// Far past any memory, and small enough that padding, widening and adding sizes cannot overflow.
inline constexpr int64_t kMaxElements = int64_t{1} << 44;

struct Shape : std::vector<int64_t> {
  using vector::vector;
};

std::ostream& operator<<(std::ostream& stream, const Shape& shape);
std::ostream& operator<<(std::ostream& stream, DType dtype);

// Refuses negative sizes and shapes past kMaxElements, in which an empty axis counts as 1.
int64_t count_elements(const Shape& shape);
Shape dense_strides(const Shape& shape);

DLDataType to_dlpack(DType dtype);
DType from_dlpack(DLDataType dtype, std::string_view name);

// A default-constructed tensor is absent, which is how optional arguments are left out.
struct Tensor {
  int buffer = -1;
  DType dtype = DType::kFloat32;
  Shape shape;
  Shape strides;       // in elements
  int64_t offset = 0;  // in elements

  explicit operator bool() const { return buffer >= 0; }
  [[nodiscard]] size_t rank() const { return shape.size(); }
  [[nodiscard]] int64_t elements() const { return count_elements(shape); }
  [[nodiscard]] int64_t rows() const { return count_elements(Shape(shape.begin(), shape.end() - 1)); }
  [[nodiscard]] int64_t columns() const { return shape.back(); }
  [[nodiscard]] bool is_dense() const;
  // Whether every row starts at a multiple of 16 bytes, as vector loads and NVIDIA's libraries need.
  [[nodiscard]] bool has_aligned_rows() const;

  [[nodiscard]] Tensor reshape(const Shape& to) const;  // of a dense tensor
  [[nodiscard]] Tensor slice(size_t axis, int64_t start, int64_t count) const;
  [[nodiscard]] Tensor swap_axes(size_t first, size_t second) const;
  [[nodiscard]] Tensor split_axis(size_t axis, int64_t outer, int64_t inner) const;
};

}  // namespace octavo
