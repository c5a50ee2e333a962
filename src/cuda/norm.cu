// LayerNorm and RMSNorm. threadIdx.x runs along a row in packs of eight, which stay in registers between sweeps.
#include <bit>

#include "cuda/common.cuh"
#include "kernels/norm.h"

namespace octavo {
namespace {

constexpr int kForwardThreads = 256, kForwardPacks = 4;
constexpr int kBackwardThreads = 512, kBackwardPacks = 2;

// The sum over the threads that share threadIdx.y. Successive calls alternate between two `slots`, so that one
// barrier per call is enough.
__device__ __forceinline__ float2 row_sum(float2 value, float2 (&slots)[16]) {
  value = {warp_sum(value.x), warp_sum(value.y)};
  const unsigned warps = blockDim.x / 32;
  if (warps == 1) return value;
  if (threadIdx.x % 32 == 0) slots[threadIdx.y * warps + threadIdx.x / 32] = value;
  __syncthreads();
  value = {};
  for (unsigned warp = 0; warp < warps; ++warp) {
    value.x += slots[threadIdx.y * warps + warp].x;
    value.y += slots[threadIdx.y * warps + warp].y;
  }
  return value;
}

// One thread's share of a row: the packs threadIdx.x + n * blockDim.x of `columns` from `start` on. Past the row's end
// they are zero.
template <class T, int kPacks>
__device__ __forceinline__ void load_packs(const void* matrix, int64_t row, int64_t start, int64_t columns, bool whole,
                                           Pack<T> (&packs)[kPacks]) {
  const int64_t first = start + threadIdx.x * kPack;
  const T* from = static_cast<const T*>(matrix) + row * columns + first;
  if (whole) {
#pragma unroll
    for (int n = 0; n < kPacks; ++n) {
      const unsigned offset = n * blockDim.x * kPack;
      packs[n] = first + offset < columns ? Pack<T>::load(from + offset) : Pack<T>{};
    }
  } else {
#pragma unroll
    for (int n = 0; n < kPacks; ++n) {
      const unsigned offset = n * blockDim.x * kPack;
      packs[n] = Pack<T>::load_some(from + offset, pack_count(first + offset, columns));
    }
  }
}

// mean = sum(x) / n and rstd = 1 / sqrt(sum((x - mean)^2) / n + eps), in FP32; then y and its amax, if wanted.
// A row longer than the block's registers is read again in each sweep.
template <class T>
__global__ void __launch_bounds__(kForwardThreads) norm_kernel(const __grid_constant__ NormArgs args, bool whole) {
  __shared__ float2 slots[2][16];
  const int64_t own_row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y;
  const int64_t row = lesser(own_row, args.rows - 1);  // spare threads must still meet the barriers
  const int64_t span = blockDim.x * kForwardPacks * kPack;
  const bool measures = args.amax != nullptr && (args.known_scale == nullptr || *args.known_scale == 0);
  const float amax_seen = measures ? *static_cast<volatile float*>(args.amax) : 0.0F;
  Pack<T> x[kForwardPacks];
  if (args.columns <= span) load_packs(args.x, row, 0, args.columns, whole, x);
  auto sweep = [&](const auto& visit) {
    for (int64_t start = 0; start < args.columns; start += span) {
      if (args.columns > span) load_packs(args.x, row, start, args.columns, whole, x);
#pragma unroll
      for (int n = 0; n < kForwardPacks; ++n) {
        const int64_t column = start + (n * blockDim.x + threadIdx.x) * kPack;
        if (column < args.columns) visit(x[n], column, pack_count(column, args.columns));
      }
    }
  };

  const auto count = static_cast<float>(args.columns);
  float mean = 0, squares = 0;
  if (args.mean != nullptr) {
    sweep([&](const Pack<T>& pack, int64_t, int) {
#pragma unroll
      for (int j = 0; j < kPack; ++j) mean += pack[j];
    });
    mean = row_sum({mean, 0}, slots[0]).x / count;
  }
  sweep([&](const Pack<T>& pack, int64_t, int inside) {
#pragma unroll
    for (int j = 0; j < kPack; ++j) squares += j < inside ? (pack[j] - mean) * (pack[j] - mean) : 0.0F;
  });
  const float rstd = 1.0F / sqrtf(row_sum({squares, 0}, slots[1]).x / count + args.eps);
  if (own_row != row) return;
  if (threadIdx.x == 0) {
    if (args.mean != nullptr) args.mean[row] = mean;
    args.rstd[row] = rstd;
  }
  if (args.y == nullptr && !measures) return;

  Amax<T> amax;
  sweep([&](const Pack<T>& pack, int64_t column, int inside) {
    const auto gamma = Pack<T>::load(static_cast<const T*>(args.gamma) + column, inside, whole);
    const auto beta =
        args.beta != nullptr ? Pack<T>::load(static_cast<const T*>(args.beta) + column, inside, whole) : Pack<T>{};
    float values[kPack];
#pragma unroll
    for (int j = 0; j < kPack; ++j) values[j] = normalize(pack[j], mean, rstd, gamma[j] + args.gamma_offset, beta[j]);
    const auto y = Pack<T>::round(values);
    amax.add(inside == kPack ? y : Pack<T>::keep_some(y, inside));
    if (args.y != nullptr) y.store(static_cast<T*>(args.y) + row * args.columns + column, inside, whole);
  });
  if (measures) amax.fold_into(args.amax, amax_seen);
}

// A block owns one span of columns and one part of the rows, and keeps that part's gamma and beta gradients in
// registers. If a row has several spans, each block reads the others too, for the row's two means.
template <class T>
__global__ void __launch_bounds__(kBackwardThreads)
    norm_backward_kernel(const __grid_constant__ NormBackwardArgs args, bool whole) {
  using Packs = Pack<T>[kBackwardPacks];
  __shared__ float2 slots[2][16];
  const int64_t span = blockDim.x * kBackwardPacks * kPack, own = blockIdx.x * span;
  float d_gamma[kBackwardPacks][kPack] = {}, d_beta[kBackwardPacks][kPack] = {};
  int turn = 0;
  for (int64_t row = blockIdx.y; row < args.rows; row += args.parts, turn ^= 1) {
    const float mean = args.mean != nullptr ? args.mean[row] : 0.0F, rstd = args.rstd[row];
    Packs x, dy, gamma, residual = {};
    if (args.residual != nullptr) load_packs(args.residual, row, own, args.columns, whole, residual);
    float2 sums{};
    for (unsigned step = 1; step <= gridDim.x; ++step) {  // ends on its own span
      const int64_t start = (blockIdx.x + step - (blockIdx.x + step < gridDim.x ? 0 : gridDim.x)) * span;
      load_packs(args.x, row, start, args.columns, whole, x);
      load_packs(args.dy, row, start, args.columns, whole, dy);
      load_packs(args.gamma, 0, start, args.columns, whole, gamma);
#pragma unroll
      for (int n = 0; n < kBackwardPacks; ++n) {
#pragma unroll
        for (int j = 0; j < kPack; ++j) {
          const float g = dy[n][j] * (gamma[n][j] + args.gamma_offset);
          sums.x += g;
          sums.y += g * ((x[n][j] - mean) * rstd);
        }
      }
    }
    sums = row_sum(sums, slots[turn]);
    const auto count = static_cast<float>(args.columns);
    const float mean_g = args.mean != nullptr ? sums.x / count : 0.0F, mean_gn = sums.y / count;
#pragma unroll
    for (int n = 0; n < kBackwardPacks; ++n) {
      float dx[kPack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) {
        const float normed = (x[n][j] - mean) * rstd;
        dx[j] = rstd * (dy[n][j] * (gamma[n][j] + args.gamma_offset) - mean_g - normed * mean_gn) + residual[n][j];
        d_gamma[n][j] += dy[n][j] * normed;
        d_beta[n][j] += dy[n][j];
      }
      const int64_t column = own + (n * blockDim.x + threadIdx.x) * kPack;
      if (args.dx == nullptr || column >= args.columns) continue;
      T* to = static_cast<T*>(args.dx) + row * args.columns + column;
      Pack<T>::round(dx).store(to, pack_count(column, args.columns), whole);
    }
  }
#pragma unroll
  for (int n = 0; n < kBackwardPacks; ++n) {
    const int64_t column = own + (n * blockDim.x + threadIdx.x) * kPack, at = blockIdx.y * args.columns + column;
    const int inside = pack_count(column, args.columns);
    if (inside > 0 && args.gamma_parts != nullptr)
      Pack<float>::round(d_gamma[n]).store(args.gamma_parts + at, inside, whole);
    if (inside > 0 && args.beta_parts != nullptr)
      Pack<float>::round(d_beta[n]).store(args.beta_parts + at, inside, whole);
  }
}

}  // namespace

void run(Cuda cuda, const NormArgs& args) {
  const auto wanted =
      static_cast<unsigned>(lesser<int64_t>(ceil_div(args.columns, kForwardPacks * kPack), kForwardThreads));
  const unsigned along = greater(std::bit_ceil(wanted), 32U), rows = kForwardThreads / along;
  with_float_type(args.dtype, [&]<class T>() {
    launch(cuda, "norm", norm_kernel<T>, {blocks_for(ceil_div(args.rows, rows)), {along, rows}}, args,
           args.columns % kPack == 0);
  });
}

void run(Cuda cuda, const NormBackwardArgs& args) {
  const int64_t threads = ceil_div(args.columns, kBackwardPacks * kPack), spans = ceil_div(threads, kBackwardThreads);
  const Launch shape{{blocks_for(spans), blocks_for(args.parts)}, blocks_for(round_up(ceil_div(threads, spans), 32))};
  with_float_type(args.dtype, [&]<class T>() {
    launch(cuda, "norm_backward", norm_backward_kernel<T>, shape, args, args.columns % kPack == 0);
  });
}

}  // namespace octavo
