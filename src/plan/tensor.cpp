#include "plan/tensor.h"

#include <algorithm>
#include <array>

#include "runtime/error.h"

namespace octavo {
namespace {

// In the order of DType.
constexpr std::array<DLDataType, 10> kDlpackTypes{{{kDLFloat, 32, 1},
                                                   {kDLFloat, 16, 1},
                                                   {kDLBfloat, 16, 1},
                                                   {kDLFloat8_e4m3fn, 8, 1},
                                                   {kDLFloat8_e5m2, 8, 1},
                                                   {kDLUInt, 8, 1},
                                                   {kDLBool, 8, 1},
                                                   {kDLInt, 32, 1},
                                                   {kDLInt, 64, 1},
                                                   {kDLInt, 8, 1}}};

}  // namespace

std::ostream& operator<<(std::ostream& stream, const Shape& shape) {
  stream << '[';
  for (size_t axis = 0; axis < shape.size(); ++axis) stream << (axis == 0 ? "" : ", ") << shape[axis];
  return stream << ']';
}

std::ostream& operator<<(std::ostream& stream, DType dtype) { return stream << name_of(dtype); }

int64_t count_elements(const Shape& shape) {
  int64_t count = 1;
  bool empty = false;
  for (const int64_t size : shape) {
    require(size >= 0 && size <= kMaxElements / count, "a tensor must have 0 to 2^44 elements, got shape ", shape);
    empty |= size == 0;
    count *= std::max<int64_t>(size, 1);
  }
  return empty ? 0 : count;
}

Shape dense_strides(const Shape& shape) {
  count_elements(shape);
  Shape strides(shape.size());
  int64_t stride = 1;
  for (size_t axis = shape.size(); axis-- > 0;) {
    strides[axis] = stride;
    stride *= std::max<int64_t>(shape[axis], 1);
  }
  return strides;
}

DLDataType to_dlpack(DType dtype) { return kDlpackTypes.at(static_cast<size_t>(dtype)); }

DType from_dlpack(DLDataType dtype, std::string_view name) {
  for (size_t index = 0; index < kDlpackTypes.size(); ++index) {
    const DLDataType known = kDlpackTypes.at(index);
    if (dtype.code == known.code && dtype.bits == known.bits && dtype.lanes == 1) return static_cast<DType>(index);
  }
  constexpr std::array kKinds{"int", "uint", "float", "handle", "bfloat", "complex"};
  fail(OCTAVO_INVALID_DTYPE, name, " has dtype ", dtype.code < kKinds.size() ? kKinds.at(dtype.code) : "unknown",
       static_cast<int>(dtype.bits), ", but Octavo computes in float32, float16 and bfloat16");
}

bool Tensor::is_dense() const {
  if (elements() == 0) return true;
  const Shape dense = dense_strides(shape);
  for (size_t axis = 0; axis < rank(); ++axis) {
    if (shape[axis] > 1 && strides[axis] != dense[axis]) return false;
  }
  return true;
}

bool Tensor::has_aligned_rows() const {
  auto aligned = [&](int64_t elements) { return elements * size_of(dtype) % 16 == 0; };
  for (size_t axis = 0; axis + 1 < rank(); ++axis) {
    if (shape[axis] > 1 && !aligned(strides[axis])) return false;
  }
  return aligned(offset) && (columns() <= 1 || strides.back() == 1);
}

Tensor Tensor::reshape(const Shape& to) const {
  if (!is_dense() || count_elements(to) != elements()) {
    fail(OCTAVO_FAILED, "cannot view shape ", shape, " with strides ", strides, " as ", to);
  }
  return {buffer, dtype, to, dense_strides(to), offset};
}

Tensor Tensor::slice(size_t axis, int64_t start, int64_t count) const {
  Tensor view = *this;
  view.shape.at(axis) = count;
  if (view.elements() > 0) view.offset += start * strides[axis];
  return view;
}

Tensor Tensor::swap_axes(size_t first, size_t second) const {
  Tensor view = *this;
  std::swap(view.shape.at(first), view.shape.at(second));
  std::swap(view.strides.at(first), view.strides.at(second));
  return view;
}

Tensor Tensor::split_axis(size_t axis, int64_t outer, int64_t inner) const {
  Tensor view = *this;
  const auto place = static_cast<std::ptrdiff_t>(axis);
  view.shape.at(axis) = inner;
  view.shape.insert(view.shape.begin() + place, outer);
  view.strides.insert(view.strides.begin() + place, inner * strides[axis]);
  return view;
}

}  // namespace octavo
