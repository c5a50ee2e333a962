// Octavo's own attention, for whatever cuDNN refuses: any dtype, head size and strides, in linear memory.
//
// With s = q k^T * scale, p = exp(s - lse), m the dropout factors and ds = p * (m * do v^T - rowsum(do * o)):
//   o = (m * p) v      dq = ds k * scale      dk = ds^T q * scale      dv = (m * p)^T do
// Each is a sum of weighted rows, so one kernel serves all four. A block owns 64 rows and one tile's width of the
// result, and walks over the other side's rows. No two blocks write the same element, so every run gives the same bits.
#include "cuda/cudnn_attention.h"
#include "cuda/warp_product.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 128, kRows = 64;

enum class Result : uint8_t { kO, kDq, kDk, kDv };

// The arguments of either pass.
struct Tensors {
  AttentionProblem problem;
  const void *q, *k, *v, *d_o;
  float* lse;
  const float* deltas;  // rowsum(do * o)
  Dropout dropout;
  void* result;
  HeadStrides result_strides;
};

// Rows [first, end) of one head.
template <class T>
struct Rows {
  const T* head;
  int64_t stride, first, end;
};

// Columns [column, column + width), with zeros past them up to the next 16 and past the last row.
template <class T>
__device__ __noinline__ void load_tile(Tile<T>& tile, const Rows<T> rows, int64_t column, int width) {
  const T* origin = rows.head + rows.first * rows.stride + column;
  const bool aligned = reinterpret_cast<uintptr_t>(origin) % 16 == 0 && rows.stride % kPack == 0 && width % kPack == 0;
  constexpr int kAcross = Tile<T>::kColumns / kPack, kDown = kThreads / kAcross;
  const int at = threadIdx.x % kAcross * kPack, inside = pack_count(at, width);
  if (at >= round_up(width, 16)) return;
  Pack<T> packs[kRows / kDown];
#pragma unroll
  for (int n = 0; n < kRows / kDown; ++n) {
    const int row = n * kDown + threadIdx.x / kAcross;
    const bool present = inside > 0 && rows.first + row < rows.end;
    packs[n] = present ? Pack<T>::load(origin + row * rows.stride + at, inside, aligned) : Pack<T>{};
  }
#pragma unroll
  for (int n = 0; n < kRows / kDown; ++n) packs[n].store(&tile.values[n * kDown + threadIdx.x / kAcross][at]);
}

// products = own * other^T. An own tile that holds whole rows is loaded only the `first` time.
template <class T>
__device__ __forceinline__ void dot_rows(Fragment (&products)[8], Tile<T>& own_tile, const Rows<T>& own,
                                         Tile<T>& other_tile, const Rows<T>& other, int64_t size, bool first) {
  for (int64_t column = 0; column < size; column += Tile<T>::kColumns) {
    const auto width = static_cast<int>(lesser<int64_t>(size - column, Tile<T>::kColumns));
    __syncthreads();
    if (first || size > Tile<T>::kColumns) load_tile(own_tile, own, column, width);
    load_tile(other_tile, other, column, width);
    __syncthreads();
    add_dot_products(products, own_tile, other_tile, width);
  }
}

__device__ __noinline__ float dropout_factor(const Dropout& dropout, int64_t row, int64_t key) {
  const RandomBits bits = dropout.draw(row, key / 4);
  return dropout.factor(key % 4 < 2 ? (key % 2 == 0 ? bits.word[0] : bits.word[1])
                                    : (key % 2 == 0 ? bits.word[2] : bits.word[3]));
}

// Over the four lanes that hold one row.
template <class Combine>
__device__ __forceinline__ float across_row(float value, const Combine& combine) {
  value = combine(value, __shfl_xor_sync(kFullWarp, value, 1));
  return combine(value, __shfl_xor_sync(kFullWarp, value, 2));
}

template <class T, Result kResult>
struct Shape {
  static constexpr bool kOwnsKeys = kResult == Result::kDk || kResult == Result::kDv;
  static constexpr bool kNeedsDs = kResult == Result::kDq || kResult == Result::kDk;
  int64_t length, heads, size, tiles, chunks;

  __host__ __device__ explicit Shape(const AttentionProblem& p)
      : length(kOwnsKeys ? p.keys : p.queries),
        heads(kOwnsKeys ? p.groups : p.heads),
        size(kNeedsDs ? p.qk_size : p.v_size),
        tiles(ceil_div(length, kRows)),
        chunks(ceil_div(size, Tile<T>::kColumns)) {}
};

