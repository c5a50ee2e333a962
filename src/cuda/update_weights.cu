// Updates a weight and casts it. A thread block takes one tile of 128 x 128.
//
// Each warp updates two rows at a time, as the two halves of a block of update.cuh, and leaves the new values in shared
// memory. Then each of 16 x 16 threads takes two patches of 4 rows by 8 columns from there, 64 rows apart. The row-wise
// codes go straight from its registers. The column-wise ones are gathered in the same shared memory, so that each
// column leaves as one 128-byte line.
#include "contracts/update_weights.h"

#include "cuda/common/cast.cuh"
#include "cuda/update.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
constexpr int kTile = kTileRows;
constexpr int kLines = 8;            // of a thread's patches
constexpr int kChunks = kTile / 16;  // 16-byte pieces of a column's codes
static_assert(kTile == kHalf);

using Entry = UpdateWeightsArgs::Entry;

// Chunk k of column c is kept at k ^ (c / 8 % 8), which spreads a warp over the banks.
struct Columns {
  uint4 chunks[kTile][kChunks];
};

// In FP32 the values take all that a thread block can have before compute capability 8.0.
template <class T>
union Shared {
  Pack<T> values[kTile][kTile / kPack];
  struct {
    Columns columns;
    uint64_t sums[kWarps];
    uint32_t amaxes[kWarps];
  } later;
};

// Where a tile starts in its entry.
struct Corner {
  int64_t row, column;

  static __device__ __forceinline__ Corner of(const Entry& entry, unsigned tile) {
    const auto across = static_cast<unsigned>(entry.columns / kTile);
    return {int64_t{tile / across} * kTile, int64_t{tile % across} * kTile};
  }
};

// For the first row of a tile in the weight. Counted in tiles, the quotient takes 32 bits.
__device__ __forceinline__ int64_t matrix_of(const Entry& entry, int64_t row) {
  return static_cast<unsigned>(row / kTile) / static_cast<unsigned>(entry.rows / kTile);
}

// The place of a thread's packs in the tile.
__device__ __forceinline__ unsigned row_of(int line) { return line / 4 * 64 + threadIdx.x / 16 * 4 + line % 4; }
__device__ __forceinline__ unsigned own_column() { return threadIdx.x % 16 * kPack; }

template <class T>
__device__ __forceinline__ void store_codes(const Entry& entry, int64_t matrix, Corner corner,
                                            const Pack<T> (&packs)[kLines], float scale, Columns& staged) {
  const int64_t row = entry.first_row + corner.row;
  uint8_t* const rowwise = entry.codes[0] + row * entry.columns + corner.column + own_column();
#pragma unroll
  for (int first = 0; first < kLines; first += 4) {
    uint32_t halves[2][4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint2 codes = cast_pack<DType::kE4M3>(packs[first + i], scale);
      *reinterpret_cast<uint2*>(rowwise + row_of(first + i) * entry.columns) = codes;
      halves[0][i] = codes.x, halves[1][i] = codes.y;
    }
    transpose_bytes(halves[0]);
    transpose_bytes(halves[1]);
    const unsigned word = row_of(first) / 4, chunk = (word / 4) ^ (threadIdx.x % 8);
#pragma unroll
    for (int j = 0; j < kPack; ++j) {
      reinterpret_cast<uint32_t*>(&staged.chunks[own_column() + j][chunk])[word % 4] = halves[j / 4][j % 4];
    }
  }
  __syncthreads();
  const unsigned chunk = threadIdx.x % kChunks;
#pragma unroll
  for (int step = 0; step < kTile; step += kThreads / kChunks) {
    const unsigned column = step + threadIdx.x / kChunks;
    uint8_t* to = entry.transposed(matrix, row, corner.column + column) + chunk * 16;
    __stwb(reinterpret_cast<uint4*>(to), staged.chunks[column][chunk ^ (column / kPack % 8)]);
  }
}

