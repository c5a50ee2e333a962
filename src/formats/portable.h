// What code shared by the host and the device needs.
#pragma once

#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define OCTAVO_PORTABLE __host__ __device__ __forceinline__
#else
#define OCTAVO_PORTABLE inline
#endif

// Unrolls a loop on the device, where an array stays in registers only if its indices are constants.
#ifdef __CUDA_ARCH__
#define OCTAVO_UNROLL _Pragma("unroll")
#else
#define OCTAVO_UNROLL
#endif

namespace octavo {

inline constexpr float kLargestFloat = 3.402823466e+38F;
inline constexpr float kInfinity = INFINITY;

OCTAVO_PORTABLE uint32_t to_bits(float value) {
  uint32_t bits = 0;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

OCTAVO_PORTABLE float from_bits(uint32_t bits) {
  float value = 0;
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Ordered like |value| as an integer, with NaN above Inf, so a maximum of these loses neither.
OCTAVO_PORTABLE uint32_t magnitude_bits(float value) { return to_bits(value) & 0x7FFFFFFFU; }
OCTAVO_PORTABLE bool is_finite(float value) { return magnitude_bits(value) < 0x7F800000U; }

OCTAVO_PORTABLE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
OCTAVO_PORTABLE constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// std::min and std::max take references, which device code cannot bind to constants.
template <class T>
OCTAVO_PORTABLE constexpr T lesser(T a, T b) {
  return b < a ? b : a;
}
template <class T>
OCTAVO_PORTABLE constexpr T greater(T a, T b) {
  return a < b ? b : a;
}

// e^x to about 2e-7. The host version has no branch and no call, so that loops over it vectorize.
OCTAVO_PORTABLE float exponential(float x) {
#ifdef __CUDA_ARCH__
  float result;  // __expf would spend three more instructions on subnormal results
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x * 1.44269504F));
  return result;
#else
  const float clamped = greater(lesser(x, 88.0F), -87.0F);
  constexpr float kRounder = 12582912.0F;  // 1.5 * 2^23: adding it leaves the nearest integer in the low bits
  const float shifted = clamped * 1.44269504F + kRounder;
  const float n = shifted - kRounder;
  const float r = (clamped - n * 0.693359375F) + n * 2.12194440e-4F;  // ln 2 in two parts
  float series = 1.0F / 5040;
  series = series * r + 1.0F / 720;
  series = series * r + 1.0F / 120;
  series = series * r + 1.0F / 24;
  series = series * r + 1.0F / 6;
  series = series * r + 0.5F;
  series = series * r + 1.0F;
  series = series * r + 1.0F;
  const float result = series * from_bits((to_bits(shifted) + 127U) << 23U);
  return x < -87.0F ? 0.0F : (x > 88.0F ? kInfinity : result);
#endif
}

}  // namespace octavo
