// The tiled attention, for whatever faster ones refuse: any dtype, head size and strides, in linear memory.
//
// With s = q k^T * scale + terms, p = exp(s - lse), m the dropout factors and ds = p * (m * do v^T - rowsum(do * o)):
//   o = (m * p) v      dq = ds k * scale      dk = ds^T q * scale      dv = (m * p)^T do
// Each is a sum of weighted rows, so one kernel serves all four. A block owns 64 rows and one tile's width of the
// result, and walks over the other side's rows. No two blocks write the same element, so every run gives the same bits.
#include "contracts/attention.h"
#include "cuda/common/warp_product.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 128, kRows = 64;

enum class Result : uint8_t { kO, kDq, kDk, kDv };

// The arguments of either pass.
struct Params : GradientInputs {
  float *new_lse, *maxima, *corrections;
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
  constexpr int kThreadsPerRow = Tile<T>::kColumns / kPack, kRowsPerPass = kThreads / kThreadsPerRow;
  const int at = threadIdx.x % kThreadsPerRow * kPack, inside = pack_count(at, width);
  if (at >= round_up(width, 16)) return;
  Pack<T> packs[kRows / kRowsPerPass];
#pragma unroll
  for (int n = 0; n < kRows / kRowsPerPass; ++n) {
    const int row = n * kRowsPerPass + threadIdx.x / kThreadsPerRow;
    const bool present = inside > 0 && rows.first + row < rows.end;
    packs[n] = present ? Pack<T>::load(origin + row * rows.stride + at, inside, aligned) : Pack<T>{};
  }
#pragma unroll
  for (int n = 0; n < kRows / kRowsPerPass; ++n)
    packs[n].store(&tile.values[n * kRowsPerPass + threadIdx.x / kThreadsPerRow][at]);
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

__device__ __noinline__ float dropout_factor(const Dropout& dropout, const ScoreDropout mask, int64_t query,
                                             int64_t key) {
  return dropout.factor(mask.bits(query, key));
}

// Over the four lanes that hold one row.
template <class Combine>
__device__ __forceinline__ float quad_reduce(float value, const Combine& combine) {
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

// What the summaries of the mask's rows tell of 64 queries by 64 keys. All threads of a block get the same answer.
enum class TileMask : uint8_t { kAllVisible, kMixed, kAllHidden };

__device__ __noinline__ TileMask classify_tile(const AttentionInputs& args, int64_t b, int64_t head,
                                               int64_t first_query, int64_t first_key) {
  const Sequence sequence = args.sequence(b);
  const int64_t query = first_query + threadIdx.x;
  bool shows = false, hides = false;
  if (threadIdx.x < kRows && query < sequence.queries.length) {
    const MaskRow& row = args.mask.summary(b, head, args.mask_row(sequence, query));
    const int64_t low = args.mask_column(sequence, first_key);
    const int64_t high = args.mask_column(sequence, lesser<int64_t>(first_key + kRows, sequence.keys.length) - 1);
    shows = row.may_show(low, high, args.mask.columns);
    hides = row.may_hide(low, high, args.mask.columns);
  }
  if (__syncthreads_or(shows) == 0) return TileMask::kAllHidden;
  return __syncthreads_or(hides) != 0 ? TileMask::kMixed : TileMask::kAllVisible;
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

__device__ __noinline__ float cap_score(float score, float softcap) {
  return score == -kInfinity ? score : capped(score, softcap);
}

// Turns the products of own rows from `first` and other rows from `start` into scores, with -Inf for hidden ones.
// `spare` is a tile that may be overwritten. Calls on_capped(n, i, score) for each score of a fragment that is capped.
template <bool kOwnsKeys, class OnCapped>
__device__ __forceinline__ void to_scores(Fragment (&scores)[8], const AttentionInputs& args, const Sequence& sequence,
                                          int64_t head, int64_t first, int64_t start, bool has_terms, void* spare,
                                          const OnCapped& on_capped) {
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
  if (args.problem.softcap != 0) {
#pragma unroll
    for (int i = 0; i < 32; ++i) {
      float& s = scores[i / 4][i % 4];
      s = cap_score(s, args.problem.softcap);
      on_capped(i / 4, i % 4, s);
    }
  }
  if (!has_terms) return;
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

// How the result is cut among thread blocks.
template <class T, Result kResult>
struct Tiling {
  static constexpr bool kOwnsKeys = kResult == Result::kDk || kResult == Result::kDv;
  static constexpr bool kNeedsDs = kResult == Result::kDq || kResult == Result::kDk;
  TokenMap map;
  int64_t heads, size, tiles, chunks;

  // Packed sequence b takes the tiles from start / 64 + b on, which leaves it enough with no count of the others'.
  __host__ __device__ explicit Tiling(const AttentionInputs& args)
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
__global__ void __launch_bounds__(kThreads) attention_kernel(const __grid_constant__ Params args) {
  using Own = Tiling<T, kResult>;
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

  Fragment accumulator[Tile<T>::kColumns / 8] = {};
  float row_max[2] = {-kInfinity, -kInfinity}, row_sum[2] = {};  // the forward pass's online softmax
  bool first_visit = true;
  const bool drops = args.dropout.seed != nullptr;
  for (int64_t head = own_head * head_count; head < (own_head + 1) * head_count; ++head) {
    const ScoreDropout dropout = drops ? args.dropout.of_head(b, head) : ScoreDropout{};
    for (int64_t start = begin; start < end; start += kRows) {
      const TileMask tile_mask =
          args.mask.hidden == nullptr
              ? TileMask::kAllVisible
              : classify_tile(args, b, head, Own::kOwnsKeys ? start : first, Own::kOwnsKeys ? first : start);
      if (tile_mask == TileMask::kAllHidden) continue;
      const bool has_terms = tile_mask == TileMask::kMixed || p.biased || p.alibi;
      auto rows = [&](const void* data, const HeadStrides& strides, bool of_keys) {
        const bool owned = of_keys == Own::kOwnsKeys;
        return rows_of<T>(data, strides, b, of_keys ? sequence.keys : sequence.queries, of_keys ? group : head,
                          owned ? first : start, owned ? span.length : end);
      };
      const Rows<T> q = rows(args.q, p.q, false), k = rows(args.k, p.k, true);
      const Rows<T> d_o = rows(args.d_o, p.o, false), v = rows(args.v, p.v, true);
      Fragment weights[8] = {}, d_p[8] = {}, derivatives[8] = {};
      dot_rows(weights, tiles[1], Own::kOwnsKeys ? k : q, tiles[0], Own::kOwnsKeys ? q : k, p.qk_size, first_visit);
      to_scores<Own::kOwnsKeys>(
          weights, args, sequence, head, first, start, has_terms, tiles,
          [&](int n, int i, float score) { derivatives[n][i] = cap_derivative(score, p.softcap); });
      if constexpr (Own::kNeedsDs) {
        dot_rows(d_p, tiles[2], Own::kOwnsKeys ? v : d_o, tiles[0], Own::kOwnsKeys ? d_o : v, p.v_size, first_visit);
      }

#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const int64_t row = first + lane_row(half);
        float shift = 0;
        if constexpr (kResult == Result::kO) {
          float new_max = row_max[half];
          for_each_column([&](int n, int e) { new_max = fmaxf(new_max, weights[n][2 * half + e]); });
          new_max = quad_reduce(new_max, [](float x, float y) { return fmaxf(x, y); });
          shift = new_max == -kInfinity ? 0.0F : new_max;
          const float rescale = exponential(row_max[half] - shift);
          row_max[half] = new_max;
          row_sum[half] *= rescale;
#pragma unroll
          for (Fragment& fragment : accumulator) {
            fragment[2 * half] *= rescale;
            fragment[2 * half + 1] *= rescale;
          }
        }
        for_each_column([&](int n, int e) {
          float& weight = weights[n][2 * half + e];
          const float score = weight;
          weight = 0;
          if (score == -kInfinity) return;
          const int64_t other = start + lane_column(n, e);
          const int64_t query = Own::kOwnsKeys ? other : row, key = Own::kOwnsKeys ? row : other;
          const int64_t at = args.row(sequence, head, query);
          const float probability = exponential(score - (kResult == Result::kO ? shift : args.lse[at]));
          const float kept = drops ? dropout_factor(args.dropout, dropout, query, key) : 1.0F;
          row_sum[half] += probability;
          weight = probability * (Own::kNeedsDs ? kept * d_p[n][2 * half + e] - args.deltas[at] : kept);
          if (Own::kNeedsDs && p.softcap != 0) weight *= derivatives[n][2 * half + e];
        });
      }

      __syncthreads();
      if constexpr (kResult == Result::kO) load_tile(tiles[0], v, column, width);
      if constexpr (kResult == Result::kDq) load_tile(tiles[0], k, column, width);
      if constexpr (kResult == Result::kDk) load_tile(tiles[0], q, column, width);
      if constexpr (kResult == Result::kDv) load_tile(tiles[0], d_o, column, width);
      __syncthreads();
      add_weighted_rows(accumulator, weights, tiles[0], width);
      first_visit = false;
    }
  }

#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int64_t row = first + lane_row(half);
    float factor = Own::kNeedsDs ? p.scale : 1.0F;
    if constexpr (kResult == Result::kO) {
      const float sum = quad_reduce(row_sum[half], [](float x, float y) { return x + y; });
      factor = sum == 0 ? 0.0F : 1.0F / sum;
      if (row < span.length && column == 0 && lane_column(0, 0) == 0) {
        const int64_t at = args.row(sequence, own_head, row);
        const float lse = args.new_lse[at] = row_max[half] + logf(sum);
        if (args.corrections != nullptr) args.corrections[at] = lse_correction(lse, row_max[half], sum);
        if (args.maxima != nullptr) args.maxima[at] = isnan(sum) ? sum : row_max[half];
      }
    }
    if (row >= span.length) continue;
    T* to = static_cast<T*>(args.result) + args.result_strides.at(b, span.start + row, own_head) + column;
#pragma unroll
    for (int n = 0; n < Tile<T>::kColumns / 8; ++n) {
#pragma unroll
      for (int e = 0; e < 2; ++e) {
        if (lane_column(n, e) < width) to[lane_column(n, e)] = static_cast<T>(accumulator[n][2 * half + e] * factor);
      }
    }
  }
}

// A block owns 64 queries by 64 keys of the bias, and sums ds over all that share them.
template <class T>
__global__ void __launch_bounds__(kThreads) bias_gradient_kernel(const __grid_constant__ BiasGradientArgs args) {
  __shared__ Tile<T> tiles[2];
  const AttentionProblem& p = args.problem;
  const int64_t key_tiles = ceil_div(p.keys, kRows), query_tiles = ceil_div(p.queries, kRows);
  const int64_t part = blockIdx.x / (key_tiles * query_tiles);
  const int64_t start = blockIdx.x % key_tiles * kRows, first = blockIdx.x / key_tiles % query_tiles * kRows;
  const int64_t own_b = part / args.bias_heads, own_head = part % args.bias_heads;
  Fragment accumulator[8] = {};
  args.for_each_sharer(own_b, own_head, [&](const Sequence& sequence, int64_t head) {
    const int64_t last = lesser<int64_t>(first + kRows, sequence.queries.length) - 1;
    if (last < first || start >= end_of<false>(sequence, last) || start + kRows <= begin_of<false>(sequence, first))
      return;
    auto rows = [&](const void* data, const HeadStrides& strides, bool of_keys) {
      const Span span = of_keys ? sequence.keys : sequence.queries;
      return rows_of<T>(data, strides, sequence.index, span, of_keys ? p.group_of(head) : head, of_keys ? start : first,
                        span.length);
    };
    const bool drops = args.dropout.seed != nullptr;
    const ScoreDropout dropout = drops ? args.dropout.of_head(sequence.index, head) : ScoreDropout{};
    Fragment scores[8] = {}, d_p[8] = {};
    dot_rows(scores, tiles[1], rows(args.q, p.q, false), tiles[0], rows(args.k, p.k, true), p.qk_size, true);
    to_scores<false>(scores, args, sequence, head, first, start, true, tiles, [](int, int, float) {});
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
            drops ? dropout_factor(args.dropout, dropout, first + lane_row(half), start + lane_column(n, e)) : 1.0F;
        accumulator[n][2 * half + e] += exponential(score - lse) * (kept * d_p[n][2 * half + e] - delta);
      });
    }
  });
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    for_each_column([&](int n, int e) {
      const int64_t query = first + lane_row(half), key = start + lane_column(n, e);
      if (query >= p.queries || key >= p.keys) return;
      args.d_bias[args.strides.at(own_b, own_head, query, key)] = accumulator[n][2 * half + e] * p.bias_scale;
    });
  }
}

