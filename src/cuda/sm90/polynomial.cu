// The products of Newton-Schulz: d = alpha * a * b^T + beta * c over a batch of FP16 matrices, rounded once.
//
// Where d is symmetric, each pair of mirrored 128 x 128 blocks is computed once and stored twice.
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

  // A word holds a pair of the thread's sums: first their addends, then their results.
  using Words = uint32_t[64];

  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned, Sums<C>& sums, Chunks<C>& chunks) const {
    // Rows and columns past the end read the last ones. With no branch between them, the loads are in flight together.
    auto start = [&](int r) { return (int64_t{tile.a_matrix} * m + min(tile.a_row + own_row() + 8 * r, m - 1)) * n; };
    const int64_t starts[] = {start(0) + own_column(), start(1) + own_column()};
    auto column = [&](int i) { return tile.b_rows[i / 32] + i % 32 / 2 * 8; };
    Words words = {};
    if (c != nullptr) {
      const __half* rows[] = {c + starts[0], c + starts[1]};
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        words[i] = *reinterpret_cast<const uint32_t*>(rows[i % 2] + static_cast<unsigned>(min(column(i), n - 8)));
      }
    }
    auto finish = [&](auto keep) {
#pragma unroll
      for (int i = 0; i < 64; ++i) {
        keep(i, fmaf(beta, Pack<__half>::decode(words[i]), alpha * sums[2 * i]),
             fmaf(beta, Pack<__half>::decode(words[i] >> 16U), alpha * sums[2 * i + 1]));
      }
    };
    if (kSymmetric || dtype == DType::kFloat16) {
      finish([&](int i, float first, float second) { words[i] = round_pair<__half>(first, second); });
    } else if (dtype == DType::kBFloat16) {
      finish([&](int i, float first, float second) { words[i] = round_pair<__nv_bfloat16>(first, second); });
    } else {
      return finish([&](int i, float first, float second) {
        if (column(i) >= n || tile.a_row + own_row() + i % 2 * 8 >= m) return;
        *reinterpret_cast<float2*>(static_cast<float*>(d) + starts[i % 2] + column(i)) = {first, second};
      });
    }
#pragma unroll
    for (int i = 0; i < 64; i += 16) {
      if (column(i) >= n) continue;
      const unsigned lane = threadIdx.x % 32;
      const uint32_t chunk = shared_address(chunks.take());
      fill<false>(words + i, [&](int j) { return chunk + Chunks<C>::offset(lane % 16, 2 * j + lane / 16); });
      chunks.send(map, {column(i), tile.a_row + warp_row(), tile.a_matrix});
      if (kSymmetric && tile.b_rows[i / 32] != tile.a_row) mirror<C>(tile, column(i), words + i, chunks);
    }
  }

  // Stores a warp's four squares of 16 x 16 results.
  template <bool kTransposed, class Place>
  static __device__ __forceinline__ void fill(const uint32_t* words, const Place& place) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      store_matrices<kTransposed>(place(j), words[4 * j], words[4 * j + 1], words[4 * j + 2], words[4 * j + 3]);
    }
  }

  // Transposes the warpgroup's 64 x 64 results. A warp's 16 rows become a quarter of each line of all four chunks.
  template <class C>
  __device__ __forceinline__ void mirror(const Tile& tile, int column, const uint32_t* words, Chunks<C>& chunks) const {
    constexpr unsigned kWarpStride = C::kChunks * kChunkBytes;
    const unsigned lane = threadIdx.x % 32, warp = threadIdx.x / 32 % 4;
    const uint32_t first = shared_address(chunks.take()) - warp * kWarpStride +
                           Chunks<C>::offset(lane % 8 + lane / 16 * 8, 2 * warp + lane / 8 % 2);
    join_warpgroup();
    fill<true>(words, [&](int j) { return first + j * kWarpStride; });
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
