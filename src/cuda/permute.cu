// Moves tokens to the rows of their experts and back. A warp takes a token, 1024 columns at a time.
#include "contracts/permute.h"
#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 128;
constexpr int kPacks = 4;  // that a lane has in flight
constexpr int kSpan = 32 * kPack * kPacks;

// A lane's share of a span of one row.
template <class T>
struct Share {
  Pack<T> packs[kPacks];

  static __device__ __forceinline__ int64_t column(int64_t start, int p) {
    return start + (p * 32 + threadIdx.x % 32) * kPack;
  }

  static __device__ __forceinline__ Share load(const void* matrix, int64_t row, int64_t start, int64_t columns) {
    const T* from = static_cast<const T*>(matrix) + row * columns;
    Share share = {};
    if (columns % kPack == 0) {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        if (column(start, p) < columns) share.packs[p] = Pack<T>::load(from + column(start, p));
      }
    } else {
#pragma unroll
      for (int p = 0; p < kPacks; ++p) {
        share.packs[p] = Pack<T>::load_some(from + column(start, p), pack_count(column(start, p), columns));
      }
    }
    return share;
  }

  // Stores value(p, j) for element j of pack p.
  template <class Value>
  static __device__ __forceinline__ void store(void* matrix, int64_t row, int64_t start, int64_t columns,
                                               const Value& value) {
#pragma unroll
    for (int p = 0; p < kPacks; ++p) {
      float values[kPack];
#pragma unroll
      for (int j = 0; j < kPack; ++j) values[j] = value(p, j);
      const int count = pack_count(column(start, p), columns);
      T* to = static_cast<T*>(matrix) + row * columns + column(start, p);
      if (count > 0) Pack<T>::round(values).store(to, count, columns % kPack == 0);
    }
  }
};

// Calls visit(entry, position, prob) for each copy of a token. A mask has a slot for every expert, most of them empty.
template <class Visit>
__device__ __forceinline__ void for_each_copy(const Placement& args, int64_t token, const Visit& visit) {
  const int64_t end = (token + 1) * args.slots;
  for (int64_t first = token * args.slots; first < end; first += 32) {
    const int64_t entry = first + threadIdx.x % 32;
    const int32_t position = entry < end ? args.positions[entry] : -1;
    const float prob = entry < end ? args.prob(entry) : 0.0F;
    for (unsigned lanes = __ballot_sync(kFullWarp, position >= 0); lanes != 0; lanes &= lanes - 1) {
      const int lane = __ffs(lanes) - 1;
      visit(first + lane, __shfl_sync(kFullWarp, position, lane), __shfl_sync(kFullWarp, prob, lane));
    }
  }
}

__device__ __forceinline__ int64_t own_token() { return int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32; }

template <class T>
__global__ void __launch_bounds__(kThreads) merge_kernel(const __grid_constant__ MergeArgs args) {
  const int64_t token = own_token();
  for (int64_t start = 0; start < args.columns && token < args.tokens; start += kSpan) {
    float sums[kPacks][kPack] = {};
    auto add = [&](const void* matrix, int64_t row, float factor) {
      const auto share = Share<T>::load(matrix, row, start, args.columns);
#pragma unroll
      for (int i = 0; i < kPacks * kPack; ++i) sums[i / kPack][i % kPack] += factor * share.packs[i / kPack][i % kPack];
    };
    if (args.residual != nullptr) add(args.residual, token, 1);
    bool lost = false;
    for_each_copy(args, token, [&](int64_t, int32_t position, float prob) {
      lost |= args.is_lost(position);
      if (!args.is_lost(position)) add(args.from, position, prob);
    });
    Share<T>::store(args.to, token, start, args.columns, [&](int p, int j) { return lost ? NAN : sums[p][j]; });
  }
}

template <class T>
__global__ void __launch_bounds__(kThreads) spread_kernel(const __grid_constant__ SpreadArgs args) {
  const int64_t token = own_token();
  if (token >= args.tokens) return;
  for (int64_t slot = threadIdx.x % 32; slot < args.slots && args.dots != nullptr; slot += 32) {
    args.dots[token * args.slots + slot] = 0;
  }
  __syncwarp();
  for_each_copy(args, token, [&](int64_t entry, int32_t position, float prob) {
    if (args.is_lost(position)) {
      if (args.lost != nullptr && threadIdx.x % 32 == 0) *args.lost = 1;
      if (args.dots != nullptr && threadIdx.x % 32 == 0) args.dots[entry] = NAN;
      return;
    }
    float dot = 0;
    for (int64_t start = 0; start < args.columns; start += kSpan) {
      const auto own = Share<T>::load(args.from, token, start, args.columns);
      if (args.dots != nullptr) {
        const auto other = Share<T>::load(args.other, position, start, args.columns);
#pragma unroll
        for (int i = 0; i < kPacks * kPack; ++i)
          dot += own.packs[i / kPack][i % kPack] * other.packs[i / kPack][i % kPack];
      }
      if (args.to == nullptr) continue;
      Share<T>::store(args.to, position, start, args.columns, [&](int p, int j) { return prob * own.packs[p][j]; });
    }
    dot = warp_sum(dot);
    if (args.dots != nullptr && threadIdx.x % 32 == 0) args.dots[entry] = dot;
  });
}

Launch by_token(const Placement& args) { return {blocks_for(ceil_div(args.tokens, kThreads / 32)), kThreads}; }

}  // namespace

void run(Cuda cuda, const MergeArgs& args) {
  with_float_type(args.dtype, [&]<class T>() { launch(cuda, "merge", merge_kernel<T>, by_token(args), args); });
}

void run(Cuda cuda, const SpreadArgs& args) {
  with_float_type(args.dtype, [&]<class T>() { launch(cuda, "spread", spread_kernel<T>, by_token(args), args); });
}

}  // namespace octavo
