// The products of Newton-Schulz: d = alpha * a * b^T + beta * c over a batch of FP16 matrices, rounded once.
//
// Where d is symmetric, each pair of mirrored 128 x 128 blocks is computed once and stored twice.
#include "cuda/sm90/epilogues.cuh"
#include "cuda/sm90/schedulers.cuh"
#include "kernels/newton_schulz.h"

namespace octavo::sm90 {
namespace {

static_assert(PolynomialArgs::kBlock == kTile);

// Covers a triangle with no block to spare, which tiles of a cluster cannot do: at 4096 they would need a third wave.
//
// It walks bands of four rows of blocks. Left of the diagonal a tile is two neighbours. The band's last ten blocks pair
// up into five tiles, once (2, 0) is taken as its mirror. A shorter band needs only as many of those as it has rows.
struct TriangleScheduler {
  unsigned blocks, count;
  int stages;

  [[nodiscard]] int64_t tiles() const { return count; }

  __device__ __forceinline__ bool find(unsigned index, unsigned, Tile& tile) const {
    unsigned top = 0;
    for (; index >= 2 * top + 5; top += 4) index -= 2 * top + 5;
    const unsigned height = min(4U, blocks - top), left = top / 2 * height;
    auto at = [&](unsigned block) { return static_cast<int>(block * kTile); };
    if (index < left) {
      const unsigned column = index / height * 2;
      tile = {.a_row = at(top + index % height), .b_rows = {at(column), at(column + 1)}, .stages = stages};
    } else {
      auto corner = [&](unsigned digits) { return at(top + (digits >> 4 * (index - left) & 15U)); };
      tile = {.a_row = corner(0x33210), .b_rows = {corner(0x20100), corner(0x31212)}, .stages = stages};
    }
    return true;
  }
};

// Repeats a scheduler for each matrix.
template <class Scheduler>
struct Batched {
  Scheduler one;
  unsigned each, total;

  __device__ __forceinline__ bool find(unsigned index, unsigned rank, Tile& tile) const {
    if (index >= total) return false;
    one.find(index % each, rank, tile);
    tile.a_matrix = tile.b_matrix = static_cast<int>(index / each);
    return true;
  }
};

__device__ __forceinline__ void join_warpgroup() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

template <bool kSymmetric>
struct PolynomialEpilogue {
  CUtensorMap map;  // of a 16-bit d, with boxes of one chunk
  const __half* c;
  void* d;
  DType dtype;
  int m, n;
  float alpha, beta;

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned, Sums<C>& sums, Chunks<C>& chunks) const {
    // Rows past the end read the last one.
    auto start = [&](int r) { return (int64_t{tile.a_matrix} * m + min(tile.a_row + own_row() + 8 * r, m - 1)) * n; };
    const int64_t starts[] = {start(0), start(1)};
#pragma unroll
    for (float& sum : sums) sum *= alpha;
    if (c != nullptr) add<C>(tile, starts, sums);
    if (kSymmetric || dtype == DType::kFloat16) return store_as<C, __half>(tile, sums, chunks);
    if (dtype == DType::kBFloat16) return store_as<C, __nv_bfloat16>(tile, sums, chunks);
    for_each_pair<C>(tile, n, sums, [&](int r, int column, float first, float second) {
      if (tile.a_row + own_row() + 8 * r >= m) return;
      *reinterpret_cast<float2*>(static_cast<float*>(d) + starts[r] + column) = {first, second};
    });
  }

  // All the loads start before the first is used, as the tensor cores are idle meanwhile.
  template <class C>
  __device__ __forceinline__ void add(const Tile& tile, const int64_t (&starts)[2], Sums<C>& sums) const {
    uint32_t pairs[C::kHalves * 32];
#pragma unroll
    for (int i = 0; i < C::kHalves * 32; ++i) {
      const int first = tile.b_rows[i / 32], offset = i % 32 / 2 * 8;
      const auto* row = reinterpret_cast<const uint32_t*>(c + starts[i % 2] + first + own_column());
      pairs[i] = offset < n - first ? __ldg(row + offset / 2) : 0;
    }
#pragma unroll
    for (int i = 0; i < C::kHalves * 64; ++i) {
      sums[i] = fmaf(beta, Pack<__half>::decode(pairs[i / 2] >> i % 2 * 16), sums[i]);
    }
  }

