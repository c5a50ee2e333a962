// Element types.
#pragma once

#include <cstdint>

#include "formats/portable.h"

namespace octavo {

enum class DType : uint8_t { kFloat32, kFloat16, kBFloat16, kE4M3, kE5M2, kUInt8, kBool, kInt32, kInt64, kInt8 };

OCTAVO_PORTABLE constexpr int64_t size_of(DType dtype) {
  switch (dtype) {
    case DType::kInt64:
      return 8;
    case DType::kFloat32:
    case DType::kInt32:
      return 4;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    default:
      return 1;
  }
}

// The types that layers compute in.
constexpr bool is_float(DType dtype) { return dtype <= DType::kBFloat16; }
constexpr bool is_fp8(DType dtype) { return dtype == DType::kE4M3 || dtype == DType::kE5M2; }
// The formats that hold one quantized value in a byte.
constexpr bool is_8_bit_code(DType dtype) { return is_fp8(dtype) || dtype == DType::kInt8; }

constexpr const char* name_of(DType dtype) {
  constexpr const char* kNames[] = {"float32", "float16", "bfloat16", "e4m3",  "e5m2",
                                    "uint8",   "bool",    "int32",    "int64", "int8"};
  return kNames[static_cast<int>(dtype)];
}

}  // namespace octavo
