// The grouped GEMM on Hopper's main loop: schedulers that read the groups' sizes on the device, and an epilogue that
// drops the padding.
#include "kernels/grouped_gemm.h"

#include "cuda/sm90/epilogues.cuh"
#include "cuda/sm90/schedulers.cuh"

namespace octavo {
namespace sm90 {
namespace {

static_assert(kTile == kGroupTile);

constexpr int64_t kCacheBytes = 50 << 20;  // an H100's L2

// Hands out the tiles of either kind of product.
struct GroupedScheduler {
  DenseScheduler within;  // by depth, the order of one group's tiles
  const RowTile* tiles;   // null by depth
  const int32_t* starts;
  unsigned groups;
  int stages_of_tile;

  __device__ __forceinline__ bool find(unsigned index, unsigned rank, Tile& tile) const {
    return tiles != nullptr ? find_by_rows(index, rank, tile) : find_by_depth(index, rank, tile);
  }

  // The tiles of a band are numbered down its columns.
  __device__ __forceinline__ Tile locate(unsigned number) const {
    const unsigned entry = number / within.across;
    const int4 words = __ldg(reinterpret_cast<const int4*>(tiles + entry));
    RowTile found;
    memcpy(&found, &words, sizeof found);
    const unsigned top = entry - found.above, in_band = number - top * within.across, step = in_band / found.band;
    const int column = static_cast<int>(step) * within.tile_columns;
    return {.a_row = static_cast<int>(top + in_band - step * found.band) * kTile,
            .b_rows = {column, column + kTile},
            .b_matrix = found.group,
            .stages = within.stages};
  }

  // A cluster takes two consecutive tiles, whichever they are, so an odd number of rows leaves no block idle. A last
  // tile without a partner is computed twice.
  __device__ __forceinline__ bool find_by_rows(unsigned index, unsigned rank, Tile& tile) const {
    const unsigned count = __ldg(starts + groups) * within.across;
    if (2 * index >= count) return false;
    tile = locate(min(2 * index + rank, count - 1));
    const Tile partner = locate(min(2 * index + 1 - rank, count - 1));
    tile.apart = tile.b_matrix != partner.b_matrix || tile.b_rows[0] != partner.b_rows[0];
    return true;
  }

  // A tile must have a stage, so an empty group sums one of another's, and the epilogue drops that.
  __device__ __forceinline__ bool find_by_depth(unsigned index, unsigned rank, Tile& tile) const {
    const unsigned each = within.down * within.across, group = index / each;
    if (group >= groups) return false;
    within.find(index - group * each, rank, tile);
    const int first = __ldg(starts + group), height = __ldg(starts + group + 1) - first;
    tile.start = height > 0 ? first * kTile : 0;
    tile.stages = max(height * stages_of_tile, 1);
    return true;
  }
};

// It finishes 64 columns at a time, which leaves registers for what it loads.
struct GroupedEpilogue {
  CUtensorMap map;  // of a 16-bit d as one matrix, with boxes of one chunk
  GroupedGemmArgs args;
  unsigned tiles_of_group;  // by depth
  Eviction eviction;

  using Part = float[32];

