// Octavo's own attention, for whatever cuDNN refuses: any dtype, head size and strides, in linear memory.
//
// With s = q k^T * scale + terms, p = exp(s - lse), m the dropout factors and ds = p * (m * do v^T - rowsum(do * o)):
//   o = (m * p) v      dq = ds k * scale      dk = ds^T q * scale      dv = (m * p)^T do
// Each is a sum of weighted rows, so one kernel serves all four. A block owns 64 rows and one tile's width of the
// result, and walks over the other side's rows. No two blocks write the same element, so every run gives the same bits.
#include "cuda/cudnn_attention.h"
#include "cuda/warp_product.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 128, kRows = 64;

// For cuDNN's FP8 kernel. Probabilities are at most 1, and unscaled ones below 2^-10 would vanish.
__device__ __align__(16) float probability_scales[8] = {256, 0, 0, 0, 1.0F / 256};

enum class Result : uint8_t { kO, kDq, kDk, kDv };

// The arguments of either pass.
struct Tensors : GradientInputs {
  float *new_lse, *maxima;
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

// This lane's rows and columns among a block's 64 x 64 scores.
__device__ __forceinline__ int lane_row(int half) { return threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4 + 8 * half; }
__device__ __forceinline__ int lane_column(int n, int e) { return n * 8 + threadIdx.x % 4 * 2 + e; }

// Calls visit(n, e) for each of this lane's columns.
template <class Visit>
__device__ __forceinline__ void for_each_column(const Visit& visit) {
#pragma unroll
  for (int n = 0; n < 8; ++n) {
#pragma unroll
    for (int e = 0; e < 2; ++e) visit(n, e);
  }
}

// The terms of 64 queries by 64 keys. They take the room of a tile.
using Terms = float[kRows][kRows + 4];
static_assert(sizeof(Terms) == sizeof(Tile<float>));

// Going through shared memory keeps this loop rolled and its loads coalesced, whichever side a block owns.
__device__ __noinline__ void load_terms(Terms& terms, const AttentionInputs& args, int64_t b, int64_t head,
                                        int64_t first_query, int64_t first_key) {
  const Sequence sequence = args.sequence(b);
  const float slope = args.slope(b, head);
  const int j = threadIdx.x % kRows;
#pragma unroll 4
  for (int i = threadIdx.x / kRows; i < kRows; i += kThreads / kRows) {
    const bool inside = first_query + i < sequence.queries.length && first_key + j < sequence.keys.length;
    terms[i][j] = inside ? args.term(sequence, head, slope, first_query + i, first_key + j) : -kInfinity;
  }
}

// The rows of the other side that own row `row` meets.
template <bool kOwnsKeys>
__device__ __forceinline__ int64_t begin_of(const Sequence& sequence, int64_t row) {
  return greater<int64_t>(kOwnsKeys ? sequence.band.first_query(row) : sequence.band.first_key(row), 0);
}

template <bool kOwnsKeys>
__device__ __forceinline__ int64_t end_of(const Sequence& sequence, int64_t row) {
  return kOwnsKeys ? lesser<int64_t>(sequence.band.last_query(row) + 1, sequence.queries.length)
                   : lesser<int64_t>(sequence.band.last_key(row) + 1, sequence.keys.length);
}

// Turns the products of own rows from `first` and other rows from `start` into scores, with -Inf for hidden ones.
// `spare` is a tile that may be overwritten.
template <bool kOwnsKeys>
__device__ __forceinline__ void to_scores(Fragment (&scores)[8], const AttentionInputs& args, const Sequence& sequence,
                                          int64_t head, int64_t first, int64_t start, void* spare) {
  auto offset_of = [&](int64_t other) {
    return static_cast<int>(lesser<int64_t>(greater<int64_t>(other - start, 0), kRows));
  };
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t row = first + lane_row(half);
    const bool exists = row < (kOwnsKeys ? sequence.keys : sequence.queries).length;
    const int low = offset_of(begin_of<kOwnsKeys>(sequence, row));
    const int high = exists ? offset_of(end_of<kOwnsKeys>(sequence, row)) : 0;
    for_each_column([&](int n, int e) {
      float& s = scores[n][2 * half + e];
      // Not fused with the later subtraction, so that the largest score gives exactly 1.
      s = lane_column(n, e) >= low && lane_column(n, e) < high ? __fmul_rn(s, args.problem.scale) : -kInfinity;
    });
  }
  if (!args.has_terms()) return;
  Terms& terms = *static_cast<Terms*>(spare);
  __syncthreads();
  load_terms(terms, args, sequence.index, head, kOwnsKeys ? start : first, kOwnsKeys ? first : start);
  __syncthreads();
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    for_each_column([&](int n, int e) {
      const int own = lane_row(half), other = lane_column(n, e);
      float& s = scores[n][2 * half + e];
      s = with_term(s, kOwnsKeys ? terms[other][own] : terms[own][other]);
    });
  }
}

