// The grouped GEMM for every GPU and every pair of formats. A block of four warps owns 64 x 64 sums of a strip.
//
// It decodes both factors into shared memory, in the narrowest type that holds them exactly, multiplies one tile of the
// summed axis, and adds that to its FP32 sums with the block scales.
#include "contracts/grouped_gemm.h"
#include "cuda/common/warp_product.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 128;
constexpr int kSide = 64;

// `count` consecutive values of any format, and then zeros.
template <class T>
__device__ __noinline__ Pack<T> decode_pack(const void* data, DType dtype, int64_t first, int count) {
  if (size_of(dtype) == sizeof(T)) {
    const T* from = static_cast<const T*>(data) + first;
    return Pack<T>::load(from, count, count == kPack && reinterpret_cast<uintptr_t>(from) % 16 == 0);
  }
  float values[kPack] = {};
  if (count > 0) {  // codes come in whole tiles
    const uint2 codes = *reinterpret_cast<const uint2*>(static_cast<const uint8_t*>(data) + first);
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      const uint32_t code = (i < 4 ? codes.x : codes.y) >> (i % 4 * 8) & 0xFFU;
      values[i] = dtype == DType::kE4M3 ? E4M3::decode(code) : E5M2::decode(code);
    }
  }
  return Pack<T>::round(values);
}

template <class T>
__device__ __forceinline__ void load_tile(const GroupedMatrices& factor, int64_t matrix, int64_t row, int64_t k,
                                          Tile<T>& tile) {
  const bool transposed = factor.transposed;
  const int packs = (transposed ? kSide : Tile<T>::kColumns) / kPack;  // in a line of memory
#pragma unroll 1
  for (int index = threadIdx.x; index < kSide * Tile<T>::kColumns / kPack; index += kThreads) {
    const int line = index / packs, along = index % packs * kPack;
    const int64_t outer = (transposed ? k : row) + line, inner = (transposed ? row : k) + along;
    const bool inside = outer < (transposed ? factor.depth : factor.rows);
    const Pack<T> pack =
        decode_pack<T>(factor.data, factor.dtype, matrix * factor.matrix_stride + outer * factor.stride + inner,
                       inside ? pack_count(inner, transposed ? factor.rows : factor.depth) : 0);
    if (transposed) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) tile.values[along + i][line] = static_cast<T>(pack[i]);
    } else {
      pack.store(&tile.values[line][along]);
    }
  }
}

__device__ __noinline__ void store_sum(const GroupedGemmArgs& args, const Strip& strip, int row, int64_t column,
                                       float sum) {
  if (row >= strip.rows || column >= args.n) return;
  store_element(args.dtype, args.d, (strip.d_row + row) * args.n + column, args.finish(strip, row, column, sum));
}

template <class T>
__global__ void __launch_bounds__(kThreads)
    grouped_gemm_kernel(const __grid_constant__ GroupedGemmArgs args, unsigned across) {
  __shared__ Tile<T> a, b;
  __shared__ float scales[2 * kSide];
  const Strip strip = args.strip(blockIdx.x / across / 2);
  const int top = blockIdx.x / across % 2 * kSide;
  if (top >= strip.rows) return;
  const int64_t column = int64_t{blockIdx.x % across} * kSide;
  auto row_of = [](int e) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + e / 2 * 8; };
  auto column_of = [](int n, int e) { return n * 8 + threadIdx.x % 4 * 2 + e % 2; };

  Fragment sums[8] = {};
  for (int64_t k = strip.start; k < strip.end; k += Tile<T>::kColumns) {
    __syncthreads();
    load_tile(args.a, 0, strip.a_row + top, k, a);
    load_tile(args.b, strip.b_matrix, column, k, b);
    scales[threadIdx.x] = threadIdx.x < kSide ? args.a.block_scale(strip.group, strip.a_row + top + threadIdx.x, k)
                                              : args.b.block_scale(strip.group, column + threadIdx.x - kSide, k);
    __syncthreads();
    Fragment part[8] = {};
    add_dot_products(part, a, b, Tile<T>::kColumns);
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      const int n = i / 4, e = i % 4;
      sums[n][e] = fmaf(part[n][e] * scales[row_of(e)], scales[kSide + column_of(n, e)], sums[n][e]);
    }
  }
#pragma unroll
  for (int i = 0; i < 32; ++i) {
    store_sum(args, strip, top + row_of(i % 4), column + column_of(i / 4, i % 4), sums[i / 4][i % 4]);
  }
}

}  // namespace

void run(Cuda cuda, const GroupedGemmArgs& args) {
  const DType plain = is_fp8(args.a.dtype) ? args.b.dtype : args.a.dtype;
  const int64_t across = ceil_div(args.n, kSide);
  with_float_type(is_fp8(plain) ? DType::kFloat16 : plain, [&]<class T>() {
    launch(cuda, "grouped_gemm", grouped_gemm_kernel<T>, {blocks_for(args.strips() * 2 * across), kThreads}, args,
           blocks_for(across));
  });
}

}  // namespace octavo