template <class T, Result kResult>
__global__ void __launch_bounds__(kThreads) attention_kernel(const __grid_constant__ Tensors args) {
  using Own = Shape<T, kResult>;
  extern __shared__ __align__(16) char shared[];
  auto* const tiles = reinterpret_cast<Tile<T>*>(shared);  // the other side's, then this block's one or two
  const AttentionProblem& p = args.problem;
  const Own own(p);
  const int64_t first = blockIdx.x % own.tiles * kRows, column = blockIdx.x / own.tiles % own.chunks * Tile<T>::kColumns;
  const int64_t own_head = blockIdx.x / (own.tiles * own.chunks) % own.heads;
  const int64_t b = blockIdx.x / (own.tiles * own.chunks * own.heads);
  const auto width = static_cast<int>(lesser<int64_t>(own.size - column, Tile<T>::kColumns));
  const int64_t group = Own::kOwnsKeys ? own_head : p.group_of(own_head);
  const int64_t head_count = Own::kOwnsKeys ? p.heads / p.groups : 1;
  const int64_t lane_row = first + threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4;
  const int lane_column = threadIdx.x % 4 * 2;

  // The rows of the other side that own row `row` meets.
  auto begin_of = [&](int64_t row) { return greater<int64_t>(Own::kOwnsKeys ? p.band.first_query(row) : p.band.first_key(row), 0); };
  auto end_of = [&](int64_t row) {
    return Own::kOwnsKeys ? lesser(p.band.last_query(row) + 1, p.queries) : lesser(p.band.last_key(row) + 1, p.keys);
  };
  const int64_t begin = begin_of(first), end = end_of(lesser(first + kRows, own.length) - 1);

  Fragment sums[Tile<T>::kColumns / 8] = {};
  float largest[2] = {-kInfinity, -kInfinity}, total[2] = {};  // the forward pass's running softmax
  bool first_visit = true;
  for (int64_t head = own_head * head_count; head < (own_head + 1) * head_count; ++head) {
    for (int64_t start = begin; start < end; start += kRows, first_visit = false) {
      auto rows_of = [&](const void* data, const HeadStrides& strides, bool of_keys) {
        const bool owned = of_keys == Own::kOwnsKeys;
        return Rows<T>{static_cast<const T*>(data) + strides.at(b, 0, of_keys ? group : head), strides.position,
                       owned ? first : start, owned ? own.length : end};
      };
      const Rows<T> q = rows_of(args.q, p.q, false), k = rows_of(args.k, p.k, true);
      const Rows<T> d_o = rows_of(args.d_o, p.o, false), v = rows_of(args.v, p.v, true);
      Fragment weights[8] = {}, d_p[8] = {};
      dot_rows(weights, tiles[1], Own::kOwnsKeys ? k : q, tiles[0], Own::kOwnsKeys ? q : k, p.qk_size, first_visit);
      if constexpr (Own::kNeedsDs) {
        dot_rows(d_p, tiles[2], Own::kOwnsKeys ? v : d_o, tiles[0], Own::kOwnsKeys ? d_o : v, p.v_size, first_visit);
      }

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t row = lane_row + 8 * half;
        auto offset_of = [&](int64_t other) { return static_cast<int>(lesser<int64_t>(greater<int64_t>(other - start, 0), kRows)); };
        const int low = offset_of(begin_of(row)), high = row < own.length ? offset_of(end_of(row)) : 0;
        auto for_each = [&](const auto& visit) {
#pragma unroll
          for (int n = 0; n < 8; ++n) {
#pragma unroll
            for (int e = 0; e < 2; ++e) {
              const int other = n * 8 + lane_column + e;
              visit(weights[n][2 * half + e], d_p[n][2 * half + e], start + other, other >= low && other < high);
            }
          }
        };
        float shift = 0;
        if constexpr (kResult == Result::kO) {
          float next = largest[half];
          for_each([&](float& s, float, int64_t, bool visible) { next = visible ? fmaxf(next, s * p.scale) : next; });
          next = across_row(next, [](float x, float y) { return fmaxf(x, y); });
          shift = next == -kInfinity ? 0.0F : next;
          const float decay = exponential(largest[half] - shift);
          largest[half] = next;
          total[half] *= decay;
#pragma unroll
          for (Fragment& sum : sums) sum[2 * half] *= decay, sum[2 * half + 1] *= decay;
        }
        for_each([&](float& weight, float dp, int64_t other, bool visible) {
          const float score = weight;
          weight = 0;
          if (!visible) return;
          const int64_t at = p.row(b, head, Own::kOwnsKeys ? other : row);
          // Not fused with the subtraction, so that the largest score gives exactly 1.
          const float probability = exponential(__fmul_rn(score, p.scale) - (kResult == Result::kO ? shift : args.lse[at]));
          const float kept = args.dropout.seed != nullptr ? dropout_factor(args.dropout, at, Own::kOwnsKeys ? row : other) : 1.0F;
          total[half] += probability;
          weight = probability * (Own::kNeedsDs ? kept * dp - args.deltas[at] : kept);
        });
      }

      __syncthreads();
      load_tile(tiles[0], Own::kNeedsDs ? (Own::kOwnsKeys ? q : k) : (Own::kOwnsKeys ? d_o : v), column, width);
      __syncthreads();
      add_weighted_rows(sums, weights, tiles[0], width);
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t row = lane_row + 8 * half;
    float factor = Own::kNeedsDs ? p.scale : 1.0F;
    if constexpr (kResult == Result::kO) {
      const float sum = across_row(total[half], [](float x, float y) { return x + y; });
      factor = sum == 0 ? 0.0F : 1.0F / sum;
      if (row < own.length && column == 0 && lane_column == 0) args.lse[p.row(b, own_head, row)] = largest[half] + logf(sum);
    }
    if (row >= own.length) continue;
    T* to = static_cast<T*>(args.result) + args.result_strides.at(b, row, own_head) + column;
#pragma unroll
    for (int n = 0; n < Tile<T>::kColumns / 8; ++n) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        const int at = n * 8 + lane_column + e;
        if (at < width) to[at] = static_cast<T>(sums[n][2 * half + e] * factor);
      }
    }
  }
}