template <class T>
__device__ __forceinline__ Rows<T> rows_of(const void* data, const HeadStrides& strides, int64_t b, Span span,
                                           int64_t head, int64_t first, int64_t end) {
  return {static_cast<const T*>(data) + strides.at(b, span.start, head), strides.position, first, end};
}

template <class T, Result kResult>
struct Shape {
  static constexpr bool kOwnsKeys = kResult == Result::kDk || kResult == Result::kDv;
  static constexpr bool kNeedsDs = kResult == Result::kDq || kResult == Result::kDk;
  TokenMap map;
  int64_t heads, size, tiles, chunks;

  // Packed sequence b takes the tiles from start / 64 + b on, which leaves it enough with no count of the others'.
  __host__ __device__ explicit Shape(const AttentionInputs& args)
      : map(kOwnsKeys ? args.key_map() : args.query_map()),
        heads(kOwnsKeys ? args.problem.groups : args.problem.heads),
        size(kNeedsDs ? args.problem.qk_size : args.problem.v_size),
        tiles(map.packed ? map.length / kRows + map.batch : ceil_div(map.length, kRows)),
        chunks(ceil_div(size, Tile<T>::kColumns)) {}

  [[nodiscard]] __host__ __device__ int64_t first_tile(int64_t b) const {
    return map.packed ? map.spans[b].start / kRows + b : 0;
  }
};

