// The Hopper GEMM's plain epilogue, d = sums * a_scale * b_scale + bias + residual, and the parts that others share.
#pragma once

#include "cuda/sm90/main_loop.cuh"

namespace octavo::sm90 {

template <class T>
__device__ __forceinline__ float2 load_pair(const void* data, int64_t index) {
  if constexpr (sizeof(T) == 4) {
    return *reinterpret_cast<const float2*>(static_cast<const float*>(data) + index);
  } else {
    const uint32_t word = *reinterpret_cast<const uint32_t*>(static_cast<const T*>(data) + index);
    return {Pack<T>::decode(word), Pack<T>::decode(word >> 16U)};
  }
}

// Calls visit(r, column, first, second) for each of the thread's pairs of sums that lies before column `end`. The pair
// is in row own_row() + 8r.
template <class C, class Visit>
__device__ __forceinline__ void for_each_pair(const Tile& tile, int end, Sums<C>& sums, const Visit& visit) {
#pragma unroll
  for (int i = 0; i < C::kHalves * 32; ++i) {
    const int column = tile.b_rows[i / 32] + own_column() + i % 32 / 2 * 8;
    if (column < end) visit(i % 2, column, sums[2 * i], sums[2 * i + 1]);
  }
}

template <class T>
__device__ __forceinline__ void round_chunk(const float* sums, uint32_t (&words)[16]) {
#pragma unroll
  for (int i = 0; i < 16; ++i) words[i] = round_pair<T>(sums[2 * i], sums[2 * i + 1]);
}

template <class C>
__device__ __forceinline__ void fill_chunk(const uint8_t* chunk, const uint32_t (&words)[16]) {
  const unsigned lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < 16; i += 4) {
    store_matrices(shared_address(chunk) + Chunks<C>::offset(lane % 16, i / 2 + lane / 16), words[i], words[i + 1],
                   words[i + 2], words[i + 3]);
  }
}

// Rounds 64 columns of a warp's sums, which start at `sums`, into a chunk.
template <class C, class T>
__device__ __forceinline__ void fill_chunk(const uint8_t* chunk, const float* sums) {
  uint32_t words[16];
  round_chunk<T>(sums, words);
  fill_chunk<C>(chunk, words);
}

template <class C>
__device__ __forceinline__ void send_chunk(Chunks<C>& chunks, const uint32_t (&words)[16], const CUtensorMap& map,
                                           int3 at) {
  fill_chunk<C>(chunks.take(), words);
  chunks.send(map, at);
}

// d and the residual are dense [m, n], with n a multiple of 8. They may be the same memory.
struct LinearEpilogue {
  CUtensorMap map;  // of a 16-bit d, with boxes of one chunk
  void* d;
  const void* bias;
  const void* residual;
  const float* a_scale;  // both or neither
  const float* b_scale;
  bool scales_rows;  // whether those have a number for each row, or just one
  DType dtype;
  int m, n;

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned, Sums<C>& sums, Chunks<C>& chunks) const {
    if (tile.a_row + uniform(warp_row()) >= m) return;
    scale<C>(tile, sums);
    if (dtype == DType::kBFloat16) return store_as<C, __nv_bfloat16>(tile, sums, chunks);
    if (dtype == DType::kFloat16) return store_as<C, __half>(tile, sums, chunks);
    store_as<C, float>(tile, sums, chunks);
  }

  // The scales are applied one after the other, since their product may underflow.
  template <class C>
  __device__ __forceinline__ void scale(const Tile& tile, Sums<C>& sums) const {
    if (C::kScaled || a_scale == nullptr) return;
    if (scales_rows) {
      const float by_row[] = {a_scale[row_of(tile, 0)], a_scale[row_of(tile, 1)]};
      for_each_pair<C>(tile, n, sums, [&](int r, int column, float& first, float& second) {
        const float2 by_column = load_pair<float>(b_scale, column);
        first = first * by_row[r] * by_column.x, second = second * by_row[r] * by_column.y;
      });
    } else {
      const float by_a = *a_scale, by_b = *b_scale;
#pragma unroll
      for (float& sum : sums) sum = sum * by_a * by_b;
    }
  }

  template <class C, class T>
  __device__ __forceinline__ void add(const Tile& tile, Sums<C>& sums) const {
    // One loop adds both, to keep the kernel small: the bias is a residual whose rows are all the first.
#pragma unroll 1
    for (int pass = 0; pass < 2; ++pass) {
      const T* addend = static_cast<const T*>(pass == 0 ? bias : residual);
      if (addend == nullptr) continue;
      const T* rows[] = {addend + pass * start_of(tile, 0), addend + pass * start_of(tile, 1)};
      for_each_pair<C>(tile, n, sums, [&](int r, int column, float& first, float& second) {
        const float2 pair = load_pair<T>(rows[r], column);
        first += pair.x, second += pair.y;
      });
    }
  }

  template <class C, class T>
  __device__ __forceinline__ void store_as(const Tile& tile, Sums<C>& sums, Chunks<C>& chunks) const {
    add<C, T>(tile, sums);
    if constexpr (sizeof(T) == 4) {
      for_each_pair<C>(tile, n, sums, [&](int r, int column, float first, float second) {
        if (tile.a_row + own_row() + 8 * r >= m) return;
        *reinterpret_cast<float2*>(static_cast<float*>(d) + start_of(tile, r) + column) = {first, second};
      });
    } else {
#pragma unroll
      for (int i = 0; i < 2 * C::kHalves; ++i) {
        fill_chunk<C, T>(chunks.take(), sums + 32 * i);
        chunks.send(map, {tile.b_rows[i / 2] + i % 2 * 64, tile.a_row + warp_row(), 0});
      }
    }
  }

  // Rows past the end read the last one.
  __device__ __forceinline__ int row_of(const Tile& tile, int r) const {
    return min(tile.a_row + own_row() + 8 * r, m - 1);
  }
  __device__ __forceinline__ int64_t start_of(const Tile& tile, int r) const { return int64_t{row_of(tile, r)} * n; }
};

}  // namespace octavo::sm90
