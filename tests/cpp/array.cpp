#include "array.h"

#include <bit>
#include <cmath>
#include <cstring>
#include <random>
#include <stdexcept>

namespace octavo::tests {
namespace {

// The value of a code with no sign, as if every code were finite.
double magnitude(const Format& format, uint32_t code) {
  const uint32_t one = 1U << format.mantissa_bits;
  const auto field = static_cast<int>(code / one);
  const int bias = (1 << (format.exponent_bits - 1)) - 1;
  return std::ldexp(field == 0 ? code : one + code % one, std::max(field, 1) - bias - format.mantissa_bits);
}

uint32_t sign_bit(const Format& format) { return 1U << (format.exponent_bits + format.mantissa_bits); }

std::mt19937& generator() {
  static std::mt19937 instance;
  return instance;
}

}  // namespace

DLDataType Format::dlpack() const { return {dlpack_code, static_cast<uint8_t>(1 + exponent_bits + mantissa_bits), 1}; }

double Format::decode(uint32_t code) const {
  const uint32_t unsigned_code = code % sign_bit(*this);
  const double sign = code == unsigned_code ? 1 : -1;
  if (unsigned_code <= largest) return sign * magnitude(*this, unsigned_code);
  return has_infinity && unsigned_code == largest + 1 ? sign * HUGE_VAL : std::nan("");
}

uint32_t Format::nearest(double value, bool saturate) const {
  if (std::isnan(value)) return sign_bit(*this) - 1;
  const double target = std::fabs(value);
  uint32_t below = 0, above = saturate ? largest : largest + 1;
  while (above - below > 1) {
    const uint32_t middle = below + (above - below) / 2;
    (magnitude(*this, middle) <= target ? below : above) = middle;
  }
  const double tie = (magnitude(*this, below) + magnitude(*this, above)) / 2;
  const bool down = target < tie || (target == tie && below % 2 == 0);
  return (down ? below : above) + (std::signbit(value) ? sign_bit(*this) : 0);
}

int64_t product(const Sizes& shape) {
  int64_t count = 1;
  for (const int64_t size : shape) count *= size;
  return count;
}

Array Array::of_codes(const Format& format, const Sizes& shape, const std::vector<uint32_t>& codes) {
  Array array{format.dlpack(), shape};
  const size_t size = array.dtype.bits / 8;
  array.bytes.resize(codes.size() * size);
  for (size_t i = 0; i < codes.size(); ++i) std::memcpy(&array.bytes[i * size], &codes[i], size);
  return array;
}

Array Array::of(const Format& format, const Sizes& shape, const Doubles& values) {
  std::vector<uint32_t> codes(values.size());
  for (size_t i = 0; i < values.size(); ++i) {
    const bool native = format.largest == kFloat32.largest;
    codes[i] = native ? std::bit_cast<uint32_t>(static_cast<float>(values[i])) : format.nearest(values[i], false);
  }
  return of_codes(format, shape, codes);
}

Array Array::random(const Format& format, const Sizes& shape, double scale) {
  Doubles values(product(shape));
  for (double& value : values) value = scale * (static_cast<double>(generator()()) * 0x1p-31 - 1);
  return of(format, shape, values);
}

void Array::restart_random() { generator().seed(); }

Array Array::seed(int64_t value) {
  Array array{{kDLInt, 64, 1}, {2}, {}, std::vector<uint8_t>(2 * sizeof value)};
  std::memcpy(array.bytes.data(), &value, sizeof value);
  return array;
}

const Format& Array::format() const {
  for (const Format* format : {&kFloat32, &kFloat16, &kBFloat16, &kE4M3, &kE5M2}) {
    if (format->dlpack_code == dtype.code && format->dlpack().bits == dtype.bits) return *format;
  }
  throw std::logic_error("the array does not hold floating-point numbers");
}

std::vector<uint32_t> Array::codes() const {
  std::vector<uint32_t> result(product(shape));
  const size_t size = dtype.bits / 8;
  for (int64_t i = 0; i < std::ssize(result); ++i) {
    int64_t place = strides.empty() ? i : 0;
    int64_t rest = i;
    for (size_t axis = strides.size(); axis-- > 0; rest /= shape[axis]) place += rest % shape[axis] * strides[axis];
    std::memcpy(&result[i], &bytes.at(place * size), size);
  }
  return result;
}

Doubles Array::values() const {
  const Format& own = format();
  Doubles result;
  for (const uint32_t code : codes()) result.push_back(own.decode(code));
  return result;
}

}  // namespace octavo::tests
