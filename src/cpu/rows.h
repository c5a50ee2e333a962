// Vectorized steps on a run of consecutive elements. The CPU kernels compute in FP32 between a load and a store.
#pragma once

#include <cstddef>

#include "formats/dtype.h"

namespace octavo::cpu {

// About how many elements make a task worth handing to a thread.
inline constexpr int64_t kTaskElements = 16384;

inline const std::byte* element(const void* data, DType dtype, int64_t index) {
  return static_cast<const std::byte*>(data) + index * size_of(dtype);
}
inline std::byte* element(void* data, DType dtype, int64_t index) {
  return static_cast<std::byte*>(data) + index * size_of(dtype);
}

// Decodes data[first] to data[first + count - 1], of any floating-point type or of INT8.
void load(DType dtype, const void* data, int64_t first, int64_t count, float* values);
// Rounds to FP32, FP16 or BF16 and writes there.
void store(DType dtype, void* data, int64_t first, int64_t count, const float* values);
// Leaves what a store and a load would give.
void round_to(DType dtype, int64_t count, float* values);
// The FP8 or INT8 codes of values * scale.
void cast(DType format, const float* values, int64_t count, float scale, uint8_t* codes);
// INT8's rotation and its inverse, on whole blocks.
void rotate(float* values, int64_t count);
void rotate_back(float* values, int64_t count);

// The larger of `bits` and the largest magnitude_bits of the values.
uint32_t largest_magnitude(const float* values, int64_t count, uint32_t bits);
// Raises *amax to that magnitude. Threads may share an amax.
void fold_amax(float* amax, uint32_t bits);

}  // namespace octavo::cpu
