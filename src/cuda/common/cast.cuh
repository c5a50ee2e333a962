// The cast to FP8, with the bytes of formats/minifloat.h.
#pragma once

#include <cuda_fp8.h>

#include "cuda/common/common.cuh"
#include "formats/minifloat.h"

namespace octavo {

// The codes of two values times a scale, the first in the low byte. It is quick from compute capability 8.9 on.
template <DType kFormat, bool kFinite = false>
__device__ __forceinline__ uint16_t cast_pair(float first, float second, float scale) {
  // The instruction saturates Inf. Adding x * 0 turns it into NaN first, and changes no finite value.
  auto scaled = [&](float x) { return kFinite ? x * scale : fmaf(x, 0.0F, x * scale); };
  return __nv_cvt_float2_to_fp8x2({scaled(first), scaled(second)}, __NV_SATFINITE,
                                  kFormat == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
}

#if __CUDA_ARCH__ >= 890
// The codes of pack * scale, the first in the lowest byte.
template <DType kFormat, bool kFinite = false, class T>
__device__ __forceinline__ uint2 cast_pack(const Pack<T>& pack, float scale) {
  uint32_t pairs[kPack / 2];
#pragma unroll
  for (int i = 0; i < kPack; i += 2) pairs[i / 2] = cast_pair<kFormat, kFinite>(pack[i], pack[i + 1], scale);
  return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
}
#else
template <DType kFormat, bool kFinite = false, class T>
__device__ __noinline__ uint2 cast_pack(Pack<T> pack, float scale) {
  using Format = std::conditional_t<kFormat == DType::kE4M3, E4M3, E5M2>;
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) words[i / 4] |= Format::cast(pack[i], scale) << (i % 4 * 8);
  return {words[0], words[1]};
}
#endif

template <DType kFormat>
__device__ __forceinline__ void decode_pack(uint2 codes, float (&values)[kPack]) {
#pragma unroll
  for (int i = 0; i < kPack; i += 2) {
    const auto pair = static_cast<uint16_t>((i < 4 ? codes.x : codes.y) >> (i % 4 * 8));
    const __half2 halves = __nv_cvt_fp8x2_to_halfraw2(pair, kFormat == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
    values[i] = __low2float(halves), values[i + 1] = __high2float(halves);
  }
}

// Transposes the 4 x 4 bytes of four words.
__device__ __forceinline__ void transpose_bytes(uint32_t (&words)[4]) {
  const uint32_t low01 = __byte_perm(words[0], words[1], 0x5140), high01 = __byte_perm(words[0], words[1], 0x7362);
  const uint32_t low23 = __byte_perm(words[2], words[3], 0x5140), high23 = __byte_perm(words[2], words[3], 0x7362);
  words[0] = __byte_perm(low01, low23, 0x5410);
  words[1] = __byte_perm(low01, low23, 0x7632);
  words[2] = __byte_perm(high01, high23, 0x5410);
  words[3] = __byte_perm(high01, high23, 0x7632);
}

}  // namespace octavo