template <class T, Result kResult>
__global__ void __launch_bounds__(kThreads) attention_kernel(const __grid_constant__ Tensors args) {
  using Own = Shape<T, kResult>;
  extern __shared__ __align__(16) char shared[];
  auto* const tiles = reinterpret_cast<Tile<T>*>(shared);  // the other side's, then this block's one or two
  const AttentionProblem& p = args.problem;
  const Own own(args);
  const int64_t tile = blockIdx.x % own.tiles, column = blockIdx.x / own.tiles % own.chunks * Tile<T>::kColumns;
  const int64_t own_head = blockIdx.x / (own.tiles * own.chunks) % own.heads;
  const int64_t b = own.map.packed ? own.map.last_up_to(tile, [&](int64_t at) { return own.first_tile(at); })
                                   : blockIdx.x / (own.tiles * own.chunks * own.heads);
  const Sequence sequence = args.sequence(b);
  const Span span = Own::kOwnsKeys ? sequence.keys : sequence.queries;
  const int64_t first = (tile - own.first_tile(b)) * kRows;
  if (first < 0 || first >= span.length) return;
  const auto width = static_cast<int>(lesser<int64_t>(own.size - column, Tile<T>::kColumns));
  const int64_t group = Own::kOwnsKeys ? own_head : p.group_of(own_head);
  const int64_t head_count = Own::kOwnsKeys ? p.heads / p.groups : 1;
  const int64_t begin = begin_of<Own::kOwnsKeys>(sequence, first);
  const int64_t end = end_of<Own::kOwnsKeys>(sequence, lesser<int64_t>(first + kRows, span.length) - 1);

  Fragment sums[Tile<T>::kColumns / 8] = {};
  float largest[2] = {-kInfinity, -kInfinity}, total[2] = {};  // the forward pass's running softmax
  bool first_visit = true;
  for (int64_t head = own_head * head_count; head < (own_head + 1) * head_count; ++head) {
    for (int64_t start = begin; start < end; start += kRows, first_visit = false) {
      auto rows = [&](const void* data, const HeadStrides& strides, bool of_keys) {
        const bool owned = of_keys == Own::kOwnsKeys;
        return rows_of<T>(data, strides, b, of_keys ? sequence.keys : sequence.queries, of_keys ? group : head,
                          owned ? first : start, owned ? span.length : end);
      };
      const Rows<T> q = rows(args.q, p.q, false), k = rows(args.k, p.k, true);
      const Rows<T> d_o = rows(args.d_o, p.o, false), v = rows(args.v, p.v, true);
      Fragment weights[8] = {}, d_p[8] = {};
      dot_rows(weights, tiles[1], Own::kOwnsKeys ? k : q, tiles[0], Own::kOwnsKeys ? q : k, p.qk_size, first_visit);
      to_scores<Own::kOwnsKeys>(weights, args, sequence, head, first, start, tiles);
      if constexpr (Own::kNeedsDs) {
        dot_rows(d_p, tiles[2], Own::kOwnsKeys ? v : d_o, tiles[0], Own::kOwnsKeys ? d_o : v, p.v_size, first_visit);
      }

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t row = first + lane_row(half);
        float shift = 0;
        if constexpr (kResult == Result::kO) {
          float next = largest[half];
          for_each_column([&](int n, int e) { next = fmaxf(next, weights[n][2 * half + e]); });
          next = across_row(next, [](float x, float y) { return fmaxf(x, y); });
          shift = next == -kInfinity ? 0.0F : next;
          const float decay = exponential(largest[half] - shift);
          largest[half] = next;
          total[half] *= decay;
#pragma unroll
          for (Fragment& sum : sums) sum[2 * half] *= decay, sum[2 * half + 1] *= decay;
        }
        for_each_column([&](int n, int e) {
          float& weight = weights[n][2 * half + e];
          const float score = weight;
          weight = 0;
          if (score == -kInfinity) return;
          const int64_t other = start + lane_column(n, e), at = args.row(sequence, head, Own::kOwnsKeys ? other : row);
          const float probability = exponential(score - (kResult == Result::kO ? shift : args.lse[at]));
          const float kept =
              args.dropout.seed != nullptr ? dropout_factor(args.dropout, at, Own::kOwnsKeys ? row : other) : 1.0F;
          total[half] += probability;
          weight = probability * (Own::kNeedsDs ? kept * d_p[n][2 * half + e] - args.deltas[at] : kept);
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
    const int64_t row = first + lane_row(half);
    float factor = Own::kNeedsDs ? p.scale : 1.0F;
    if constexpr (kResult == Result::kO) {
      const float sum = across_row(total[half], [](float x, float y) { return x + y; });
      factor = sum == 0 ? 0.0F : 1.0F / sum;
      if (row < span.length && column == 0 && lane_column(0, 0) == 0) {
        const int64_t at = args.row(sequence, own_head, row);
        args.new_lse[at] = largest[half] + logf(sum);
        if (args.maxima != nullptr) args.maxima[at] = isnan(sum) ? sum : largest[half];
      }
    }
    if (row >= span.length) continue;
    T* to = static_cast<T*>(args.result) + args.result_strides.at(b, span.start + row, own_head) + column;
#pragma unroll
    for (int n = 0; n < Tile<T>::kColumns / 8; ++n) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if (lane_column(n, e) < width) to[lane_column(n, e)] = static_cast<T>(sums[n][2 * half + e] * factor);
      }
    }
  }
}

// A block owns 64 queries by 64 keys of the bias, and sums ds over all that share them.
template <class T>
__global__ void __launch_bounds__(kThreads) bias_gradient_kernel(const __grid_constant__ BiasGradientArgs args) {
  __shared__ Tile<T> tiles[2];
  const AttentionProblem& p = args.problem;
  const int64_t across = ceil_div(p.keys, kRows), down = ceil_div(p.queries, kRows),
                part = blockIdx.x / (across * down);
  const int64_t start = blockIdx.x % across * kRows, first = blockIdx.x / across % down * kRows;
  const int64_t own_b = part / args.bias_heads, own_head = part % args.bias_heads;
  Fragment sums[8] = {};
  args.for_each_sharer(own_b, own_head, [&](const Sequence& sequence, int64_t head) {
    const int64_t last = lesser<int64_t>(first + kRows, sequence.queries.length) - 1;
    if (last < first || start >= end_of<false>(sequence, last) || start + kRows <= begin_of<false>(sequence, first))
      return;
    auto rows = [&](const void* data, const HeadStrides& strides, bool of_keys) {
      const Span span = of_keys ? sequence.keys : sequence.queries;
      return rows_of<T>(data, strides, sequence.index, span, of_keys ? p.group_of(head) : head, of_keys ? start : first,
                        span.length);
    };
    Fragment scores[8] = {}, d_p[8] = {};
    dot_rows(scores, tiles[1], rows(args.q, p.q, false), tiles[0], rows(args.k, p.k, true), p.qk_size, true);
    to_scores<false>(scores, args, sequence, head, first, start, tiles);
    dot_rows(d_p, tiles[1], rows(args.d_o, p.o, false), tiles[0], rows(args.v, p.v, true), p.v_size, true);
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      if (first + lane_row(half) > last) continue;
      const int64_t at = args.row(sequence, head, first + lane_row(half));
      const float lse = args.lse[at], delta = args.deltas[at];
      for_each_column([&](int n, int e) {
        const float score = scores[n][2 * half + e];
        if (score == -kInfinity) return;
        const float kept =
            args.dropout.seed != nullptr ? dropout_factor(args.dropout, at, start + lane_column(n, e)) : 1.0F;
        sums[n][2 * half + e] += exponential(score - lse) * (kept * d_p[n][2 * half + e] - delta);
      });
    }
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    for_each_column([&](int n, int e) {
      const int64_t query = first + lane_row(half), key = start + lane_column(n, e);
      if (query >= p.queries || key >= p.keys) return;
      args.d_bias[args.strides.at(own_b, own_head, query, key)] = sums[n][2 * half + e] * p.bias_scale;
    });
  }
}

template <class T, Result kResult>
void launch_attention(Cuda cuda, const Tensors& tensors) {
  using Own = Shape<T, kResult>;
  const Own own(tensors);
  const Launch shape{blocks_for(own.map.lines() * own.heads * own.chunks * own.tiles), kThreads,
                     (Own::kNeedsDs ? 3 : 2) * sizeof(Tile<T>)};
  launch(cuda, "attention", attention_kernel<T, kResult>, shape, tensors);
}

}  // namespace