  // A warp's rows of d. There may be more than its 16, or none.
  struct Rows {
    int group, first, count;
  };

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned index, Sums<C>& sums, Chunks<C>& chunks) const {
    Rows rows{tile.b_matrix};
    bool empty = false;
    if (args.by_depth) {
      const int group = static_cast<int>(index / tiles_of_group), m = static_cast<int>(args.m);
      rows = {group, group * m + tile.a_row, m - tile.a_row};
      empty = __ldg(args.starts + group) == __ldg(args.starts + group + 1);
    } else {
      const RowTile* found = args.tiles + tile.a_row / kTile;
      rows.first = __ldg(&found->first), rows.count = __ldg(&found->rows);
    }
    rows.first = uniform(rows.first + warp_row()), rows.count = uniform(rows.count - warp_row());
    if (rows.count <= 0) return;
    if (uniform(int{empty}) != 0) return store_nothing(rows, tile.b_rows[0], C::kHalves * kTile);

    const bool scaled = may_scale<C>() && args.a.scale_inv != nullptr;
    float by_row[] = {1, 1}, by_b = 1;
    const float* by_column = nullptr;
    if (scaled) {
      const ScaleStrides& strides = args.a.strides;
      const float* of_a = args.a.scale_inv + rows.group * strides.group + (tile.a_row + own_row()) * strides.row;
      by_row[0] = of_a[0], by_row[1] = of_a[8 * strides.row];
      const float* of_b = args.b.scale_inv + rows.group * args.b.strides.group;
      args.b.strides.row == 0 ? void(by_b = *of_b) : void(by_column = of_b);
    }
#pragma unroll
    for (int i = 0; i < 2 * C::kHalves; ++i) {
      const int column = tile.b_rows[0] + 64 * i;
      Part part;
#pragma unroll
      for (int j = 0; j < 32; ++j) {
        part[j] = may_scale<C>() ? sums[32 * i + j] * by_row[j / 2 % 2] * by_b : sums[32 * i + j];
      }
      if (may_scale<C>() && args.b.strides.row != 0) {
        for_each_column(by_column, column, part, [](float sum, float scale) { return sum * scale; });
      }
      if (args.bias != nullptr) {
        for_each_column(args.bias + rows.group * args.n, column, part,
                        [](float sum, float bias) { return sum + bias; });
      }
      if (args.dtype == DType::kFloat32) {
        store_wide(rows, column, part);
      } else {
        store_narrow(rows, column, part, chunks);
      }
    }
  }

  // Whether there may be scales that come after the sum.
  template <class C>
  static __device__ constexpr bool may_scale() {
    return !C::kScaled && !C::kTransposedB;
  }

  // Columns past the end read the last ones, and are never stored.
  template <class Apply>
  __device__ __forceinline__ void for_each_column(const float* vector, int column, Part& part,
                                                  const Apply& apply) const {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const float2 pair = load_pair<float>(vector, min(column + 8 * i, static_cast<int>(args.n) - 8) + own_column());
#pragma unroll
      for (int j = 0; j < 4; ++j) part[4 * i + j] = apply(part[4 * i + j], j % 2 == 0 ? pair.x : pair.y);
    }
  }

  __device__ __forceinline__ void store_wide(const Rows& rows, int column, const Part& part) const {
    const int row = static_cast<int>(threadIdx.x % 32 / 4), left = static_cast<int>(args.n) - column;
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const int64_t start = (rows.first + row + 8 * r) * args.n + column + own_column();
      const int pairs = row + 8 * r < rows.count ? left / 8 : 0;
      float2 given[8] = {};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i < pairs && args.residual != nullptr) given[i] = load_pair<float>(args.residual + start, 8 * i);
      }
      auto* to = reinterpret_cast<float2*>(static_cast<float*>(args.d) + start);
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        if (i < pairs) to[4 * i] = {part[4 * i + 2 * r] + given[i].x, part[4 * i + 2 * r + 1] + given[i].y};
      }
    }
  }

  template <class C>
  __device__ __forceinline__ void store_narrow(const Rows& rows, int column, const Part& part,
                                               Chunks<C>& chunks) const {
    uint32_t words[16];
    args.dtype == DType::kBFloat16 ? round_chunk<__nv_bfloat16>(part, words) : round_chunk<__half>(part, words);
    const uint8_t* chunk = chunks.take();
    fill_chunk<C>(chunk, words);
    if (rows.count >= 16) return chunks.send(map, {column, rows.first, 0}, eviction);
    // The copy engine would write over the next group's first rows.
    __syncwarp();
    const int line = static_cast<int>(threadIdx.x % 32 / 8), piece = static_cast<int>(threadIdx.x % 8);
    uint16_t* to = static_cast<uint16_t*>(args.d) + (rows.first + line) * args.n + column + piece * 8;
#pragma unroll
    for (int below = 0; below < 16; below += 4) {
      const uint4 values = *reinterpret_cast<const uint4*>(chunk + Chunks<C>::offset(line + below, piece));
      if (line + below < rows.count && column + piece * 8 < args.n)
        *reinterpret_cast<uint4*>(to + below * args.n) = values;
    }
    chunks.skip();
  }

  // For a group without rows: the residual, or zeros.
  __device__ __forceinline__ void store_nothing(const Rows& rows, int column, int columns) const {
    const int size = args.dtype == DType::kFloat32 ? 4 : 2;
    const int pieces = min(columns, static_cast<int>(args.n) - column) * size / 16;
#pragma unroll 1
    for (int row = 0; row < min(rows.count, 16); ++row) {
      const int64_t start = ((rows.first + row) * args.n + column) * size / 16;
#pragma unroll
      for (int piece = threadIdx.x % 32, i = 0; i < 2; ++i, piece += 32) {
        if (piece >= pieces) continue;
        const auto* residual = reinterpret_cast<const uint4*>(args.residual);
        static_cast<uint4*>(args.d)[start + piece] = residual != nullptr ? residual[start + piece] : uint4{};
      }
    }
  }
};