  template <class C, class T>
  __device__ __forceinline__ void store_as(const Tile& tile, Sums<C>& sums, Chunks<C>& chunks) const {
#pragma unroll
    for (int i = 0; i < 2 * C::kHalves; ++i) {
      const int column = tile.b_rows[i / 2] + i % 2 * 64;
      if (column >= n) continue;
      fill_chunk<C, T>(chunks.take(), sums + 32 * i);
      chunks.send(map, {column, tile.a_row + warp_row(), tile.a_matrix});
      if (kSymmetric && tile.b_rows[i / 2] != tile.a_row) mirror<C>(tile, column, sums + 32 * i, chunks);
    }
  }

  // Transposes the warpgroup's 64 x 64 sums. A warp's 16 rows become a quarter of each line of all four warps' chunks.
  template <class C>
  __device__ __forceinline__ void mirror(const Tile& tile, int column, const float* sums, Chunks<C>& chunks) const {
    constexpr unsigned kWarpStride = C::kChunks * kChunkBytes;
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    const uint32_t first = shared_address(chunks.take()) - warp * kWarpStride +
                           Chunks<C>::offset(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2);
    join_warpgroup();
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      auto word = [&](int j) { return round_pair<__half>(sums[8 * i + 2 * j], sums[8 * i + 2 * j + 1]); };
      store_matrices<true>(first + i * kWarpStride, word(0), word(1), word(2), word(3));
    }
    fence_copy_engine();
    join_warpgroup();
    chunks.send(map, {tile.a_row + warp_row() / 64 * 64, column + static_cast<int>(warp) * 16, tile.a_matrix});
  }
};

CUtensorMap map_operand(const PolynomialArgs& args, const void* data, int64_t rows, bool transposed) {
  const int64_t outer = transposed ? args.k : rows, inner = transposed ? rows : args.k;
  return map_boxes({data, DType::kFloat16, outer, inner, inner, args.batch, outer * inner}, kSlabRows);
}

template <class C, bool kSymmetric, class Scheduler>
void launch_batch(Cuda cuda, const PolynomialArgs& args, const Scheduler& scheduler) {
  Arguments<Batched<Scheduler>, PolynomialEpilogue<kSymmetric>> arguments{};
  arguments.a = map_operand(args, args.a, args.m, C::kTransposedA);
  arguments.b = map_operand(args, args.b, args.n, C::kTransposedB);
  arguments.epilogue = {.map = map_boxes({args.d, args.dtype, args.m, args.n, args.n, args.batch, args.m * args.n}, 16),
                        .c = static_cast<const __half*>(args.c),
                        .d = args.d,
                        .dtype = args.dtype,
                        .m = static_cast<int>(args.m),
                        .n = static_cast<int>(args.n),
                        .alpha = args.alpha,
                        .beta = args.beta};
  arguments.scheduler = {scheduler, blocks_for(scheduler.tiles()), blocks_for(scheduler.tiles() * args.batch)};
  launch_gemm<C>(cuda, arguments, arguments.scheduler.total);
}

template <bool kTransposed>
void launch_product(Cuda cuda, const PolynomialArgs& args) {
  using Triangle = Config<DType::kFloat16, DType::kFloat16, Promotion::kNone, 2, 1, kTransposed, kTransposed>;
  using Dense = Config<DType::kFloat16, DType::kFloat16, Promotion::kNone, 2, 2, false, kTransposed>;
  if (!args.symmetric) return launch_batch<Dense, false>(cuda, args, DenseScheduler::of<Dense>(args.m, args.n, args.k));
  const TriangleScheduler scheduler{.blocks = static_cast<unsigned>(ceil_div(args.n, kTile)),
                                    .count = blocks_for(PolynomialArgs::triangle_tiles(args.n)),
                                    .stages = static_cast<int>(ceil_div(args.k, Triangle::kDepth))};
  launch_batch<Triangle, true>(cuda, args, scheduler);
}

}  // namespace
}  // namespace octavo::sm90

void octavo::run(Cuda cuda, const PolynomialArgs& args) {
  args.transposed ? sm90::launch_product<true>(cuda, args) : sm90::launch_product<false>(cuda, args);
}
