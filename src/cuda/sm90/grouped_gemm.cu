// The grouped GEMM on Hopper's main loop: schedulers that read the groups' sizes on the device, and an epilogue that
// drops the padding.
#include "kernels/grouped_gemm.h"

#include "cuda/sm90/epilogues.cuh"
#include "cuda/sm90/schedulers.cuh"

namespace octavo {
namespace sm90 {
namespace {

static_assert(kTile == kGroupTile);

// Hands out the tiles of either kind of product.
struct GroupedScheduler {
  DenseScheduler within;  // by depth, the order of one group's tiles
  const RowTile* tiles;   // null by depth
  const int32_t* starts;
  unsigned count;  // of the table's entries, or of groups
  int stages_of_tile;

  __device__ __forceinline__ bool find(unsigned index, unsigned rank, Tile& tile) const {
    return tiles != nullptr ? find_by_rows(index, rank, tile) : find_by_depth(index, rank, tile);
  }

  // The tiles of a band are numbered down its columns.
  __device__ __forceinline__ bool locate(unsigned number, Tile& tile) const {
    const unsigned entry = number / within.across;
    if (entry >= count) return false;
    const int4 words = __ldg(reinterpret_cast<const int4*>(tiles + entry));
    RowTile found;
    memcpy(&found, &words, sizeof found);
    if (found.rows == 0) return false;
    const unsigned top = entry - found.above, in_band = number - top * within.across, step = in_band / found.band;
    const int column = static_cast<int>(step) * within.tile_columns;
    tile = {.a_row = static_cast<int>(top + in_band - step * found.band) * kTile,
            .b_rows = {column, column + kTile},
            .b_matrix = found.group,
            .stages = within.stages};
    return true;
  }

  // A cluster takes two consecutive tiles, whichever they are, so an odd number of rows leaves no block idle. A last
  // tile without a partner is computed twice.
  __device__ __forceinline__ bool find_by_rows(unsigned index, unsigned rank, Tile& tile) const {
    Tile second;
    if (!locate(2 * index, tile)) return false;
    if (!locate(2 * index + 1, second)) return true;
    const bool apart = tile.b_matrix != second.b_matrix || tile.b_rows[0] != second.b_rows[0];
    if (rank == 1) tile = second;
    tile.apart = apart;
    return true;
  }

  // A tile must have a stage, so an empty group sums one of another's, and the epilogue drops that.
  __device__ __forceinline__ bool find_by_depth(unsigned index, unsigned rank, Tile& tile) const {
    const unsigned each = within.down * within.across, group = index / each;
    if (group >= count) return false;
    within.find(index - group * each, rank, tile);
    const int first = __ldg(starts + group), height = __ldg(starts + group + 1) - first;
    tile.start = height > 0 ? first * kTile : 0;
    tile.stages = max(height * stages_of_tile, 1);
    return true;
  }
};

struct GroupedEpilogue {
  CUtensorMap map;  // of a 16-bit d as one matrix, with boxes of one chunk
  GroupedGemmArgs args;
  unsigned tiles_of_group;  // by depth

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned index, Sums<C>& sums, Chunks<C>& chunks) const {
    const int n = static_cast<int>(args.n);
    int group = tile.b_matrix, first, rows;  // the last two are the warp's, in d
    bool empty = false;
    if (args.by_depth) {
      group = index / tiles_of_group;
      first = group * static_cast<int>(args.m) + tile.a_row, rows = static_cast<int>(args.m) - tile.a_row;
      empty = __ldg(args.starts + group) == __ldg(args.starts + group + 1);
    } else {
      first = __ldg(&args.tiles[tile.a_row / kTile].first), rows = __ldg(&args.tiles[tile.a_row / kTile].rows);
    }
    first += warp_row(), rows -= warp_row();
    if (rows <= 0) return;

    if (empty) {
#pragma unroll
      for (float& sum : sums) sum = 0;
    } else if constexpr (!C::kScaled) {
      if (args.a.scale_inv != nullptr) scale<C>(tile, group, sums);
    }
    if (args.bias != nullptr) {
      const float* bias = args.bias + int64_t{group} * n;
      for_each_pair<C>(tile, n, sums, [&](int, int column, float& left, float& right) {
        const float2 pair = load_pair<float>(bias, column);
        left += pair.x, right += pair.y;
      });
    }
    if (args.dtype == DType::kFloat32) return store_wide<C>(tile, first, rows, sums);
#pragma unroll
    for (int i = 0; i < 2 * C::kHalves; ++i) {
      const uint8_t* chunk = chunks.take();
      if (args.dtype == DType::kBFloat16) {
        fill_chunk<C, __nv_bfloat16>(chunk, sums + 32 * i);
      } else {
        fill_chunk<C, __half>(chunk, sums + 32 * i);
      }
      const int column = tile.b_rows[i / 2] + i % 2 * 64;
      if (rows >= 16) {
        chunks.send(map, {column, first, 0});
      } else {
        store_some<C>(chunk, first, rows, column);
        chunks.skip();
      }
    }
  }