// deltas = rowsum(do * o), a warp per row.
template <class T>
__global__ void __launch_bounds__(kThreads) deltas_kernel(const AttentionProblem p, const T* o, const T* d_o, float* deltas) {
  const int64_t row = int64_t{blockIdx.x} * (kThreads / 32) + threadIdx.x / 32;
  if (row >= p.batch * p.heads * p.queries) return;
  const int64_t at = p.o.at(row / (p.heads * p.queries), row % p.queries, row / p.queries % p.heads);
  float sum = 0;
  for (int64_t j = threadIdx.x % 32; j < p.v_size; j += 32) sum += static_cast<float>(o[at + j]) * static_cast<float>(d_o[at + j]);
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) deltas[row] = sum;
}

template <class T, Result kResult>
void launch_attention(Cuda cuda, Tensors tensors, void* result, const HeadStrides& strides) {
  using Own = Shape<T, kResult>;
  const Own own(tensors.problem);
  tensors.result = result;
  tensors.result_strides = strides;
  const Launch shape{blocks_for(tensors.problem.batch * own.heads * own.chunks * own.tiles), kThreads,
                     (Own::kNeedsDs ? 3 : 2) * sizeof(Tile<T>)};
  launch(cuda, "attention", attention_kernel<T, kResult>, shape, tensors);
}

}  // namespace

void run(Cuda cuda, const AttentionArgs& args) {
  if (args.cudnn) return run_cudnn(cuda, args);
  const Tensors tensors{args.problem, args.q, args.k, args.v, nullptr, args.lse, nullptr, args.dropout};
  with_float_type(args.problem.dtype,
                  [&]<class T>() { launch_attention<T, Result::kO>(cuda, tensors, args.o, args.problem.o); });
}

void run(Cuda cuda, const AttentionBackwardArgs& args) {
  if (args.cudnn) return run_cudnn(cuda, args);
  const AttentionProblem& p = args.problem;
  auto* const deltas = static_cast<float*>(args.workspace);
  const Tensors tensors{p, args.q, args.k, args.v, args.d_o, const_cast<float*>(args.lse), deltas, args.dropout};
  with_float_type(p.dtype, [&]<class T>() {
    launch(cuda, "attention", deltas_kernel<T>, {blocks_for(ceil_div(p.batch * p.heads * p.queries, kThreads / 32)), kThreads},
           p, static_cast<const T*>(args.o), static_cast<const T*>(args.d_o), deltas);
    launch_attention<T, Result::kDq>(cuda, tensors, args.dq, p.dq);
    launch_attention<T, Result::kDk>(cuda, tensors, args.dk, p.dk);
    launch_attention<T, Result::kDv>(cuda, tensors, args.dv, p.dv);
  });
}

}  // namespace octavo
