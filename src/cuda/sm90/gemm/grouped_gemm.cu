// The grouped GEMM on Hopper's main loop: a tile scheduler that reads the groups' sizes on the device, and an epilogue
// that drops the padding. contracts/grouped_gemm.h describes the two kinds of product, by rows and by depth.
#include "contracts/grouped_gemm.h"

#include "cuda/sm90/gemm/epilogue_stages.cuh"
#include "cuda/sm90/gemm/tile_scheduler.cuh"

namespace octavo {
namespace sm90 {
namespace {

static_assert(kTile == kGroupTile);

struct GroupedTileScheduler {
  DenseTileScheduler dense;  // by depth, the order of one group's tiles; by rows, only the sizes
  const RowTile* row_tiles;  // null by depth
  const int32_t* starts;
  unsigned groups;
  int k_blocks_of_row_tile;  // by depth, where K runs over the rows

  __device__ __forceinline__ bool get_tile(unsigned index, unsigned rank, Tile& tile) const {
    return row_tiles != nullptr ? get_by_rows(index, rank, tile) : get_by_depth(index, rank, tile);
  }

  // Tiles are numbered band after band, and down the columns within a band. Every row of tiles has `across` of them, so
  // number / across is some row of the tile's band, whose entry says where the band starts and how high it is.
  __device__ __forceinline__ Tile locate(unsigned number) const {
    const unsigned some_row = number / dense.across;
    const int4 words = __ldg(reinterpret_cast<const int4*>(row_tiles + some_row));
    RowTile entry;
    memcpy(&entry, &words, sizeof entry);
    const unsigned top = some_row - entry.above, in_band = number - top * dense.across, step = in_band / entry.band;
    const int column = static_cast<int>(step) * dense.tile_columns;
    return {.a_row = static_cast<int>(top + in_band - step * entry.band) * kTile,
            .b_rows = {column, column + kTile},
            .b_matrix = entry.group,
            .k_blocks = dense.k_blocks};
  }

  // A cluster takes two consecutive tiles, whichever they are, so an odd number of rows leaves no block idle. A last
  // tile without a partner is computed twice.
  __device__ __forceinline__ bool get_by_rows(unsigned index, unsigned rank, Tile& tile) const {
    const unsigned count = __ldg(starts + groups) * dense.across;
    if (2 * index >= count) return false;
    tile = locate(min(2 * index + rank, count - 1));
    const Tile partner = locate(min(2 * index + 1 - rank, count - 1));
    tile.no_multicast = tile.b_matrix != partner.b_matrix || tile.b_rows[0] != partner.b_rows[0];
    return true;
  }

  // The main loop needs at least one K block, so an empty group multiplies the very first, and the epilogue drops that.
  __device__ __forceinline__ bool get_by_depth(unsigned index, unsigned rank, Tile& tile) const {
    const unsigned tiles_of_group = dense.down * dense.across, group = index / tiles_of_group;
    if (group >= groups) return false;
    dense.get_tile(index - group * tiles_of_group, rank, tile);
    const int first = __ldg(starts + group), height = __ldg(starts + group + 1) - first;
    tile.k_start = height > 0 ? first * kTile : 0;
    tile.k_blocks = max(height * k_blocks_of_row_tile, 1);
    return true;
  }
};

struct GroupedEpilogue {
  CUtensorMap map;  // of a 16-bit d as one matrix
  GroupedGemmArgs args;
  unsigned tiles_of_group;  // by depth
  CacheHint hint;

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned index, Accumulators<C>& accumulators,
                                        StorePipeline<C>& stores) const {
    int group = tile.b_matrix;
    WarpRows rows;
    bool empty = false;
    if (args.by_depth) {
      const int m = static_cast<int>(args.m);
      group = static_cast<int>(index / tiles_of_group);
      rows = {group * m + tile.a_row, m - tile.a_row};
      empty = __ldg(args.starts + group) == __ldg(args.starts + group + 1);
    } else {
      const RowTile* entry = args.tiles + tile.a_row / kTile;
      rows = {__ldg(&entry->first), __ldg(&entry->rows)};
    }
    rows = {warp_uniform(rows.first + warp_row()), warp_uniform(rows.count - warp_row())};
    if (rows.count <= 0) return;
    if (warp_uniform(int{empty}) != 0) return store_empty_group(rows, tile.b_rows[0], C::kHalves * kTile);

    // Block scales are in the accumulators already, and a transposed b is plain.
    constexpr bool kMayScale = !C::kBlockScaled && !C::kTransposedB;
    const OuterScales scales = kMayScale ? outer_scales(tile, group) : OuterScales{};
    const int n = static_cast<int>(args.n);
#pragma unroll
    for (int i = 0; i < 2 * C::kHalves; ++i) {
      const Subtile subtile = Subtile::of(tile, accumulators, i, n);
      if constexpr (kMayScale) scale(subtile, scales);
      if (args.bias != nullptr) add(subtile, rows, args.bias + group * args.n, 0);
      if (args.dtype == DType::kFloat32) {
        if (args.residual != nullptr) add(subtile, rows, args.residual, n);
        store_fp32(subtile, rows, static_cast<float*>(args.d));
      } else {
        Pairs pairs;
        args.dtype == DType::kBFloat16 ? round<__nv_bfloat16>(subtile, pairs) : round<__half>(subtile, pairs);
        store_16bit_ragged(pairs, rows, subtile.column, static_cast<uint16_t*>(args.d), n, map, hint, stores);
      }
    }
  }

