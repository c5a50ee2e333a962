// Updates and norms of many tensors. A block looks up its tensor in the table among the kernel's parameters.
#include "cuda/update.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

__device__ __forceinline__ double add_lanes(double value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kFullWarp, value, distance);
  return value;
}

template <class T>
__device__ __forceinline__ double sum_squares(const void* data, int64_t first, int64_t count) {
  const T* x = static_cast<const T*>(data) + first;
  const int64_t packed = reinterpret_cast<uintptr_t>(x) % 16 == 0 ? count / kPack * kPack : 0;
  double sum = 0;
#pragma unroll 4
  for (int64_t index = threadIdx.x * kPack; index < packed; index += kThreads * kPack) {
    const auto pack = Pack<T>::load(x + index);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum = fma(static_cast<double>(pack[i]), static_cast<double>(pack[i]), sum);
  }
  for (int64_t index = packed + threadIdx.x; index < count; index += kThreads) {
    const double value = static_cast<float>(x[index]);
    sum = fma(value, value, sum);
  }
  return sum;
}

// A block sums the squares of one part.
__global__ void __launch_bounds__(kThreads) squares_kernel(const __grid_constant__ RowNormsArgs args) {
  __shared__ double by_warp[kWarps];
  const auto& entry = find_entry(args.entries, args.count, &RowNormsArgs::Entry::first_part, blockIdx.x);
  const auto part = static_cast<int>(blockIdx.x - entry.first_part);
  const int64_t length = entry.part_length(), begin = part % entry.parts * length;
  const int64_t first = part / entry.parts * entry.length + begin;
  const int64_t count = greater<int64_t>(lesser(length, entry.length - begin), 0);
  double sum = entry.dtype == DType::kFloat32   ? sum_squares<float>(entry.data, first, count)
               : entry.dtype == DType::kFloat16 ? sum_squares<__half>(entry.data, first, count)
                                                : sum_squares<__nv_bfloat16>(entry.data, first, count);
  sum = add_lanes(sum);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += by_warp[warp];
  args.sums[blockIdx.x] = sum;
}

// A warp adds up the parts of one row.
__global__ void __launch_bounds__(kThreads) norms_kernel(const __grid_constant__ RowNormsArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (row >= args.rows) return;
  const auto& entry = find_entry(args.entries, args.count, &RowNormsArgs::Entry::first_row, row);
  const double* sums = args.sums + entry.first_part + (row - entry.first_row) * entry.parts;
  double sum = 0;
#pragma unroll 8
  for (int part = threadIdx.x % 32; part < entry.parts; part += 32) sum += sums[part];
  sum = add_lanes(sum);
  if (threadIdx.x % 32 == 0) args.norms[row] = static_cast<float>(sqrt(sum));
}

template <Rule kRule, Dtypes kDtypes>
__global__ void __launch_bounds__(kThreads, kRule == Rule::kAdam && kDtypes != Dtypes::kPlain ? 3 : 4)
    update_kernel(const __grid_constant__ UpdateArgs args) {
  if (args.skips()) return;
  const auto& entry = find_entry(args.entries, args.count, &UpdateArgs::Entry::first_chunk, blockIdx.x);
  const Update<kRule> update(args, entry);
  uintptr_t addresses = 0;
#pragma unroll
  for (const void* data : entry.data) addresses |= reinterpret_cast<uintptr_t>(data);
  const int64_t begin = (blockIdx.x - entry.first_chunk) * UpdateArgs::kChunk;
  const auto count = static_cast<int>(lesser(UpdateArgs::kChunk, entry.elements - begin));
#pragma unroll 1
  for (int start = threadIdx.x / 32 * UpdateArgs::kBlock; start < count; start += kWarps * UpdateArgs::kBlock) {
    const int first = start + threadIdx.x % 32 * kQuad;
    const bool whole = addresses % 16 == 0 && start + UpdateArgs::kBlock <= count;
    Share<kRule, kDtypes>{args, entry, update, begin + first, kHalf, count - first, whole}.step([](const Codes&) {});
  }
}

}  // namespace

void run(Cuda cuda, const RowNormsArgs& args) {
  launch(cuda, "squares", squares_kernel, {blocks_for(args.parts), kThreads}, args);
  launch(cuda, "norms", norms_kernel, {blocks_for(ceil_div(args.rows, kWarps)), kThreads}, args);
}

void run(Cuda cuda, const UpdateArgs& args) {
  const Launch shape{blocks_for(args.chunks), kThreads};
  if (is_plain_adam(args)) return launch(cuda, "update", update_kernel<Rule::kAdam, Dtypes::kPlain>, shape, args);
  with_rule(args.rule, [&]<Rule kRule>() { launch(cuda, "update", update_kernel<kRule, Dtypes::kAny>, shape, args); });
}

}  // namespace octavo
