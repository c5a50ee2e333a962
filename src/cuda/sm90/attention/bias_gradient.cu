// The gradient of attention's bias on Hopper. A block owns a tile of the bias, and for each sequence and head that
// shares it, in a fixed order, does
//   p = exp(q k^T + terms - lse),  d_bias += p * (dropout(do v^T) - delta).
//
// The kernel is persistent. One thread loads the factors of both products by TMA, 64 columns at a time, so heads may
// have any size. Two consumer warpgroups take 64 queries each.
#include "cuda/sm90/attention/scores.cuh"

namespace octavo {
namespace sm90::attention {
namespace {

template <class Element, ScoreVariant kVariant>
struct Config : VariantTraits<kVariant> {
  using T = Element;
  static constexpr bool kOwnsKeys = false;
  static constexpr int kQueries = AttentionTiling::bias_gradient().own_rows;
  static constexpr int kKeys = AttentionTiling::bias_gradient().other_rows;
  static constexpr int kStages = 5, kBiasStages = Config::kStagesBias ? 2 : 0;

  struct SharedStorage {
    uint8_t of_queries[kStages][kQueries * kRowBytes], of_keys[kStages][kKeys * kRowBytes];
    BiasRing<kBiasStages, kQueries, kKeys> bias;
    Barriers<kStages, (kQueries + kKeys) * kRowBytes> barriers;
  };
};

struct Arguments {
  HeadMaps maps;
  HeadMap d_o;
  HopperBiasGradientArgs args;
  unsigned down, across, tiles;  // of one matrix of the bias, and of all
};

struct BiasTile {
  int line, head, down, across;

  static __device__ __forceinline__ BiasTile of(const Arguments& arguments, unsigned number) {
    const unsigned row = number / arguments.across, matrix = row / arguments.down, heads = arguments.args.bias_heads;
    return {static_cast<int>(matrix / heads), static_cast<int>(matrix % heads), static_cast<int>(row % arguments.down),
            static_cast<int>(number % arguments.across)};
  }

  // Calls visit(tile of queries, head) for all that share this tile and see some of it.
  template <class Visit>
  __device__ __forceinline__ void for_each_sharer(const Arguments& arguments, const Visit& visit) const {
    const HopperBiasGradientArgs& args = arguments.args;
#pragma unroll 1
    for (int b = line; b < static_cast<int>(args.problem.batch); b += args.bias_batch) {
      const OwnTile queries = OwnTile::of(args, b, down * args.tiling.own_rows);
      const auto [begin, end] = queries.band_tiles(args.tiling);
      if (warp_uniform(int{!queries.exists() || across < begin || across >= end}) != 0) continue;
#pragma unroll 1
      for (int sharer = head; sharer < static_cast<int>(args.problem.heads); sharer += args.bias_heads) {
        const bool shows =
            args.bits.cells == nullptr || (effect_on(args, queries, across, sharer) & MaskBits::kShows) != 0;
        if (warp_uniform(int{shows}) != 0) visit(queries, sharer);
      }
    }
  }
};

// The whole warp walks over the tiles, and its first lane loads.
template <class C>
__device__ __forceinline__ void load_factors(const Arguments& arguments, typename C::SharedStorage& shared) {
  const HeadMaps& maps = arguments.maps;
  const AttentionProblem& p = arguments.args.problem;
  PipelineState<C::kStages> write;
  [[maybe_unused]] unsigned bias_tiles = 0;
  for (unsigned number = blockIdx.x; number < arguments.tiles; number += gridDim.x) {
    const BiasTile tile = BiasTile::of(arguments, number);
    tile.for_each_sharer(arguments, [&](const OwnTile& queries, int head) {
      if (threadIdx.x % 32 != 0) return;
      const int group = head / (static_cast<int>(p.heads) / static_cast<int>(p.groups)),
                first_key = tile.across * C::kKeys;
      auto load = [&](const HeadMap& of_queries, const HeadMap& of_keys, int size) {
#pragma unroll 1
        for (int left = 0; left < size; left += kBoxColumns, write.advance()) {
          shared.barriers.wait_empty(write);
          const uint32_t full = shared.barriers.expect(write);
          of_queries.load<C::kQueries, kBoxColumns>(shared.of_queries[write.stage], queries.sequence, queries.own, head,
                                                    queries.first, full, 0, left);
          of_keys.load<C::kKeys, kBoxColumns>(shared.of_keys[write.stage], queries.sequence, queries.other, group,
                                              first_key, full, 0, left);
        }
      };
      if constexpr (C::kStagesBias) {
        shared.bias.load(bias_tiles++, maps.bias, p, queries.sequence, queries.own, head, queries.first, first_key);
      }
      load(maps.q, maps.k, static_cast<int>(p.qk_size));
      load(arguments.d_o, maps.v, static_cast<int>(p.v_size));
    });
  }
}

template <class C>
class Consumer {
 public:
  __device__ Consumer(const Arguments& arguments, typename C::SharedStorage& shared)
      : arguments_(arguments), args_(arguments.args), shared_(shared), warpgroup_(warp_uniform(threadIdx.x / 128)) {}

  __device__ __forceinline__ void run() {
    for (unsigned number = blockIdx.x; number < arguments_.tiles; number += gridDim.x) {
      const BiasTile tile = BiasTile::of(arguments_, number);
      Products sums = {};
      tile.for_each_sharer(arguments_,
                           [&](const OwnTile& queries, int head) { add(queries, head, tile.across * C::kKeys, sums); });
      store(tile, sums);
    }
  }

 private:
  static constexpr int kCount = C::kKeys / 2;
  using Products = float[kCount];

  static __device__ __forceinline__ int row() { return static_cast<int>(threadIdx.x / 32) * kWarpRows + row_in_warp(); }

