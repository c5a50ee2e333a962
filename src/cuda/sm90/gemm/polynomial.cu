// The products of Newton-Schulz: d = alpha * a * b^T + beta * c over a batch of FP16 matrices, rounded once.
//
// Where d is symmetric, each pair of mirrored 128 x 128 blocks is computed once and stored twice.
#include "cuda/sm90/schedulers.cuh"
#include "kernels/newton_schulz.h"

// It has a name, or the passes for other GPUs would call its device functions unused.
namespace octavo::sm90::polynomial {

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

// A thread's pairs of 16-bit values in a chunk, which is four squares of 16 x 16.
using Words = uint32_t[4][4];

template <bool kSymmetric>
struct PolynomialEpilogue {
  CUtensorMap map;  // of a 16-bit d, with boxes of one chunk
  const __half* c;
  void* d;
  DType dtype;
  int m, n;
  float alpha, beta;

  // A warp works through its 16 rows in four chunks of 64 columns. The addends pass through the chunk too: loaded
  // straight into the sums' layout, they would take eight times as many accesses.
  template <class C>
  __device__ __forceinline__ void store(const Tile& tile, unsigned, Sums<C>& sums, Chunks<C>& chunks) const {
    const int lane = static_cast<int>(threadIdx.x % 32), top = tile.a_row + warp_row();
    auto column = [&](int i) { return tile.b_rows[i / 2] + i % 2 * 64; };
    // Rows and columns past the end read the last ones. With no branch between them, the loads are in flight together.
    uint4 addends[4][4] = {};
    if (c != nullptr) {
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const __half* row = c + (int64_t{tile.a_matrix} * m + min(top + 4 * j + lane / 8, m - 1)) * n;
#pragma unroll
        for (int i = 0; i < 4; ++i) {
          addends[i][j] = __ldg(reinterpret_cast<const uint4*>(row + min(column(i) + lane % 8 * 8, n - 8)));
        }
      }
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (column(i) >= n) continue;
      uint8_t* chunk = chunks.take();
      auto square = [&](int j) { return shared_address(chunk) + Chunks<C>::offset(lane % 16, 2 * j + lane / 16); };
      Words words = {};
      if (c != nullptr) {
#pragma unroll
        for (int j = 0; j < 4; ++j) {
          *reinterpret_cast<uint4*>(chunk + Chunks<C>::offset(4 * j + lane / 8, lane % 8)) = addends[i][j];
        }
        __syncwarp();
#pragma unroll
        for (int j = 0; j < 4; ++j) load_matrices(square(j), words[j]);
        __syncwarp();
      }
      if (finish(tile, column(i), sums + 32 * i, words)) {
        fill<false>(words, square);
        chunks.send(map, {column(i), top, tile.a_matrix});
      } else {
        chunks.skip();
      }
      if (kSymmetric && tile.b_rows[i / 2] != tile.a_row) mirror<C>(tile, column(i), words, chunks);
    }
  }

  // Turns a chunk's addends into its results. FP32 ones are stored at once instead, and then it returns false.
  __device__ __forceinline__ bool finish(const Tile& tile, int column, const float* sums, Words& words) const {
    auto each = [&](auto keep) {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        uint32_t& word = words[i / 4][i % 4];
        keep(i, word, fmaf(beta, Pack<__half>::decode(word), alpha * sums[2 * i]),
             fmaf(beta, Pack<__half>::decode(word >> 16U), alpha * sums[2 * i + 1]));
      }
    };
    if (kSymmetric || dtype == DType::kFloat16) {
      each([](int, uint32_t& word, float first, float second) { word = round_pair<__half>(first, second); });
    } else if (dtype == DType::kBFloat16) {
      each([](int, uint32_t& word, float first, float second) { word = round_pair<__nv_bfloat16>(first, second); });
    } else {
      const int row = tile.a_row + own_row();
      float* corner = static_cast<float*>(d) + (int64_t{tile.a_matrix} * m + row) * n + column + own_column();
      each([&](int i, uint32_t&, float first, float second) {
        if (column + i / 2 * 8 >= n || row + i % 2 * 8 >= m) return;
        *reinterpret_cast<float2*>(corner + int64_t{n} * (i % 2 * 8) + i / 2 * 8) = {first, second};
      });
      return false;
    }
    return true;
  }

  template <bool kTransposed, class Place>
  static __device__ __forceinline__ void fill(const Words& words, const Place& place) {
#pragma unroll
    for (int j = 0; j < 4; ++j) {
      store_matrices<kTransposed>(place(j), words[j][0], words[j][1], words[j][2], words[j][3]);
    }
  }

  // Transposes the warpgroup's 64 x 64 results. A warp's 16 rows become a quarter of each line of all four chunks.
  template <class C>
  __device__ __forceinline__ void mirror(const Tile& tile, int column, const Words& words, Chunks<C>& chunks) const {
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

}  // namespace octavo::sm90::polynomial

void octavo::run(Cuda cuda, const PolynomialArgs& args) {
  args.transposed ? sm90::polynomial::launch_product<true>(cuda, args)
                  : sm90::polynomial::launch_product<false>(cuda, args);
}
