#include "contracts/copy.h"
#include "cuda/common/common.cuh"
#include "formats/minifloat.h"

namespace octavo {
namespace {

constexpr int kThreads = 256;

template <class Body>
__device__ __forceinline__ void with_element_type(DType dtype, const Body& body) {
  if (dtype == DType::kFloat32) return body(float{});
  if (dtype == DType::kFloat16) return body(__half{});
  body(__nv_bfloat16{});
}

__device__ float load_element(const void* data, DType dtype, int64_t index) {
  if (dtype == DType::kE4M3) return E4M3::decode(static_cast<const uint8_t*>(data)[index]);
  if (dtype == DType::kE5M2) return E5M2::decode(static_cast<const uint8_t*>(data)[index]);
  float value = 0;
  with_element_type(dtype, [&]<class T>(T) { value = static_cast<float>(static_cast<const T*>(data)[index]); });
  return value;
}

__device__ void store_element(void* data, DType dtype, int64_t index, float value) {
  with_element_type(dtype, [&]<class T>(T) { static_cast<T*>(data)[index] = static_cast<T>(value); });
}

// A kernel, since a graph's node for a memset would hold on to the allocation. The ends are cleared byte by byte.
__global__ void __launch_bounds__(kThreads) clear_kernel(const __grid_constant__ ClearArgs args) {
  auto* const bytes = static_cast<uint8_t*>(args.data);
  const int64_t head = lesser(static_cast<int64_t>(-reinterpret_cast<uintptr_t>(bytes) % 16), args.bytes);
  const int64_t packs = (args.bytes - head) / 16, first = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  for (int64_t pack = first; pack < packs; pack += int64_t{gridDim.x} * kThreads) {
    reinterpret_cast<uint4*>(bytes + head)[pack] = {};
  }
  if (first < head) bytes[first] = 0;
  if (const int64_t last = head + 16 * packs + first; last < args.bytes) bytes[last] = 0;
}

// A thread moves one element, or one pack if `packed`.
__global__ void __launch_bounds__(kThreads) copy_kernel(const __grid_constant__ CopyArgs args, bool packed) {
  const int64_t width = packed ? kPack : 1;
  const int64_t step = int64_t{gridDim.x} * kThreads * width;
  const bool multiplies = args.multiplies();
  const float multiplier = args.multiplier();
  for (int64_t index = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * width; index < args.elements; index += step) {
    int64_t rest = index, from = 0, to = 0;
    for (int axis = args.rank - 1; axis >= 0; --axis) {
      const int64_t outer = axis == 0 ? 0 : rest / args.shape[axis];
      from += (rest - outer * args.shape[axis]) * args.from_strides[axis];
      to += (rest - outer * args.shape[axis]) * args.to_strides[axis];
      rest = outer;
    }
    if (packed) {
      float values[kPack];
      with_element_type(args.from_dtype, [&]<class T>(T) {
        const auto pack = Pack<T>::load(static_cast<const T*>(args.from) + from);
#pragma unroll
        for (int i = 0; i < kPack; ++i) values[i] = multiplies ? pack[i] * multiplier : pack[i];
      });
      with_element_type(args.to_dtype,
                        [&]<class T>(T) { Pack<T>::round(values).store(static_cast<T*>(args.to) + to); });
    } else if (is_float(args.to_dtype)) {
      const float value = load_element(args.from, args.from_dtype, from);
      store_element(args.to, args.to_dtype, to, multiplies ? value * multiplier : value);
    } else {
      const int64_t bytes = size_of(args.to_dtype);
      memcpy(static_cast<char*>(args.to) + to * bytes, static_cast<const char*>(args.from) + from * bytes, bytes);
    }
  }
}

bool moves_in_packs(const CopyArgs& args) {
  const int last = args.rank - 1;
  bool packed = is_float(args.from_dtype) && is_float(args.to_dtype) && is_aligned(args.from) && is_aligned(args.to) &&
                args.shape[last] % kPack == 0 && args.from_strides[last] == 1 && args.to_strides[last] == 1;
  for (int axis = 0; axis < last; ++axis) {
    packed &= args.from_strides[axis] % kPack == 0 && args.to_strides[axis] % kPack == 0;
  }
  return packed;
}

constexpr int kSumColumns = 16, kSumLanes = 32;

// sums[c] = the sum of parts[:, c]. Each of a column's lanes takes every 32nd row, and the first adds the lanes up.
__global__ void __launch_bounds__(kSumColumns* kSumLanes) sum_rows_kernel(const SumRowsArgs args) {
  __shared__ float lanes[kSumLanes][kSumColumns];
  const int64_t column = int64_t{blockIdx.x} * kSumColumns + threadIdx.x;
  float sum = 0;
  if (column < args.columns) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < args.rows; row += kSumLanes) sum += args.parts[row * args.columns + column];
  }
  lanes[threadIdx.y][threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= args.columns) return;
  for (int lane = 1; lane < kSumLanes; ++lane) sum += lanes[lane][threadIdx.x];
  store_element(args.sums, args.dtype, column, sum);
}

}  // namespace

void run(Cuda cuda, const ClearArgs& args) {
  const int64_t blocks = lesser(ceil_div(args.bytes, 16 * kThreads), int64_t{64} * cuda.multiprocessors);
  launch(cuda, "clear", clear_kernel, {blocks_for(blocks), kThreads}, args);
}

void run(Cuda cuda, const CopyArgs& args) {
  const bool packed = moves_in_packs(args);
  const unsigned blocks = blocks_for(ceil_div(args.elements, kThreads * (packed ? kPack : 1)));
  launch(cuda, "copy", copy_kernel, {blocks, kThreads}, args, packed);
}

void run(Cuda cuda, const SumRowsArgs& args) {
  const Launch shape{blocks_for(ceil_div(args.columns, kSumColumns)), {kSumColumns, kSumLanes}};
  launch(cuda, "sum_rows", sum_rows_kernel, shape, args);
}

}  // namespace octavo