void run(Cuda cuda, const AttentionArgs& args) {
  if (is_fp8(args.problem.dtype)) {
    void* scales = nullptr;
    check_cuda(cudaGetSymbolAddress(&scales, probability_scales), "attention");
    AttentionArgs scaled = args;
    scaled.fp8.probabilities = static_cast<const float*>(scales);
    return run_cudnn(cuda, scaled);
  }
  if (args.cudnn.attention) return run_cudnn(cuda, args);
  const AttentionInputs& inputs = args;
  const Tensors tensors{{inputs, nullptr, nullptr, nullptr}, args.lse, args.maxima, args.o, args.problem.o};
  with_float_type(args.problem.dtype, [&]<class T>() { launch_attention<T, Result::kO>(cuda, tensors); });
}

void run(Cuda cuda, const AttentionBackwardArgs& args) {
  if (args.cudnn.attention) return run_cudnn(cuda, args);
  const AttentionProblem& p = args.problem;
  const GradientInputs& inputs = args;
  with_float_type(p.dtype, [&]<class T>() {
    launch_attention<T, Result::kDq>(cuda, {inputs, nullptr, nullptr, args.dq, p.dq});
    launch_attention<T, Result::kDk>(cuda, {inputs, nullptr, nullptr, args.dk, p.dk});
    launch_attention<T, Result::kDv>(cuda, {inputs, nullptr, nullptr, args.dv, p.dv});
  });
}

void run(Cuda cuda, const BiasGradientArgs& args) {
  const AttentionProblem& p = args.problem;
  const int64_t blocks = args.bias_batch * args.bias_heads * ceil_div(p.queries, kRows) * ceil_div(p.keys, kRows);
  with_float_type(p.dtype, [&]<class T>() {
    launch(cuda, "attention_bias_gradient", bias_gradient_kernel<T>, {blocks_for(blocks), kThreads}, args);
  });
}

}  // namespace octavo