template <Rule kRule, Dtypes kDtypes, class T>
__device__ __forceinline__ void update_tile(const UpdateWeightsArgs& args, const Entry& entry, Corner corner,
                                            Shared<T>& shared) {
  const Update<kRule> update(args, entry);
  const unsigned lane = threadIdx.x % 32;
  int64_t first = (corner.row + threadIdx.x / 32 * 2) * entry.columns + corner.column + lane * kQuad;
#pragma unroll 1
  for (unsigned row = threadIdx.x / 32 * 2; row < kTile; row += 2 * kWarps, first += 2 * kWarps * entry.columns) {
    Share<kRule, kDtypes, T>{args, entry, update, first, entry.columns, 0, true}.step([&](const Codes& codes) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        const uint4& quad = codes.quads[half];
        if constexpr (sizeof(T) == 4) {
          reinterpret_cast<uint4*>(shared.values[row + half])[lane] = quad;
        } else {
          reinterpret_cast<uint2*>(shared.values[row + half])[lane] = {quad.x, quad.y};
        }
      }
    });
  }
}

// Over a warp's packs.
template <class T>
__device__ __forceinline__ uint64_t sum_terms(const Entry& entry, Corner corner, const Pack<T> (&packs)[kLines]) {
  constexpr unsigned kInWord = 8 / sizeof(T);
  const int64_t row_words = static_cast<uint64_t>(entry.columns) / kInWord;
  const int64_t first =
      (entry.first_row + corner.row) * row_words + static_cast<uint64_t>(corner.column + own_column()) / kInWord;
  uint64_t sum = 0;
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
#pragma unroll
    for (int w = 0; w < Pack<T>::kWords; w += 2) {
      const uint64_t word = uint64_t{packs[line].words[w + 1]} << 32U | packs[line].words[w];
      sum += Entry::term(word, first + row_of(line) * row_words + w / 2);
    }
  }
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) sum += __shfl_xor_sync(kFullWarp, sum, distance);
  return sum;
}

template <Dtypes kDtypes, class T>
constexpr int kResidentBlocks = sizeof(T) == 4 ? 2 : (kDtypes == Dtypes::kPlain ? 4 : 3);

template <Rule kRule, Dtypes kDtypes, class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<kDtypes, T>)
    update_weights_kernel(const __grid_constant__ UpdateWeightsArgs args) {
  if (args.skips()) return;
  extern __shared__ uint4 memory[];
  auto& shared = *reinterpret_cast<Shared<T>*>(memory);
  const Entry& entry = find_entry<Entry>(args.entries, args.count, &Entry::first_chunk, blockIdx.x);
  const Corner corner = Corner::of(entry, blockIdx.x - static_cast<unsigned>(entry.first_chunk));
  update_tile<kRule, kDtypes>(args, entry, corner, shared);
  const int64_t row = entry.first_row + corner.row, matrix = matrix_of(entry, row);
  __syncthreads();

  Pack<T> packs[kLines];
  Amax<T> own;
#pragma unroll
  for (int line = 0; line < kLines; ++line) {
    packs[line] = Pack<T>::load(reinterpret_cast<const T*>(shared.values[row_of(line)]) + own_column());
    own.add(packs[line]);
  }
  uint32_t amax = lanes_max(own.bits(), 1, 32);
  const uint64_t sum = sum_terms(entry, corner, packs);
  __syncthreads();

  if (threadIdx.x % 32 == 0) shared.later.sums[threadIdx.x / 32] = sum, shared.later.amaxes[threadIdx.x / 32] = amax;
  __syncthreads();
#pragma unroll
  for (const uint32_t each : shared.later.amaxes) amax = max(amax, each);
  const float scale = args.tile_scale(entry, matrix, from_bits(amax));
  store_codes(entry, matrix, corner, packs, scale, shared.later.columns);
  if (threadIdx.x > 0) return;
  unsigned long long total = 0;
#pragma unroll
  for (const uint64_t each : shared.later.sums) total += each;
  atomicAdd(reinterpret_cast<unsigned long long*>(entry.sum), total);
  if (args.by_tiles) return entry.store_tile_scale(matrix, row, corner.column, scale);
  atomicMax(reinterpret_cast<unsigned*>(entry.measured + matrix), amax);
}

