// Products of small tiles in shared memory, by one warp: on tensor cores for 16-bit types, by FMA otherwise.
//
// A result is a row of 16 x 8 fragments. Lane l holds rows l / 4 and l / 4 + 8 and columns 2 * (l % 4) and the next:
// [0] and [1] are the first row's, [2] and [3] the second's.
#pragma once

#include "cuda/common/common.cuh"

namespace octavo {

// 64 rows of 256 bytes. The 16 spare bytes put successive rows in different banks.
template <class T>
struct alignas(16) Tile {
  static constexpr int kRows = 64, kColumns = 256 / sizeof(T);
  T values[kRows][kColumns + 16 / sizeof(T)];
};

using Fragment = float[4];

#if __CUDA_ARCH__ >= 800
template <class T>
inline constexpr bool kOnTensorCores = sizeof(T) == 2;
#else
template <class T>
inline constexpr bool kOnTensorCores = std::is_same_v<T, __half>;
#endif

// Four 8 x 8 matrices. Lanes 8m to 8m + 7 point at the rows of matrix m.
template <bool kTransposed>
__device__ __forceinline__ void ldmatrix(const void* row, uint32_t (&to)[4]) {
  const auto address = static_cast<uint32_t>(__cvta_generic_to_shared(row));
  if constexpr (kTransposed) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  } else {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
  }
}

// c += a[16 x 16] * b[16 x 8]
template <class T>
__device__ __forceinline__ void mma_sync(Fragment& c, const uint32_t (&a)[4], uint32_t b0, uint32_t b1) {
#if __CUDA_ARCH__ >= 800
#define OCTAVO_MMA(type)                                     \
  asm("mma.sync.aligned.m16n8k16.row.col.f32." type "." type \
      ".f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, "         \
      "{%0,%1,%2,%3};"                                       \
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])       \
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (std::is_same_v<T, __half>) {
    OCTAVO_MMA("f16");
  } else {
    OCTAVO_MMA("bf16");
  }
#undef OCTAVO_MMA
#else
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    asm("mma.sync.aligned.m16n8k8.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5}, {%6}, {%0,%1,%2,%3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a[2 * half]), "r"(a[2 * half + 1]), "r"(half == 0 ? b0 : b1));
  }
#endif
}

// c[16 x 64] += (this warp's 16 rows of a) * b^T, over the first `width` columns. Both are zero up to the next 16.
template <class T>
__device__ __forceinline__ void add_dot_products(Fragment (&c)[8], const Tile<T>& a, const Tile<T>& b, int width) {
  const unsigned lane = threadIdx.x % 32, first_row = threadIdx.x / 32 * 16;
  if constexpr (kOnTensorCores<T>) {
    for (int k = 0; k < width; k += 16) {
      uint32_t left[4], right[4];
      ldmatrix<false>(&a.values[first_row + lane % 16][k + lane / 16 * 8], left);
#pragma unroll
      for (int n = 0; n < 8; n += 2) {
        ldmatrix<false>(&b.values[n * 8 + lane / 16 * 8 + lane % 8][k + lane / 8 % 2 * 8], right);
        mma_sync<T>(c[n], left, right[0], right[1]);
        mma_sync<T>(c[n + 1], left, right[2], right[3]);
      }
    }
  } else {
#pragma unroll 1
    for (int k = 0; k < width; ++k) {
      const float left[2] = {a.values[first_row + lane / 4][k], a.values[first_row + lane / 4 + 8][k]};
#pragma unroll
      for (int n = 0; n < 8; ++n) {
#pragma unroll
        for (int e = 0; e < 4; ++e)
          c[n][e] += left[e / 2] * static_cast<float>(b.values[n * 8 + lane % 4 * 2 + e % 2][k]);
      }
    }
  }
}

// c[16 x columns] += weights[16 x 64] * b, for the first `width` columns rounded up to 16.
template <class T>
__device__ __forceinline__ void add_weighted_rows(Fragment (&c)[Tile<T>::kColumns / 8], const Fragment (&weights)[8],
                                                  const Tile<T>& b, int width) {
  const unsigned lane = threadIdx.x % 32;
  if constexpr (kOnTensorCores<T>) {
#pragma unroll
    for (int k = 0; k < 8; k += 2) {
      const uint32_t left[4] = {
          round_pair<T>(weights[k][0], weights[k][1]), round_pair<T>(weights[k][2], weights[k][3]),
          round_pair<T>(weights[k + 1][0], weights[k + 1][1]), round_pair<T>(weights[k + 1][2], weights[k + 1][3])};
#pragma unroll
      for (int n = 0; n < Tile<T>::kColumns / 8; n += 2) {
        if (n * 8 >= width) break;
        uint32_t right[4];
        ldmatrix<true>(&b.values[k * 8 + lane % 16][n * 8 + lane / 16 * 8], right);
        mma_sync<T>(c[n], left, right[0], right[1]);
        mma_sync<T>(c[n + 1], left, right[2], right[3]);
      }
    }
  } else {
#pragma unroll
    for (int k = 0; k < 8; ++k) {
#pragma unroll 1
      for (int j = 0; j < 8; ++j) {
        const int holder = lane / 4 * 4 + j / 2;
        const float left[2] = {__shfl_sync(kFullWarp, j % 2 == 0 ? weights[k][0] : weights[k][1], holder),
                               __shfl_sync(kFullWarp, j % 2 == 0 ? weights[k][2] : weights[k][3], holder)};
#pragma unroll
        for (int n = 0; n < Tile<T>::kColumns / 8; ++n) {
          if (n * 8 >= width) break;
#pragma unroll
          for (int e = 0; e < 4; ++e) {
            c[n][e] += left[e / 2] * static_cast<float>(b.values[k * 8 + j][n * 8 + lane % 4 * 2 + e % 2]);
          }
        }
      }
    }
  }
}

}  // namespace octavo
