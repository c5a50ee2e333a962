// Pads and quantizes the rows of groups, a 128 x 128 tile to a block.
//
// Each of 16 x 16 threads keeps a square of 8 x 8 values in registers. The threads leave the amaxes of their rows and
// columns in shared memory, and then each works out the scale of one of the tile's 256 lines. Row-wise codes go
// straight to memory; column-wise ones are gathered first, so that each column leaves as one 128-byte line.
#include "contracts/grouped_quantize.h"
#include "cuda/common/cast.cuh"
#include "cuda/common/producers.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256;
constexpr int kSide = kGroupTile / kPack;  // threads along one side of the tile

template <class T>
using Square = Pack<T>[kPack];

struct Shared {
  // By the thread's place along the line, and then by line. The 4 spare words spread the rows over the banks.
  alignas(16) float partial[kSide][kThreads + 4];
  alignas(16) float scales[kThreads];
  uint2 codes[kGroupTile][kSide];
  uint32_t warp_amaxes[kThreads / 32];
};

__device__ __forceinline__ unsigned own_row() { return threadIdx.x / kSide * kPack; }
__device__ __forceinline__ unsigned own_column() { return threadIdx.x % kSide * kPack; }

template <class T>
__device__ __forceinline__ Pack<T> column_of(const Square<T>& square, int j) {
  Pack<T> pack;
#pragma unroll
  for (int w = 0; w < Pack<T>::kWords; ++w) {
    if constexpr (sizeof(T) == 4) {
      pack.words[w] = square[w].words[j];
    } else {
      pack.words[w] = __byte_perm(square[2 * w].words[j / 2], square[2 * w + 1].words[j / 2], j % 2 ? 0x7632 : 0x5410);
    }
  }
  return pack;
}

// The rows of x, or those that `entries` name. All eight loads are in flight together.
template <class T>
__device__ __forceinline__ void load_square(const GroupedQuantizeArgs& args, const PlacedTile& tile, int64_t column,
                                            bool whole, Square<T>& square) {
  const int rows = pack_count(own_row(), tile.rows), columns = pack_count(column, args.columns);
  const T* x = static_cast<const T*>(args.parts != nullptr ? args.parts[tile.group] : args.x) + column;
  const int64_t first = tile.first + own_row();
#pragma unroll
  for (Pack<T>& pack : square) pack = {};
  if (args.entries == nullptr && whole) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < rows && columns > 0) square[i] = Pack<T>::load(x + (first + i) * args.x_stride);
    }
    return;
  }
  unsigned entries[kPack];
#pragma unroll
  for (int i = 0; i < kPack; ++i)
    entries[i] = args.entries != nullptr && i < rows ? args.entries[first + i] : first + i;
  auto row = [&](int i) { return x + entries[i] / args.slots * args.x_stride; };
  if (whole) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < rows && columns > 0) square[i] = Pack<T>::load(row(i));
    }
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) square[i] = Pack<T>::load_some(row(i), i < rows ? columns : 0);
  }
  if (args.factors == nullptr) return;
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    const float factor = i < rows ? args.factors[entries[i]] : 0.0F;
    float values[kPack];
#pragma unroll
    for (int j = 0; j < kPack; ++j) values[j] = square[i][j] * factor;
    square[i] = Pack<T>::round(values);
  }
}

template <class Make, class T>
__device__ __forceinline__ void compute_squares(const GroupedQuantizeArgs& args, const PlacedTile& tile, int64_t column,
                                                Square<T>* squares) {
#pragma unroll
  for (int top = 0; top < kPack; top += kPatchRows) {
    const Place place{tile.first + own_row() + top, column, min(pack_count(own_row() + top, tile.rows), kPatchRows),
                      pack_count(column, args.columns), true};
    Patch<T> parts[Make::kParts];
    Make::template compute<T>(args, place, parts);
#pragma unroll
    for (int part = 0; part < Make::kMainParts; ++part) {
#pragma unroll
      for (int i = 0; i < kPatchRows; ++i) {
        squares[part][top + i] = i < place.rows && place.columns > 0 ? parts[part][i] : Pack<T>{};
      }
    }
  }
}