template <class T, Result kResult>
void launch_attention(Cuda cuda, const Params& params) {
  using Own = Tiling<T, kResult>;
  const Own own(params);
  const Launch shape{blocks_for(own.map.lines() * own.heads * own.chunks * own.tiles), kThreads,
                     (Own::kNeedsDs ? 3 : 2) * sizeof(Tile<T>)};
  launch(cuda, "attention", attention_kernel<T, kResult>, shape, params);
}

}  // namespace

void run(Cuda cuda, const AttentionArgs& args) {
  const AttentionInputs& inputs = args;
  const Params params{
      {inputs, nullptr, nullptr, nullptr}, args.lse, args.maxima, args.corrections, args.o, args.problem.o};
  with_float_type(args.problem.dtype, [&]<class T>() { launch_attention<T, Result::kO>(cuda, params); });
}

void run(Cuda cuda, const AttentionBackwardArgs& args) {
  const AttentionProblem& p = args.problem;
  const GradientInputs& inputs = args;
  with_float_type(p.dtype, [&]<class T>() {
    launch_attention<T, Result::kDq>(cuda, {inputs, nullptr, nullptr, nullptr, args.dq, p.dq});
    launch_attention<T, Result::kDk>(cuda, {inputs, nullptr, nullptr, nullptr, args.dk, p.dk});
    launch_attention<T, Result::kDv>(cuda, {inputs, nullptr, nullptr, nullptr, args.dv, p.dv});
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