  template <class C>
  __device__ __forceinline__ void scale(const Tile& tile, int group, Sums<C>& sums) const {
    const int row = tile.a_row + own_row();
    const float by_row[] = {args.a.outer_scale(group, row), args.a.outer_scale(group, row + 8)};
    const float* by_column = args.b.scale_inv + group * args.b.strides.group;
    if (args.b.strides.row == 0) {
      const float by_b = *by_column;
#pragma unroll
      for (int i = 0; i < C::kHalves * 64; ++i) sums[i] = sums[i] * by_row[i / 2 % 2] * by_b;
      return;
    }
    for_each_pair<C>(tile, static_cast<int>(args.n), sums, [&](int r, int column, float& left, float& right) {
      const float2 pair = load_pair<float>(by_column, column);
      left = left * by_row[r] * pair.x, right = right * by_row[r] * pair.y;
    });
  }

  template <class C>
  __device__ __forceinline__ void store_wide(const Tile& tile, int first, int rows, Sums<C>& sums) const {
    const int n = static_cast<int>(args.n), row = static_cast<int>(threadIdx.x % 32 / 4);
    const int64_t starts[] = {int64_t{first + row} * n, int64_t{first + row + 8} * n};
    if (args.residual != nullptr) {
      for_each_pair<C>(tile, n, sums, [&](int r, int column, float& left, float& right) {
        if (row + 8 * r >= rows) return;
        const float2 pair = load_pair<float>(args.residual + starts[r], column);
        left += pair.x, right += pair.y;
      });
    }
    for_each_pair<C>(tile, n, sums, [&](int r, int column, float left, float right) {
      if (row + 8 * r < rows)
        *reinterpret_cast<float2*>(static_cast<float*>(args.d) + starts[r] + column) = {left, right};
    });
  }

  // The copy engine would write over the next group's first rows.
  template <class C>
  __device__ __forceinline__ void store_some(const uint8_t* chunk, int first, int rows, int column) const {
    __syncwarp();
    const unsigned piece = threadIdx.x % 8;
    uint16_t* to = static_cast<uint16_t*>(args.d) + column + piece * 8;
#pragma unroll 1
    for (int line = threadIdx.x % 32 / 8; line < rows && column + piece * 8 < args.n; line += 4) {
      *reinterpret_cast<uint4*>(to + (first + line) * args.n) =
          *reinterpret_cast<const uint4*>(chunk + Chunks<C>::offset(line, piece));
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
      .scheduler = {within, args.by_depth ? nullptr : args.tiles, args.starts,
                    static_cast<unsigned>(args.by_depth ? args.groups : args.capacity), kTile / C::kDepth},
      .a_scales = block_scales(args.a),
      .b_scales = block_scales(args.b)};
  if (args.dtype != DType::kFloat32) {
    const int64_t rows = args.by_depth ? args.groups * args.m : args.m;
    arguments.epilogue.map = map_boxes({args.d, args.dtype, rows, args.n, args.n}, 16);
  }
  launch_gemm<C>(cuda, arguments,
                 args.by_depth ? args.groups * within.tiles() : ceil_div(args.capacity * within.across, 2));
}

template <DType kA>
void launch_fp8(Cuda cuda, const GroupedGemmArgs& args) {
  constexpr DType kB = DType::kE4M3;
  if (args.b.strides.square) return launch_grouped<Config<kA, kB, Promotion::kSquares, 2>>(cuda, args);
  if (args.b.has_blocks()) return launch_grouped<Config<kA, kB, Promotion::kColumns, 2>>(cuda, args);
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