  __device__ __forceinline__ void multiply(Products& products, int64_t size) {
    const SharedOrigin origin(&shared_);
    int left = 0;
#pragma unroll 1
    do {
      shared_.barriers.wait_full(read_);
      start_dot_products<typename C::T, kBoxColumns>(
          products, origin.tile<C::kQueries>(shared_.of_queries[read_.stage]).down(64 * warpgroup_),
          origin.tile<C::kKeys>(shared_.of_keys[read_.stage]), true);
      wgmma_wait<0>();
      wgmma_fence_operand(products);
      shared_.barriers.release(read_.stage);
      read_.advance();
      left += kBoxColumns;
    } while (left < static_cast<int>(size));
  }

  __device__ __forceinline__ void add(const OwnTile& queries, int head, int first_key, Products& sums) {
    const AttentionProblem& p = args_.problem;
    Step step{.first = first_key};
    step.set_head<C>(args_, queries.sequence, head);
    Scores<C, kCount> scores{args_, queries, step, row(), 0};
    float lse[2], deltas[2];
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t at =
          p.rows.at(queries.sequence, queries.own.start + min(scores.own(r), queries.own.length - 1), head);
      lse[r] = args_.lse[at], deltas[r] = args_.deltas[at];
    }
    const Flags<kCount> visible = scores.visible();

    Products s = {};
    multiply(s, p.qk_size);
    scores.bias_tile = shared_.bias.wait_full(bias_tiles_);
    float unused[scores.kChunk];
#pragma unroll
    for (int i = 0; i < kCount; i += scores.kChunk) scores.finish(s, i, unused);
    shared_.bias.release(bias_tiles_++);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      s[i] = visible.has(i) && s[i] != -kInfinity ? power_of_two((s[i] - lse[row_of_accumulator(i)]) * kLog2E) : 0;
    }

    Products dp = {};
    multiply(dp, p.v_size);
    if (C::drops(args_)) {
      const Flags<kCount> kept = scores.kept();
#pragma unroll
      for (int i = 0; i < kCount; ++i) dp[i] = kept.has(i) ? dp[i] * args_.dropout.gain : 0;
    }
    // A hidden score has no gradient, even if its value is NaN.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (s[i] != 0) sums[i] = fmaf(s[i], dp[i] - deltas[row_of_accumulator(i)], sums[i]);
    }
  }

  __device__ __forceinline__ void store(const BiasTile& tile, const Products& sums) const {
    const AttentionProblem& p = args_.problem;
    const int first_key = tile.across * C::kKeys;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int query = tile.down * C::kQueries + row() + 8 * r;
      const int64_t start = args_.strides.at(tile.line, tile.head, query, first_key);
      const int columns = query < p.queries ? static_cast<int>(p.keys) - first_key : 0;
      if (args_.rounds) {
        store_row(sums, r, p.bias_scale, static_cast<typename C::T*>(args_.d_bias) + start, columns);
        continue;
      }
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const int column = thread_column() + column_of_accumulator(i);
        if (row_of_accumulator(i) != r || column >= columns) continue;
        static_cast<float*>(args_.d_bias)[start + column * args_.strides.key] = sums[i] * p.bias_scale;
      }
    }
  }

  const Arguments& arguments_;
  const HopperBiasGradientArgs& args_;
  typename C::SharedStorage& shared_;
  const unsigned warpgroup_;
  PipelineState<C::kStages> read_;
  unsigned bias_tiles_ = 0;
};

template <class C>
__global__ void __launch_bounds__(kThreads, 1) bias_gradient_kernel(const __grid_constant__ Arguments arguments) {
#if OCTAVO_SM90A
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename C::SharedStorage*>(memory);
  if (threadIdx.x == 0) {
    shared.barriers.init();
    shared.bias.init();
    SharedOrigin(&shared).check();
  }
  mbarrier_init_fence_and_cluster_sync();

  const unsigned warp = warp_uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    warpgroup_reg_dealloc<56>();
    if (warp == kConsumerWarps) load_factors<C>(arguments, shared);
  } else {
    warpgroup_reg_alloc<224>();
    Consumer<C>(arguments, shared).run();
  }
#endif
}

template <class C>
void launch_variant(Cuda cuda, const Arguments& arguments) {
  static_assert(sizeof(typename C::SharedStorage) <= 227 * 1024);
  launch_clusters(cuda, reinterpret_cast<const void*>(bias_gradient_kernel<C>), bytes_of(arguments), arguments.tiles, 1,
                  kThreads, sizeof(typename C::SharedStorage));
}

template <class T>
void launch_for_type(Cuda cuda, const Arguments& arguments) {
  if (arguments.args.stages_bias) return launch_variant<Config<T, ScoreVariant::kStagedBias>>(cuda, arguments);
  launch_variant<Config<T, ScoreVariant::kGeneral>>(cuda, arguments);
}

}  // namespace
}  // namespace sm90::attention

void run(Cuda cuda, const HopperBiasGradientArgs& args) {
  using namespace sm90::attention;
  const AttentionProblem& p = args.problem;
  const int64_t down = ceil_div(p.queries, args.tiling.own_rows), across = ceil_div(p.keys, args.tiling.other_rows);
  const Arguments arguments{
      HeadMaps::of(args),
      HeadMap::of(args.d_o, p.dtype, p.o, args.query_map(), p.heads, p.v_size, args.tiling.own_rows),
      args,
      blocks_for(down),
      blocks_for(across),
      blocks_for(down * across * args.bias_batch * args.bias_heads)};
  p.dtype == DType::kFloat16 ? launch_for_type<__half>(cuda, arguments)
                             : launch_for_type<__nv_bfloat16>(cuda, arguments);
}

}  // namespace octavo
