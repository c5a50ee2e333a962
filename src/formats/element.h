// Single elements of an array whose floating-point type is known only at run time.
#pragma once

#include "formats/minifloat.h"

namespace octavo {

OCTAVO_PORTABLE float load_element(DType dtype, const void* data, int64_t index) {
  if (dtype == DType::kFloat32) return static_cast<const float*>(data)[index];
  const uint16_t code = static_cast<const uint16_t*>(data)[index];
  return dtype == DType::kFloat16 ? Float16::decode(code) : decode_bfloat16(code);
}

OCTAVO_PORTABLE void store_element(DType dtype, void* data, int64_t index, float value) {
  if (dtype == DType::kFloat32) {
    static_cast<float*>(data)[index] = value;
  } else {
    static_cast<uint16_t*>(data)[index] = dtype == DType::kFloat16 ? encode_float16(value) : encode_bfloat16(value);
  }
}

}  // namespace octavo
