// Arrays of numbers in any format. Formats are read from their definitions, and share no code with the library's.
#pragma once

#include <dlpack/dlpack.h>

#include <cstdint>
#include <vector>

namespace octavo::tests {

using Sizes = std::vector<int64_t>;
using Doubles = std::vector<double>;

struct Format {
  const char* name;
  uint8_t dlpack_code;
  int exponent_bits, mantissa_bits;
  uint32_t largest;  // the largest finite code
  bool has_infinity;

  [[nodiscard]] DLDataType dlpack() const;
  [[nodiscard]] double decode(uint32_t code) const;
  // The nearest code, found by search, with ties to even. Overflow gives the largest code, or Inf.
  [[nodiscard]] uint32_t nearest(double value, bool saturate) const;
};

inline constexpr Format kFloat32{"float32", kDLFloat, 8, 23, 0x7F7FFFFF, true};
inline constexpr Format kFloat16{"float16", kDLFloat, 5, 10, 0x7BFF, true};
inline constexpr Format kBFloat16{"bfloat16", kDLBfloat, 8, 7, 0x7F7F, true};
inline constexpr Format kE4M3{"e4m3", kDLFloat8_e4m3fn, 4, 3, 0x7E, false};
inline constexpr Format kE5M2{"e5m2", kDLFloat8_e5m2, 5, 2, 0x7B, true};

int64_t product(const Sizes& shape);

struct Array {
  DLDataType dtype{};
  Sizes shape;
  Sizes strides;  // empty if dense
  std::vector<uint8_t> bytes;

  static Array of(const Format& format, const Sizes& shape, const Doubles& values);
  static Array of_codes(const Format& format, const Sizes& shape, const std::vector<uint32_t>& codes);
  // Uniform in [-scale, scale]. Each call gives other values, and each test the same ones whenever it runs.
  static Array random(const Format& format, const Sizes& shape, double scale = 1);
  static Array seed(int64_t value);
  static void restart_random();

  // A view of the same bytes.
  [[nodiscard]] Array transposed() const { return {dtype, {shape[1], shape[0]}, {1, shape[1]}, bytes}; }
  [[nodiscard]] const Format& format() const;
  // In row-major order.
  [[nodiscard]] std::vector<uint32_t> codes() const;
  [[nodiscard]] Doubles values() const;
};

}  // namespace octavo::tests
