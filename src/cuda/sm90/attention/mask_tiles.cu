// Turns a boolean mask into what Hopper's attention reads: a bit for each score, and for each own tile a list of the
// other tiles that it can see. Tiles that are not listed cost nothing, and only partial ones read the bits.
#include "cuda/common/items.cuh"
#include "cuda/sm90/attention/own_tile.cuh"

namespace octavo {
namespace sm90::attention {
namespace {

constexpr int kCell = MaskBits::kCell;

// Words of 32 keys, of the queries `lane` and `lane + 32` of a cell.
using CellWords = uint32_t[2][2];

// What lies past the mask repeats its edge, which leaves the cell as uniform as it was. No sequence reaches there.
__device__ __forceinline__ void read_cell(const Mask& mask, const uint8_t* matrix, int first_query, int first_key,
                                          CellWords& words) {
  const int lane = static_cast<int>(threadIdx.x % 32);
  auto row = [&](int query) { return matrix + min(int64_t{first_query + query}, mask.rows - 1) * mask.strides.query; };
  const bool aligned = reinterpret_cast<uintptr_t>(matrix) % 16 == 0 && mask.strides.query % 16 == 0;
  if (aligned && mask.strides.key == 1 && first_key + kCell <= mask.columns) {
#pragma unroll
    for (int i = 0; i < 8; ++i) {
      const uint4 bytes = __ldg(reinterpret_cast<const uint4*>(row(lane + i / 4 * 32) + first_key) + i % 4);
      // The product gathers a bit from each of four bytes.
      auto gather = [](uint32_t four) { return __vsetne4(four, 0) * 0x10204080U >> 28U; };
      const uint32_t bits = gather(bytes.x) | gather(bytes.y) << 4U | gather(bytes.z) << 8U | gather(bytes.w) << 12U;
      words[i / 4][i / 2 % 2] |= bits << i % 2 * 16;
    }
    return;
  }
#pragma unroll
  for (int i = 0; i < 4; ++i) {
    const int64_t key = min(int64_t{first_key + i % 2 * 32 + lane}, mask.columns - 1) * mask.strides.key;
#pragma unroll 8
    for (int query = 0; query < 32; ++query) {
      const uint32_t word = __ballot_sync(kFullWarp, __ldg(row(i / 2 * 32 + query) + key) != 0);
      if (lane == query) words[i / 2][i % 2] = word;
    }
  }
}

// Of 32 x 32 bits, a row in each lane. Each round trades the two squares that lie off the diagonal, at every size.
__device__ __forceinline__ uint32_t transposed(uint32_t word) {
  uint32_t low_columns = 0xFFFFU;
#pragma unroll
  for (unsigned side = 16; side > 0; side /= 2, low_columns ^= low_columns << side) {
    const uint32_t other = __shfl_xor_sync(kFullWarp, word, side);
    word = (threadIdx.x & side) == 0 ? (word & low_columns) | (other & low_columns) << side
                                     : (word & ~low_columns) | (other & ~low_columns) >> side;
  }
  return word;
}

// A warp packs one cell.
__global__ void __launch_bounds__(kItemThreads) pack_mask_kernel(const __grid_constant__ PackMaskArgs args) {
  const MaskBits& bits = args.bits;
  const int64_t cell = own_item(), matrix = cell / bits.cells_across() / bits.cells_down();
  if (matrix >= int64_t{bits.batch} * bits.heads) return;
  const auto across = static_cast<int>(cell % bits.cells_across());
  const auto down = static_cast<int>(cell / bits.cells_across() % bits.cells_down());
  const bool owns_keys = args.tiling.owns_keys;
  const int lane = static_cast<int>(threadIdx.x % 32);
  CellWords words = {};
  read_cell(args.mask, args.mask.hidden + args.mask.strides.at(matrix / bits.heads, matrix % bits.heads, 0, 0),
            (owns_keys ? across : down) * kCell, (owns_keys ? down : across) * kCell, words);
  if (owns_keys) {
    const uint32_t upper_right = words[0][1];
    words[0][0] = transposed(words[0][0]);
    words[0][1] = transposed(words[1][0]);
    words[1][0] = transposed(upper_right);
    words[1][1] = transposed(words[1][1]);
  }
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    const int row = down * kCell + 32 * half + lane;
    auto* to = reinterpret_cast<uint2*>(args.new_hidden + (matrix * bits.own + row) * bits.words());
    if (row < bits.own) to[across] = {words[half][0], words[half][1]};
  }
  const bool shows = __any_sync(kFullWarp, ~(words[0][0] & words[0][1] & words[1][0] & words[1][1]) != 0) != 0;
  const bool hides = __any_sync(kFullWarp, (words[0][0] | words[0][1] | words[1][0] | words[1][1]) != 0) != 0;
  if (lane == 0) args.new_cells[cell] = (shows ? MaskBits::kShows : 0) | (hides ? MaskBits::kHides : 0);
}

__device__ uint32_t turn_at(const TiledInputs& args, OwnTile tile, int number, int work_head) {
  for (tile = tile.before(args.tiling); number < tile.band_tiles(args.tiling).end; tile = tile.before(args.tiling)) {
    if ((effect_on(args, tile, number, work_head) & MaskBits::kShows) != 0)
      return tile.first / args.tiling.own_rows + 1;
  }
  return 0;
}

// A warp makes one list.
__global__ void __launch_bounds__(kItemThreads) list_tiles_kernel(const __grid_constant__ ListTilesArgs args) {
  const int64_t slot = own_item() / args.list_heads();
  if (slot >= args.own_slots().count()) return;
  const OwnTile tile = OwnTile::in_slot(args, static_cast<int>(slot));
  if (!tile.exists()) return;
  const auto work_head = static_cast<int>(own_item() % args.list_heads()), lane = static_cast<int>(threadIdx.x % 32);
  VisibleTile* list = args.new_lists + own_item() * args.list_length();
  const auto [begin, end] = tile.band_tiles(args.tiling);
  unsigned count = 0;
  for (int number = begin + lane; number - lane < end; number += 32) {
    const unsigned effect = number < end ? effect_on(args, tile, number, work_head) : 0;
    const bool visible = (effect & MaskBits::kShows) != 0;
    const uint32_t listed = __ballot_sync(kFullWarp, visible);
    if (visible) {
      list[1 + count + __popc(listed & ((1U << lane) - 1))] = {
          static_cast<uint32_t>(number), (effect & MaskBits::kHides) != 0 || tile.cuts(args.tiling, number),
          args.tiling.owns_keys ? turn_at(args, tile, number, work_head) : 0};
    }
    count += __popc(listed);
  }
  if (lane == 0) list[0] = {count};
}

}  // namespace
}  // namespace sm90::attention

void run(Cuda cuda, const PackMaskArgs& args) {
  const MaskBits& bits = args.bits;
  const int64_t cells = int64_t{bits.batch} * bits.heads * bits.cells_down() * bits.cells_across();
  launch(cuda, "pack_mask", sm90::attention::pack_mask_kernel, warp_per_item(cells), args);
}

void run(Cuda cuda, const ListTilesArgs& args) {
  const int64_t lists = args.own_slots().count() * args.list_heads();
  launch(cuda, "list_tiles", sm90::attention::list_tiles_kernel, warp_per_item(lists), args);
}

}  // namespace octavo
