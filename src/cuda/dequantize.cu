// Both kernels give a thread eight consecutive values of one row.
#include "contracts/dequantize.h"
#include "cuda/common/cast.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256;

// to = value * block scale * outer scale. Rows are padded, so every pack is whole and lies within one block.
template <class T>
__global__ void __launch_bounds__(kThreads) dequantize_kernel(const __grid_constant__ DequantizeArgs args) {
  const int64_t first = (int64_t{blockIdx.x} * kThreads + threadIdx.x) * kPack;
  const int64_t row = first / args.layout.columns, column = first - row * args.layout.columns;
  if (row >= args.layout.rows) return;
  float values[kPack];
  if (args.quantizer.scheme == Scheme::kNv) {
    const uint32_t codes = *reinterpret_cast<const uint32_t*>(args.codes + first / 2);
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = E2M1::decode(codes >> (4 * i));
  } else {
    const uint2 codes = *reinterpret_cast<const uint2*>(args.codes + first);
    args.quantizer.format == DType::kE4M3 ? decode_pack<DType::kE4M3>(codes, values)
                                          : decode_pack<DType::kE5M2>(codes, values);
  }
  const float scale = args.block_scale(row, column), outer = args.scale_inv.at(row);
#pragma unroll
  for (float& value : values) value = value * scale * outer;
  Pack<T>::round(values).store(static_cast<T*>(args.to) + first);
}

// d = product * row scale * column scale + bias + residual.
template <class T>
__global__ void __launch_bounds__(kThreads) rescale_kernel(const __grid_constant__ RescaleArgs args, bool whole) {
  const int64_t pack = int64_t{blockIdx.x} * kThreads + threadIdx.x, across = ceil_div(args.columns, kPack);
  const int64_t row = pack / across, column = (pack - row * across) * kPack;
  if (row >= args.rows) return;
  const int count = pack_count(column, args.columns);
  const int64_t first = row * args.columns + column;
  auto load = [&](const void* data, int64_t start) {
    return data != nullptr ? Pack<T>::load(static_cast<const T*>(data) + start, count, whole) : Pack<T>{};
  };
  const auto product = Pack<float>::load(args.product + row * args.stride + column, count, whole);
  const Pack<T> bias = load(args.bias, column), residual = load(args.residual, first);
  float values[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    values[i] = args.scaled(product[i], row, column + (i < count ? i : 0)) + bias[i] + residual[i];
  }
  Pack<T>::round(values).store(static_cast<T*>(args.d) + first, count, whole);
}

}  // namespace

void run(Cuda cuda, const DequantizeArgs& args) {
  const unsigned blocks = blocks_for(ceil_div(args.layout.rows * args.layout.columns, kThreads * kPack));
  with_float_type(args.dtype,
                  [&]<class T>() { launch(cuda, "dequantize", dequantize_kernel<T>, {blocks, kThreads}, args); });
}

void run(Cuda cuda, const RescaleArgs& args) {
  const bool whole = args.columns % kPack == 0 && args.stride % kPack == 0 && is_aligned(args.product) &&
                     is_aligned(args.bias) && is_aligned(args.residual) && is_aligned(args.d);
  const unsigned blocks = blocks_for(ceil_div(args.rows * ceil_div(args.columns, kPack), kThreads));
  with_float_type(args.dtype,
                  [&]<class T>() { launch(cuda, "rescale", rescale_kernel<T>, {blocks, kThreads}, args, whole); });
}

}  // namespace octavo
