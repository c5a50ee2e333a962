#include "contracts/newton_schulz.h"
#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256, kPacks = 4;
constexpr int64_t kBlockElements = int64_t{kThreads} * kPacks * kPack;

// Each matrix takes `blocks` blocks. They run from the end, which the norms' kernel left in the L2 cache.
template <class From, class To>
__global__ void __launch_bounds__(kThreads) normalize_kernel(const NormalizeArgs args, unsigned blocks) {
  const unsigned block = gridDim.x - 1 - blockIdx.x;
  const int64_t matrix = block / blocks, first = block % blocks * kBlockElements + threadIdx.x * kPack;
  const From* x = static_cast<const From*>(args.x) + matrix * args.elements;
  To* y = static_cast<To*>(args.y) + matrix * args.elements;
  Pack<From> packs[kPacks];
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int64_t index = first + p * kThreads * kPack;
    if (index < args.elements) packs[p] = Pack<From>::load(x + index);
  }
  const NormalizeArgs::Factors by = args.factors(matrix);
#pragma unroll
  for (int p = 0; p < kPacks; ++p) {
    const int64_t index = first + p * kThreads * kPack;
    if (index >= args.elements) break;
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = packs[p][i] * by.first * by.second;
    Pack<To>::round(values).store(y + index);
  }
}

template <class Args>
__global__ void __launch_bounds__(kThreads) visit_kernel(const Args args) {
  const int64_t index = int64_t{blockIdx.x} * kThreads + threadIdx.x;
  if (index < args.count()) args(index);
}

template <class Args>
void visit_each(Cuda cuda, const char* name, const Args& args) {
  launch(cuda, name, visit_kernel<Args>, {blocks_for(ceil_div(args.count(), kThreads)), kThreads}, args);
}

}  // namespace

void run(Cuda cuda, const NormalizeArgs& args) {
  const unsigned blocks = blocks_for(ceil_div(args.elements, kBlockElements));
  with_float_type(args.x_dtype, [&]<class T>() {
    const auto kernel = args.y_dtype == DType::kFloat32 ? normalize_kernel<T, float> : normalize_kernel<T, __half>;
    launch(cuda, "normalize", kernel, {blocks_for(args.batch * blocks), kThreads}, args, blocks);
  });
}

void run(Cuda cuda, const ShiftArgs& args) { visit_each(cuda, "shift", args); }
void run(Cuda cuda, const TriangleArgs& args) { visit_each(cuda, "triangle", args); }

}  // namespace octavo