  __device__ __forceinline__ OuterScales outer_scales(const Tile& tile, int group) const {
    if (args.a.scale_inv == nullptr) return {{1, 1}, 1, nullptr};
    const ScaleStrides& strides = args.a.strides;
    const float* of_a = args.a.scale_inv + group * strides.group + (tile.a_row + thread_row()) * strides.row;
    const float* of_b = args.b.scale_inv + group * args.b.strides.group;
    return {{of_a[0], of_a[8 * strides.row]}, *of_b, args.b.strides.row != 0 ? of_b : nullptr};
  }

  // The residual, or zeros. Bad counts leave every group empty, and give NaN.
  __device__ __forceinline__ void store_empty_group(const WarpRows& rows, int column, int columns) const {
    const bool invalid = __ldg(args.invalid) != 0;
    const uint4 filler = invalid ? uint4{kNanWord, kNanWord, kNanWord, kNanWord} : uint4{};
    const auto* residual = invalid ? nullptr : reinterpret_cast<const uint4*>(args.residual);
    const int size = args.dtype == DType::kFloat32 ? 4 : 2;
    const int pieces = min(columns, static_cast<int>(args.n) - column) * size / 16;  // of a row: at most two a lane
#pragma unroll 1
    for (int row = 0; row < min(rows.count, kWarpRows); ++row) {
      const int64_t start = ((rows.first + row) * args.n + column) * size / 16;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        const int piece = static_cast<int>(threadIdx.x % 32) + 32 * i;
        if (piece >= pieces) continue;
        static_cast<uint4*>(args.d)[start + piece] = residual != nullptr ? residual[start + piece] : filler;
      }
    }
  }
};

CUtensorMap map_factor(const GroupedMatrices& factor, int64_t count, int box_rows) {
  return make_tensor_map({factor.data, factor.dtype, factor.transposed ? factor.depth : factor.rows,
                          factor.transposed ? factor.rows : factor.depth, factor.stride, count, factor.matrix_stride},
                         box_rows);
}

BlockScales block_scales(const GroupedMatrices& factor) {
  const ScaleStrides& strides = factor.strides;
  return {factor.scale_inv, strides.group, strides.square ? strides.row : strides.block, static_cast<int>(factor.rows)};
}

template <class C>
void launch_grouped(Cuda cuda, const HopperGroupedGemmArgs& args) {
  static_assert(C::kCluster == 2);
  const auto dense = DenseTileScheduler::of<C>(args.m, args.n, lesser(args.a.depth, args.b.depth));
  Arguments<GroupedTileScheduler, GroupedEpilogue> arguments{
      .a = map_factor(args.a, 1, C::kBoxRowsOfA),
      .b = map_factor(args.b, args.by_depth ? 1 : args.groups, C::kBoxRowsOfB),
      .epilogue = {.args = args, .tiles_of_group = dense.down * dense.across},
      .scheduler = {dense, args.by_depth ? nullptr : args.tiles, args.starts, static_cast<unsigned>(args.groups),
                    kTile / C::kBlockK},
      .a_scales = block_scales(args.a),
      .b_scales = block_scales(args.b),
      .tile_counter = args.tile_counter};
  if (args.dtype != DType::kFloat32) {
    const int64_t rows = args.by_depth ? args.groups * args.m : args.m;
    arguments.epilogue.map = make_tensor_map({args.d, args.dtype, rows, args.n, args.n}, kWarpRows);
    // A result that cannot stay in the L2 cache should not push the factors out of it.
    const bool fits = rows * args.n * size_of(args.dtype) <= l2_cache_bytes();
    arguments.epilogue.hint = fits ? CacheHint::kEvictNormal : CacheHint::kEvictFirst;
  }
  launch_gemm<C>(cuda, arguments,
                 args.by_depth ? args.groups * dense.tiles() : ceil_div(args.capacity * dense.across, 2));
}

template <DType kA>
void launch_fp8(Cuda cuda, const HopperGroupedGemmArgs& args) {
  constexpr DType kB = DType::kE4M3;
  if (args.b.strides.square) return launch_grouped<Config<kA, kB, Promotion::kSquares>>(cuda, args);
  // This is the weight gradient. K is one group's rows, which are few, so the epilogue takes most of the time.
  if (args.b.has_blocks()) return launch_grouped<Config<kA, kB, Promotion::kColumns, kThreeStages>>(cuda, args);
  // Fast accumulation is a permission, and for E5M2 gradients it is not worth a kernel.
  if constexpr (kA == DType::kE4M3) {
    if (args.fast_accumulation) return launch_grouped<Config<kA, kB, Promotion::kNone>>(cuda, args);
  }
  launch_grouped<Config<kA, kB, Promotion::kPlain>>(cuda, args);
}

template <DType kType>
void launch_plain(Cuda cuda, const HopperGroupedGemmArgs& args) {
  if (args.a.transposed)
    return launch_grouped<Config<kType, kType, Promotion::kNone, kTransposeA | kTransposeB>>(cuda, args);
  if (args.b.transposed) return launch_grouped<Config<kType, kType, Promotion::kNone, kTransposeB>>(cuda, args);
  launch_grouped<Config<kType, kType, Promotion::kNone>>(cuda, args);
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