template <class T>
__device__ __forceinline__ void store_sums(const Square<T>& square, float* to, Shared& shared) {
  float sums[kPack] = {};
#pragma unroll
  for (int i = 0; i < kPack * kPack; ++i) sums[i % kPack] += square[i / kPack][i % kPack];
  Pack<float>::round(sums).store(&shared.partial[threadIdx.x / kSide][own_column()]);
  __syncthreads();
  if (threadIdx.x < kGroupTile) {
    float sum = 0;
#pragma unroll
    for (const auto& partial : shared.partial) sum += partial[threadIdx.x];
    to[threadIdx.x] = sum;
  }
  __syncthreads();
}

// The amax of line number threadIdx.x, as bits.
template <class T>
__device__ __forceinline__ uint32_t line_amax(const GroupedQuantizeArgs& args, const Square<T>& square,
                                              Shared& shared) {
  Pack<float> by_row, by_column;
  Pack<T> down = {};
#pragma unroll
  for (int i = 0; i < kPack; ++i) {
    Amax<T> along;
    along.add(square[i]);
    by_row.words[i] = along.bits();
#pragma unroll
    for (int w = 0; w < Pack<T>::kWords; ++w) {
      const uint32_t word = square[i].words[w];
      down.words[w] =
          sizeof(T) == 4 ? max(down.words[w], word & 0x7FFFFFFFU) : __vmaxu2(down.words[w], word & 0x7FFF7FFFU);
    }
  }
#pragma unroll
  for (int j = 0; j < kPack; ++j) by_column.words[j] = magnitude_bits(down[j]);
  by_row.store(&shared.partial[threadIdx.x % kSide][own_row()]);
  by_column.store(&shared.partial[threadIdx.x / kSide][kGroupTile + own_column()]);
  __syncthreads();
  uint32_t bits = 0;
#pragma unroll
  for (const auto& partial : shared.partial) bits = max(bits, to_bits(partial[threadIdx.x]));
  if (!args.shares_amax(1)) return bits;
  const uint32_t of_warp = Team{}.largest(bits);
  if (threadIdx.x % 32 == 0) shared.warp_amaxes[threadIdx.x / 32] = of_warp;
  __syncthreads();
  if (!args.shares_amax(threadIdx.x / kGroupTile)) return bits;
  const uint32_t* warps = shared.warp_amaxes;
  return max(max(warps[0], warps[1]), max(warps[2], warps[3]));
}

template <class T>
__device__ __forceinline__ void cast_lines(DType format, const Square<T>& lines, const float* from,
                                           uint2 (&codes)[kPack]) {
  const auto scales = Pack<float>::load(from);
  if (format == DType::kE4M3) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) codes[i] = cast_pack<DType::kE4M3>(lines[i], scales[i]);
  } else {
#pragma unroll
    for (int i = 0; i < kPack; ++i) codes[i] = cast_pack<DType::kE5M2>(lines[i], scales[i]);
  }
}

// The tile starts at `column` of the result.
template <class T>
__device__ __forceinline__ void store_tile(const GroupedQuantizeArgs& args, const PlacedTile& tile, int64_t column,
                                           const Square<T>& square, Shared& shared) {
  const int64_t matrix = tile.matrix * args.height * args.width;
  const int64_t corner = matrix + (tile.top + own_row()) * args.width + column + own_column();
  if (args.plain != nullptr) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) square[i].store_global(static_cast<T*>(args.plain) + corner + i * args.width);
  }
  if (args.tile_sums != nullptr) {
    store_sums(square, args.tile_sums + tile.top / kGroupTile * args.width + column, shared);
  }
  uint8_t *const rowwise = args.copies[0].codes, *const columnwise = args.copies[1].codes;
  if (!args.measure && rowwise == nullptr && columnwise == nullptr) return;

  const uint32_t amax = line_amax(args, square, shared);
  shared.scales[threadIdx.x] =
      args.scale_line(tile, column, threadIdx.x / kGroupTile, threadIdx.x % kGroupTile, from_bits(amax),
                      [&](float* to) { atomicMax(reinterpret_cast<unsigned*>(to), amax); });
  __syncthreads();
  uint2 codes[kPack];
  if (rowwise != nullptr) {
    cast_lines(args.quantizer.format, square, shared.scales + own_row(), codes);
#pragma unroll
    for (int i = 0; i < kPack; ++i) *reinterpret_cast<uint2*>(rowwise + corner + i * args.width) = codes[i];
  }
  if (columnwise == nullptr) return;
  Square<T> transposed;