// The blocks along x take the tiles of entry y in turn. It has `each` of them in a matrix.
template <class T>
__global__ void __launch_bounds__(kThreads, 2) close_weights_kernel(const __grid_constant__ UpdateWeightsArgs args) {
  __shared__ Columns staged;
  const Entry& entry = args.entries[blockIdx.y];
  const auto tiles = static_cast<unsigned>(entry.elements / UpdateArgs::kChunk);
  const auto each = static_cast<unsigned>(lesser(entry.elements, entry.rows * entry.columns) / UpdateArgs::kChunk);
  for (unsigned first = 0, tile = blockIdx.x; first < tiles; first += each) {
    if (tile >= first + each) continue;
    const int64_t row = entry.first_row + Corner::of(entry, first).row, matrix = matrix_of(entry, row);
    if (tile == first && threadIdx.x == 0) args.publish(entry, matrix, row);
    if (args.by_tiles) return;  // the checksum is all that it had to store
    const bool casts = args.casts_again(entry, matrix);
    for (; tile < first + each; tile += gridDim.x) {
      if (!casts) continue;
      const Corner corner = Corner::of(entry, tile);
      const T* from = static_cast<const T*>(entry.data[kParam]) + corner.row * entry.columns + corner.column;
      Pack<T> packs[kLines];
#pragma unroll
      for (int line = 0; line < kLines; ++line) {
        packs[line] = Pack<T>::load(from + row_of(line) * entry.columns + own_column());
      }
      store_codes(entry, matrix, corner, packs, args.right_scale(entry, matrix), staged);
      __syncthreads();
    }
  }
}

__global__ void __launch_bounds__(kThreads) check_scale_kernel(const ScaleCheckArgs args) {
  if (__syncthreads_or(*args.present != *args.earlier) != 0) return;  // before any thread opens the gate
  for (int64_t matrix = threadIdx.x; matrix < args.matrices; matrix += kThreads) {
    args.compare(matrix);
    if (args.recorded == nullptr) continue;
    atomicMax(reinterpret_cast<unsigned*>(args.recorded + matrix * kSlots), to_bits(args.amaxes[matrix]));
  }
}

template <Rule kRule, Dtypes kDtypes, class T>
void launch_update(Cuda cuda, const UpdateWeightsArgs& args) {
  const Launch shape{blocks_for(args.chunks), kThreads, sizeof(Shared<T>)};
  launch(cuda, "update_weights", update_weights_kernel<kRule, kDtypes, T>, shape, args);
}

}  // namespace

void run(Cuda cuda, const UpdateWeightsArgs& args) {
  if (!args.closes && is_plain_adam(args)) return launch_update<Rule::kAdam, Dtypes::kPlain, __nv_bfloat16>(cuda, args);
  with_float_type(args.dtypes[kParam], [&]<class T>() {
    if (args.closes) {
      // Most entries have nothing to do, which few blocks find out soonest.
      const dim3 grid(args.by_tiles ? 1 : 2 * cuda.multiprocessors, args.count);
      return launch(cuda, "close_weights", close_weights_kernel<T>, {grid, kThreads}, args);
    }
    if (args.rule == Rule::kAdam) return launch_update<Rule::kAdam, Dtypes::kUnscaled, T>(cuda, args);
    launch_update<Rule::kSgd, Dtypes::kUnscaled, T>(cuda, args);
  });
}

void run(Cuda cuda, const ScaleCheckArgs& args) {
  launch(cuda, "check_scale", check_scale_kernel, {1, kThreads}, args);
}

}  // namespace octavo
