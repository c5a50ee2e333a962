// The cast to FP8, with the bytes of formats/minifloat.h.
#pragma once

#include <cuda_fp8.h>

#include "cuda/common.cuh"
#include "formats/minifloat.h"

namespace octavo {

#if __CUDA_ARCH__ >= 890
// The codes of pack * scale, the first in the lowest byte.
template <DType kFormat, class T>
__device__ __forceinline__ uint2 cast_pack(const Pack<T>& pack, float scale) {
  uint32_t pairs[kPack / 2];
#pragma unroll
  for (int i = 0; i < kPack; i += 2) {
    // The instruction saturates Inf. Adding x * 0 turns it into NaN first, and changes no finite value.
    const float2 scaled{fmaf(pack[i], 0.0F, pack[i] * scale), fmaf(pack[i + 1], 0.0F, pack[i + 1] * scale)};
    pairs[i / 2] = __nv_cvt_float2_to_fp8x2(scaled, __NV_SATFINITE, kFormat == DType::kE4M3 ? __NV_E4M3 : __NV_E5M2);
  }
  return {__byte_perm(pairs[0], pairs[1], 0x5410), __byte_perm(pairs[2], pairs[3], 0x5410)};
}
#else
template <DType kFormat, class T>
__device__ __noinline__ uint2 cast_pack(Pack<T> pack, float scale) {
  using Format = std::conditional_t<kFormat == DType::kE4M3, E4M3, E5M2>;
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) words[i / 4] |= Format::cast(pack[i], scale) << (i % 4 * 8);
  return {words[0], words[1]};
}
#endif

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