#pragma unroll
  for (int j = 0; j < kPack; ++j) transposed[j] = column_of(square, j);
  cast_lines(args.quantizer.format, transposed, shared.scales + kGroupTile + own_column(), codes);
  // Piece p of line l is kept at p ^ (l / 8), so that neither the writers nor the readers share a bank.
  const unsigned piece = threadIdx.x / kSide ^ threadIdx.x % kSide;
#pragma unroll
  for (int j = 0; j < kPack; ++j) shared.codes[own_column() + j][piece] = codes[j];
  __syncthreads();
  uint8_t* to = columnwise + matrix + (column + own_row()) * args.height + tile.top + own_column();
#pragma unroll
  for (int j = 0; j < kPack; ++j) *reinterpret_cast<uint2*>(to + j * args.height) = shared.codes[own_row() + j][piece];
}

template <class Make, class T>
constexpr int kResidentBlocks = sizeof(T) == 4 || Make::kParts > 1 ? 2 : 3;

template <class Make, class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Make, T>)
    grouped_quantize_kernel(const __grid_constant__ GroupedQuantizeArgs args, unsigned across, bool whole) {
  if (std::is_same_v<Make, CopyProducer> && args.gate.is_shut()) return;
  __shared__ Shared shared;
  // The passes run in opposite directions, so each starts on what its predecessor left in the L2 cache.
  const unsigned index = args.measure ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const PlacedTile tile = args.place(index / across);
  if (args.skips(tile)) return;
  const int64_t column = int64_t{index % across} * kGroupTile;
  Square<T> squares[Make::kMainParts];
  if constexpr (std::is_same_v<Make, CopyProducer>) {
    load_square(args, tile, column + own_column(), whole, squares[0]);
  } else {
    compute_squares<Make>(args, tile, column + own_column(), squares);
  }
#pragma unroll 1
  for (int part = 0; part < Make::kMainParts; ++part) {
    store_tile(args, tile, column + part * args.columns, squares[0], shared);
#pragma unroll
    for (int i = 0; i < kPack; ++i) squares[0][i] = squares[Make::kMainParts - 1][i];
  }
}

template <class Make, class T>
void launch_tiles(Cuda cuda, const GroupedQuantizeArgs& args) {
  const int64_t across = ceil_div(args.columns, kGroupTile);
  launch(cuda, "grouped_quantize", grouped_quantize_kernel<Make, T>,
         {blocks_for(args.matrices * args.height / kGroupTile * across), kThreads}, args, blocks_for(across),
         has_whole_packs(args));
}

template <class T, bool kBackward>
void launch_activation(Cuda cuda, const GroupedQuantizeArgs& args) {
  if (args.activation.gated) return launch_tiles<ActivationProducer<true, kBackward>, T>(cuda, args);
  launch_tiles<ActivationProducer<false, kBackward>, T>(cuda, args);
}

}  // namespace

void run(Cuda cuda, const GroupedQuantizeArgs& args) {
  with_float_type(args.dtype, [&]<class T>() {
    if constexpr (sizeof(T) == 2) {
      if (args.producer == Producer::kActivation) return launch_activation<T, false>(cuda, args);
      if (args.producer == Producer::kActivationGradient) return launch_activation<T, true>(cuda, args);
    }
    launch_tiles<CopyProducer, T>(cuda, args);
  });
}

}  // namespace octavo
