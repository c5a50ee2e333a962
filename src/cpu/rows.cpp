#include "cpu/rows.h"

#include "cpu/simd.h"
#include "formats/int8.h"
#include "formats/minifloat.h"
#include "runtime/error.h"

namespace octavo::cpu {

void load(DType dtype, const void* data, int64_t first, int64_t count, float* values) {
  if (count == 0) return;
  const void* start = element(data, dtype, first);
  const auto* halves = static_cast<const uint16_t*>(start);
  const auto* bytes = static_cast<const uint8_t*>(start);
  switch (dtype) {
    case DType::kFloat32:
      memcpy(values, start, count * sizeof(float));
      return;
    case DType::kFloat16:
      return for_each(count, [=](int64_t i) { values[i] = Float16::decode(halves[i]); });
    case DType::kBFloat16:
      return for_each(count, [=](int64_t i) { values[i] = decode_bfloat16(halves[i]); });
    case DType::kE4M3:
      return for_each(count, [=](int64_t i) { values[i] = E4M3::decode(bytes[i]); });
    case DType::kE5M2:
      return for_each(count, [=](int64_t i) { values[i] = E5M2::decode(bytes[i]); });
    case DType::kInt8:
      return for_each(count, [=, codes = static_cast<const int8_t*>(start)](int64_t i) { values[i] = codes[i]; });
    default:
      fail(OCTAVO_FAILED, "the CPU back end cannot compute on ", name_of(dtype));
  }
}

void store(DType dtype, void* data, int64_t first, int64_t count, const float* values) {
  if (count == 0) return;
  void* start = element(data, dtype, first);
  auto* halves = static_cast<uint16_t*>(start);
  switch (dtype) {
    case DType::kFloat32:
      memcpy(start, values, count * sizeof(float));
      return;
    case DType::kFloat16:
      return for_each(count, [=](int64_t i) { halves[i] = encode_float16(values[i]); });
    case DType::kBFloat16:
      return for_each(count, [=](int64_t i) { halves[i] = encode_bfloat16(values[i]); });
    default:
      fail(OCTAVO_FAILED, "the CPU back end cannot round to ", name_of(dtype));
  }
}

void round_to(DType dtype, int64_t count, float* values) {
  if (dtype == DType::kFloat16) {
    for_each(count, [=](int64_t i) { values[i] = Float16::decode(encode_float16(values[i])); });
  } else if (dtype == DType::kBFloat16) {
    for_each(count, [=](int64_t i) { values[i] = decode_bfloat16(encode_bfloat16(values[i])); });
  }
}

void cast(DType format, const float* values, int64_t count, float scale, uint8_t* codes) {
  if (format == DType::kE4M3) {
    for_each(count, [=](int64_t i) { codes[i] = static_cast<uint8_t>(E4M3::cast(values[i], scale)); });
  } else if (format == DType::kE5M2) {
    for_each(count, [=](int64_t i) { codes[i] = static_cast<uint8_t>(E5M2::cast(values[i], scale)); });
  } else {
    for_each(count, [=](int64_t i) { codes[i] = static_cast<uint8_t>(Int8::cast(values[i], scale)); });
  }
}

void rotate(float* values, int64_t count) {
  vectorized([=](auto /*vectors*/) {
    for (int64_t first = 0; first < count; first += kRotationBlock) rotate_block(values + first);
  });
}

void rotate_back(float* values, int64_t count) {
  vectorized([=](auto /*vectors*/) {
    for (int64_t first = 0; first < count; first += kRotationBlock) rotate_block_back(values + first);
  });
}

uint32_t largest_magnitude(const float* values, int64_t count, uint32_t bits) {
  return vectorized([=](auto /*vectors*/) {
    uint32_t largest = bits;
    for (int64_t i = 0; i < count; ++i) largest = greater(largest, magnitude_bits(values[i]));
    return largest;
  });
}

void fold_amax(float* amax, uint32_t bits) {
  float wanted = from_bits(bits);
  float seen = 0;
  __atomic_load(amax, &seen, __ATOMIC_RELAXED);
  while (magnitude_bits(seen) < bits) {
    if (__atomic_compare_exchange(amax, &seen, &wanted, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)) return;
  }
}

}  // namespace octavo::cpu
