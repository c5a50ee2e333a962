// LayerNorm and RMSNorm. threadIdx.x runs along a row in packs of eight, which stay in registers between sweeps.
#include <bit>

#include "contracts/norm.h"
#include "cuda/common/cast.cuh"
#include "cuda/common/overlap.cuh"

namespace octavo {
namespace {

constexpr int kForwardThreads = 256, kForwardPacks = 4, kResidentBlocks = 3;
constexpr int kBackwardThreads = 512, kBackwardPacks = 2;

// The sum over the threads that share threadIdx.y. Successive calls alternate between two `slots`, so that one
// barrier per call is enough.
template <bool kBoth = true>
__device__ __forceinline__ float2 row_sum(float2 value, float2 (&slots)[16]) {
  value = {warp_sum(value.x), kBoth ? warp_sum(value.y) : 0.0F};
  const unsigned warps = blockDim.x / 32;
  if (warps == 1) return value;
  if (threadIdx.x % 32 == 0) slots[threadIdx.y * warps + threadIdx.x / 32] = value;
  __syncthreads();
  value = {};
#pragma unroll 1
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

template <class T, int kPacks>
__device__ __forceinline__ void copy_packs(const Pack<T> (&from)[kPacks], Pack<T> (&to)[kPacks]) {
#pragma unroll
  for (int n = 0; n < kPacks; ++n) to[n] = from[n];
}

template <class T>
__device__ __forceinline__ void prefetch_row(const void* matrix, int64_t row, int64_t columns) {
  constexpr int kLine = 128 / sizeof(T);
#pragma unroll 1
  for (int64_t column = threadIdx.x * kLine; column < columns; column += blockDim.x * kLine) {
    prefetch(static_cast<const T*>(matrix) + row * columns + column);
  }
}

// Casts a thread's packs of one row, which are zero past its end. Half a warp holds a block.
template <class T>
__device__ __forceinline__ void cast_packs(const NormArgs& args, int64_t row, int64_t columns, int64_t first,
                                           float known, const Pack<T> (&packs)[kForwardPacks],
                                           const uint32_t (&amaxes)[kForwardPacks]) {
  const RowCast& cast = args.cast;
  const unsigned lane = threadIdx.x % 16, step = blockDim.x * kPack;
  float own = known;
  if (cast.block_scales != nullptr) {  // a scale takes two divisions, so four lanes work out one each
    own = cast.rule.scale_for(from_bits(spread_max(amaxes, 16)), cast.overflow_scale);
    const int64_t column = first + lane * step;
    if (lane < kForwardPacks && column < columns) {
      cast.block_scales[column / 128 * round_up(args.rows, kQuantizedPadding) + row] = 1 / own;
    }
  }
  uint8_t* to = cast.codes + row * columns + first;
#pragma unroll
  for (int n = 0; n < kForwardPacks; ++n) {
    const uint2 codes = cast_pack<DType::kE4M3>(packs[n], __shfl_sync(kFullWarp, own, n, 16));
    if (first + n * step < columns) *reinterpret_cast<uint2*>(to + n * step) = codes;
  }
}

// mean = sum(x) / n and rstd = 1 / sqrt(sum((x - mean)^2) / n + eps), in FP32; then y in the forms wanted.
// kFits says that a row is whole packs which the block's registers hold. Any other is read again in each sweep.
// kBare says that there is neither a mean nor a beta, which spares a kernel bound by its arithmetic a fifth of that.
// kAlong, if not 0, is blockDim.x, and says that a row fills those threads' registers. Its checks then fold away.
template <class T, bool kFits, bool kBare = false, unsigned kAlong = 0>
__global__ void __launch_bounds__(kForwardThreads, kResidentBlocks)
    norm_kernel(const __grid_constant__ NormArgs args, bool whole_packs) {
  if constexpr (kAlong != 0) {
    __builtin_assume(blockDim.x == kAlong);
    __builtin_assume(threadIdx.x < kAlong);
  }
  const int64_t columns = kAlong != 0 ? kAlong * kForwardPacks * kPack : args.columns;
  if (args.rows <= kFewRows) {
    prefetch_row<T>(args.gamma, 0, columns);
    wait_for_previous_kernel();
    allow_next_kernel();
  }
  __shared__ float2 slots[2][16];
  const bool whole = kFits || whole_packs, casts = args.cast.casts();
  const int64_t span = blockDim.x * kForwardPacks * kPack, step = gridDim.x * blockDim.y;
  const int64_t end = casts ? round_up(args.rows, kQuantizedPadding) : args.rows;
  const float known = args.cast.known != nullptr ? *args.cast.known : 0.0F;
  const auto count = static_cast<float>(columns);
  Amax<T> amax;
  int turn = 0;
  // Where there are registers for it, the next row is on its way while this one is worked on.
  constexpr bool kLoadsAhead = kBare && sizeof(T) == 2;
  Pack<T> next[kForwardPacks];
  auto load_next = [&](int64_t top) {
    if (top < end) load_packs(args.x, lesser(top + threadIdx.y, args.rows - 1), 0, columns, true, next);
  };
  if (kLoadsAhead) load_next(blockIdx.x * blockDim.y);
  for (int64_t top = blockIdx.x * blockDim.y; top < end; top += step) {
    const int64_t own_row = top + threadIdx.y, row = lesser(own_row, args.rows - 1);  // all must meet the barriers
    Pack<T> x[kForwardPacks];
    if (kLoadsAhead) {
      copy_packs(next, x);
      load_next(top + step);
    } else if (kFits) {
      load_packs(args.x, row, 0, columns, true, x);
      if (row + step < args.rows) prefetch_row<T>(args.x, row + step, columns);
    }
    // Calls visit(n, column, inside) for each pack that is inside the row, and finish(first column) after each span.
    auto sweep = [&](const auto& visit, const auto& finish) {
      for (int64_t start = 0; start < (kFits ? 1 : columns); start += kFits ? 1 : span) {
        if (!kFits) load_packs(args.x, row, start, columns, whole, x);
#pragma unroll
        for (int n = 0; n < kForwardPacks; ++n) {
          const int64_t column = start + (n * blockDim.x + threadIdx.x) * kPack;
          if (column < columns) visit(n, column, kFits ? kPack : pack_count(column, columns));
        }
        finish(start + threadIdx.x * kPack);
      }
    };
    auto sum = [&](const auto& term) {
      float total = 0;
      sweep(
          [&](int n, int64_t, int inside) {
#pragma unroll
            for (int j = 0; j < kPack; ++j) total += j < inside ? term(x[n][j]) : 0.0F;
          },
          [](int64_t) {});
      return row_sum<false>({total, 0}, slots[turn ^= 1]).x;
    };

    const float mean = !kBare && args.mean != nullptr ? sum([](float value) { return value; }) / count : 0.0F;
    const float rstd =
        1.0F / sqrtf(sum([&](float value) { return (value - mean) * (value - mean); }) / count + args.eps);
    const bool padding = own_row != row;
    if (threadIdx.x == 0 && !padding) {
      if (args.mean != nullptr) args.mean[row] = mean;
      args.rstd[row] = rstd;
    }
    if (own_row >= end || (args.y == nullptr && args.cast.amax == nullptr && !casts)) continue;

    Amax<T> amaxes[kForwardPacks];
    auto normalize_pack = [&](int n, int64_t column, int inside) {
      const auto gamma = Pack<T>::load(static_cast<const T*>(args.gamma) + column, inside, whole);
      const auto beta = !kBare && args.beta != nullptr
                            ? Pack<T>::load(static_cast<const T*>(args.beta) + column, inside, whole)
                            : Pack<T>{};
      float values[kPack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] = normalize(x[n][j], mean, rstd, gamma[j] + args.gamma_offset, beta[j]);
      x[n] = padding ? Pack<T>{} : Pack<T>::round(values);
      amaxes[n].add(inside == kPack ? x[n] : Pack<T>::keep_some(x[n], inside));
      if (args.y != nullptr && !padding) x[n].store(static_cast<T*>(args.y) + row * columns + column, inside, whole);
    };
    sweep(normalize_pack, [&](int64_t first) {
      uint32_t bits[kForwardPacks];
#pragma unroll
      for (int n = 0; n < kForwardPacks; ++n) {
        bits[n] = amaxes[n].bits();
        amax.add(amaxes[n]);
        amaxes[n] = {};
      }
      if (casts) cast_packs(args, own_row, columns, first, known, x, bits);
    });
  }
  if (args.cast.amax != nullptr) amax.fold_into(args.cast.amax, peek(args.cast.amax));
}

// A block owns one span of columns and one part of the rows, and keeps that part's gamma and beta gradients in
// registers. If a row has several spans, each block reads the others too, for the row's two means.
// kFits says that a row is one span of whole packs. The next one is then on its way while this one is worked on.
template <class T, bool kFits>
__global__ void __launch_bounds__(kBackwardThreads)
    norm_backward_kernel(const __grid_constant__ NormBackwardArgs args, bool whole_packs) {
  using Packs = Pack<T>[kBackwardPacks];
  __shared__ float2 slots[2][16];
  const bool whole = kFits || whole_packs;
  const unsigned spans = kFits ? 1 : gridDim.x;
  const int64_t span = blockDim.x * kBackwardPacks * kPack, own = kFits ? 0 : blockIdx.x * span;
  float d_gamma[kBackwardPacks][kPack] = {}, d_beta[kBackwardPacks][kPack] = {};
  Amax<T> amax;
  int turn = 0;
  Packs gamma, next_x, next_dy;
  float next_mean = 0, next_rstd = 0;
  auto load_next = [&](int64_t row) {
    if (row >= args.rows) return;
    next_mean = args.mean != nullptr ? args.mean[row] : 0.0F, next_rstd = args.rstd[row];
    if (!kFits) return;
    load_packs(args.x, row, 0, args.columns, true, next_x);
    load_packs(args.dy, row, 0, args.columns, true, next_dy);
  };
  if (kFits) load_packs(args.gamma, 0, 0, args.columns, true, gamma);
  load_next(blockIdx.y);
  for (int64_t row = blockIdx.y; row < args.rows; row += args.parts, turn ^= 1) {
    const float mean = next_mean, rstd = next_rstd;
    Packs x, dy, residual = {};
    if (kFits) copy_packs(next_x, x), copy_packs(next_dy, dy);
    load_next(row + args.parts);
    if (args.residual != nullptr) load_packs(args.residual, row, own, args.columns, whole, residual);
    if (spans == 1 && row + args.parts < args.rows) {
      if (!kFits) prefetch_row<T>(args.x, row + args.parts, args.columns);
      if (!kFits) prefetch_row<T>(args.dy, row + args.parts, args.columns);
      if (args.residual != nullptr) prefetch_row<T>(args.residual, row + args.parts, args.columns);
    }
    float2 sums{};
    for (unsigned step = 1; step <= spans; ++step) {  // ends on its own span
      if (!kFits) {
        const int64_t start = (blockIdx.x + step - (blockIdx.x + step < spans ? 0 : spans)) * span;
        load_packs(args.x, row, start, args.columns, whole, x);
        load_packs(args.dy, row, start, args.columns, whole, dy);
        load_packs(args.gamma, 0, start, args.columns, whole, gamma);
      }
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
      const auto rounded = Pack<T>::round(dx);
      amax.add(whole ? rounded : Pack<T>::keep_some(rounded, pack_count(column, args.columns)));
      rounded.store(to, pack_count(column, args.columns), whole);
    }
  }
  if (args.amax != nullptr) amax.fold_into(args.amax, peek(args.amax));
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

// The commonest widths have kernels of their own.
template <class T>
auto bare_kernel(int64_t columns) {
  if constexpr (std::is_same_v<T, __nv_bfloat16>) {
    if (columns == 2048) return norm_kernel<T, true, true, 64>;
    if (columns == 4096) return norm_kernel<T, true, true, 128>;
    if (columns == 8192) return norm_kernel<T, true, true, 256>;
  }
  return norm_kernel<T, true, true>;
}

}  // namespace

void run(Cuda cuda, const NormArgs& args) {
  const auto wanted =
      static_cast<unsigned>(lesser<int64_t>(ceil_div(args.columns, kForwardPacks * kPack), kForwardThreads));
  const unsigned along = greater(std::bit_ceil(wanted), 32U), rows = kForwardThreads / along;
  const bool whole = args.columns % kPack == 0, fits = whole && args.columns <= along * kForwardPacks * kPack;
  const int64_t padded = args.cast.codes != nullptr ? round_up(args.rows, kQuantizedPadding) : args.rows;
  const int64_t blocks = lesser<int64_t>(ceil_div(padded, rows), kResidentBlocks * args.multiprocessors);
  with_float_type(args.dtype, [&]<class T>() {
    const auto fitting =
        args.mean == nullptr && args.beta == nullptr ? bare_kernel<T>(args.columns) : norm_kernel<T, true>;
    const auto kernel = fits ? fitting : norm_kernel<T, false>;
    const Launch shape{blocks_for(blocks), {along, rows}};
    if (args.rows <= kFewRows) return launch_early(cuda, "norm", kernel, shape, args, whole);
    launch(cuda, "norm", kernel, shape, args, whole);
  });
}

void run(Cuda cuda, const NormBackwardArgs& args) {
  const int64_t threads = ceil_div(args.columns, kBackwardPacks * kPack), spans = ceil_div(threads, kBackwardThreads);
  const Launch shape{{blocks_for(spans), blocks_for(args.parts)}, blocks_for(round_up(ceil_div(threads, spans), 32))};
  with_float_type(args.dtype, [&]<class T>() {
    const bool whole = args.columns % kPack == 0;
    // Two rows of FP32 would not fit in the registers.
    const auto kernel = whole && spans == 1 ? norm_backward_kernel<T, sizeof(T) == 2> : norm_backward_kernel<T, false>;
    launch(cuda, "norm_backward", kernel, shape, args, whole);
  });
}

}  // namespace octavo