CUtensorMap map_factor(const GroupedMatrices& factor, int64_t count) {
  return map_boxes({factor.data, factor.dtype, factor.transposed ? factor.depth : factor.rows,
                    factor.transposed ? factor.rows : factor.depth, factor.stride, count, factor.matrix_stride},
                   kSlabRows);
}

BlockScales block_scales(const GroupedMatrices& factor) {
  const ScaleStrides& strides = factor.strides;
  return {factor.scale_inv, strides.group, strides.square ? strides.row : strides.block, static_cast<int>(factor.rows)};
}

template <class C>
void launch_grouped(Cuda cuda, const GroupedGemmArgs& args) {
  static_assert(C::kCluster == 2);
  const auto within = DenseScheduler::of<C>(args.m, args.n, lesser(args.a.depth, args.b.depth));
  Arguments<GroupedScheduler, GroupedEpilogue> arguments{
      .a = map_factor(args.a, 1),
      .b = map_factor(args.b, args.by_depth ? 1 : args.groups),
      .epilogue = {.args = args, .tiles_of_group = within.down * within.across},
      .scheduler = {within, args.by_depth ? nullptr : args.tiles, args.starts, static_cast<unsigned>(args.groups),
                    kTile / C::kDepth},
      .a_scales = block_scales(args.a),
      .b_scales = block_scales(args.b)};
  if (args.dtype != DType::kFloat32) {
    const int64_t rows = args.by_depth ? args.groups * args.m : args.m;
    arguments.epilogue.map = map_boxes({args.d, args.dtype, rows, args.n, args.n}, 16);
    // A result that cannot stay in the L2 cache should not push the factors out of it.
    arguments.epilogue.eviction = 2 * rows * args.n > kCacheBytes ? Eviction::kFirst : Eviction::kNormal;
  }
  launch_gemm<C>(cuda, arguments,
                 args.by_depth ? args.groups * within.tiles() : ceil_div(args.capacity * within.across, 2));
}

template <DType kA>
void launch_fp8(Cuda cuda, const GroupedGemmArgs& args) {
  constexpr DType kB = DType::kE4M3;
  if (args.b.strides.square) return launch_grouped<Config<kA, kB, Promotion::kSquares, 2>>(cuda, args);
  // These sum over one group's rows, which are few. Three stages leave the epilogue room for a whole tile.
  if (args.b.has_blocks())
    return launch_grouped<Config<kA, kB, Promotion::kColumns, 2, 2, false, false, 3>>(cuda, args);
  // No recipe asks by default for the fast accumulation of gradients, which is not worth a kernel.
  if constexpr (kA == DType::kE4M3) {
    if (args.fast_accumulation) return launch_grouped<Config<kA, kB, Promotion::kNone, 2>>(cuda, args);
  }
  launch_grouped<Config<kA, kB, Promotion::kPlain, 2>>(cuda, args);
}

template <DType kType>
void launch_plain(Cuda cuda, const GroupedGemmArgs& args) {
  if (args.a.transposed) return launch_grouped<Config<kType, kType, Promotion::kNone, 2, 2, true, true>>(cuda, args);
  if (args.b.transposed) return launch_grouped<Config<kType, kType, Promotion::kNone, 2, 2, false, true>>(cuda, args);
  launch_grouped<Config<kType, kType, Promotion::kNone, 2>>(cuda, args);
}

}  // namespace
}  // namespace sm90

void run(Cuda cuda, const HopperGroupedGemmArgs& args) {
  if (args.a.dtype == DType::kE4M3) return sm90::launch_fp8<DType::kE4M3>(cuda, args);
  if (args.a.dtype == DType::kE5M2) return sm90::launch_fp8<DType::kE5M2>(cuda, args);
  if (args.a.dtype == DType::kFloat16) return sm90::launch_plain<DType::kFloat16>(cuda, args);
  sm90::launch_plain<DType::kBFloat16>(cuda, args);
}

}  // namespace octavo
