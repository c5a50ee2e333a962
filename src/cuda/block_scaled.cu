// Quantizes 128 x 128 tiles by rows and by columns, with a scale for each row, block or square.
//
// The producer's patches, rounded to the compute dtype, are staged in shared memory. For each copy a thread then
// gathers four runs: the same 16 places in four neighbouring rows of that copy. Eight lanes span a row and a warp 16
// rows, so a block's amax takes a few shuffles, and a row's codes leave as one 128-byte line.
#include "contracts/block_scaled.h"
#include "cuda/common/attention_gradient.cuh"
#include "cuda/common/cast.cuh"
#include "cuda/common/overlap.cuh"
#include "cuda/common/producers.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = kTileRows;
constexpr int kPassRows = kThreads / (kTile / kPack) * kPatchRows;
constexpr int kRun = 16;
constexpr int kLanes = kTile / kRun;  // that span a row
constexpr int kRuns = 4;              // of one thread

template <class T>
struct Run {
  Pack<T> halves[2];
};

template <class T>
struct Stage {
  Pack<T> packs[kTile][kTile / kPack];

  // The swizzle spreads eight lanes over the banks, whether they are two packs or 16 rows apart.
  __device__ __forceinline__ Pack<T>& at(unsigned row, unsigned pack) {
    return packs[row][pack ^ (pack / 8) ^ (row / kRun)];
  }

  __device__ __forceinline__ void gather_rows(Run<T> (&runs)[kRuns]) {
    const unsigned row = threadIdx.x / kLanes * kRuns, pack = threadIdx.x % kLanes * 2;
#pragma unroll
    for (int i = 0; i < kRuns; ++i) {
#pragma unroll
      for (int half = 0; half < 2; ++half) {
        runs[i].halves[half] = Pack<T>::load(reinterpret_cast<const T*>(&at(row + i, pack + half)));
      }
    }
  }

  __device__ __forceinline__ void gather_columns(Run<T> (&runs)[kRuns]) {
    const unsigned column = threadIdx.x / kLanes * kRuns, row = threadIdx.x % kLanes * kRun;
    const T* first = reinterpret_cast<const T*>(&at(row, column / kPack)) + column % kPack;
    if constexpr (sizeof(T) == 4) {
#pragma unroll
      for (int r = 0; r < kRun; ++r) {
        const uint4 quad = *reinterpret_cast<const uint4*>(first + r * kTile);
        const uint32_t words[kRuns] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
        for (int i = 0; i < kRuns; ++i) runs[i].halves[r / kPack].words[r % kPack] = words[i];
      }
    } else {
#pragma unroll
      for (int r = 0; r < kRun; r += 2) {
        const uint2 even = *reinterpret_cast<const uint2*>(first + r * kTile);
        const uint2 odd = *reinterpret_cast<const uint2*>(first + (r + 1) * kTile);
#pragma unroll
        for (int i = 0; i < kRuns; ++i) {
          runs[i].halves[r / kPack].words[r % kPack / 2] =
              __byte_perm(i < 2 ? even.x : even.y, i < 2 ? odd.x : odd.y, i % 2 == 0 ? 0x5410 : 0x7632);
        }
      }
    }
  }
};

template <class T>
__device__ __forceinline__ void unpack(const Run<T>& run, bool hadamard, float (&values)[kRun]) {
#pragma unroll
  for (int j = 0; j < kRun; ++j) values[j] = run.halves[j / kPack][j % kPack];
  if (hadamard) hadamard_transform(values);
}

// NVFP4's long steps are calls, to keep the kernels small.
template <class T>
__device__ __noinline__ uint32_t transformed_amax(Run<T> run) {
  float values[kRun];
  unpack(run, true, values);
  uint32_t bits = 0;
#pragma unroll
  for (const float value : values) bits = max(bits, magnitude_bits(value));
  return bits;
}

template <class T>
__device__ __noinline__ void store_nv_run(const BlockArgs& args, int direction, int64_t row, int64_t column, Run<T> run,
                                          float amax, bool at_four) {
  float values[kRun];
  unpack(run, args.sinks[0].copies[direction].hadamard, values);
  store_nv_block(args, args.sinks[0], direction, row, column, values, amax, at_four);
}

template <class T>
__device__ __noinline__ double run_gain(const BlockSink& sink, int direction, int64_t row, int64_t column, Run<T> run,
                                        float amax) {
  float values[kRun];
  unpack(run, false, values);
  return gain_at_four(sink, sink.copies[direction], row, column, values, amax);
}

template <class T>
__device__ __forceinline__ uint32_t run_amax(const Run<T>& run) {
  Amax<T> amax;
  amax.add(run.halves[0]);
  amax.add(run.halves[1]);
  return amax.bits();
}

using Amaxes = uint32_t[kRuns];

__device__ __forceinline__ uint32_t largest(const Amaxes& amaxes) {
  return max(max(amaxes[0], amaxes[1]), max(amaxes[2], amaxes[3]));
}

using WarpAmaxes = uint32_t[kThreads / 32][kLanes];

// The amax of the thread's square. The whole thread block calls this.
__device__ __forceinline__ uint32_t square_amax(int block, const Amaxes& amaxes, WarpAmaxes& by_warp) {
  const unsigned warp = threadIdx.x / 32, span = block / kRun;
  uint32_t bits = lanes_max(lanes_max(largest(amaxes), 1, span), kLanes, 32);
  __syncthreads();
  if (threadIdx.x % 32 < kLanes) by_warp[warp][threadIdx.x % kLanes] = bits;
  __syncthreads();
#pragma unroll 1
  for (unsigned other = 1; other < span; ++other) bits = max(bits, by_warp[warp ^ other][threadIdx.x % kLanes]);
  return bits;
}

// An FP32 stage takes all the 64 KiB that a thread block has before compute capability 8.0. So the warps exchange their
// amaxes through its first words, and then put those back.
template <class T>
__device__ __forceinline__ uint32_t square_amax(int block, const Amaxes& amaxes, Stage<T>& stage) {
  if constexpr (sizeof(T) == 2) {
    __shared__ WarpAmaxes by_warp;
    return square_amax(block, amaxes, by_warp);
  } else {
    auto& by_warp = reinterpret_cast<WarpAmaxes&>(stage);
    uint32_t& word = by_warp[threadIdx.x / 32][threadIdx.x % kLanes];
    const uint32_t staged = word;
    const uint32_t bits = square_amax(block, amaxes, by_warp);
    __syncthreads();
    if (threadIdx.x % 32 < kLanes) word = staged;
    __syncthreads();
    return bits;
  }
}

// In what follows, (row, column) is where the thread's first run starts in the copy.
__device__ __forceinline__ void fold_amaxes(const BlockCopy& copy, int64_t row, const Amaxes& amaxes) {
  auto* to = reinterpret_cast<unsigned*>(copy.amax);
  if (copy.scales_rows) {
    const uint32_t bits = spread_max(amaxes, kLanes);
    const unsigned lane = threadIdx.x % kLanes;
    if (lane < kRuns && row < copy.layout.rows) atomicMax(to + row + lane, bits);
    return;
  }
  const uint32_t bits = lanes_max(largest(amaxes), 1, 32);
  if (threadIdx.x % 32 == 0 && bits > *static_cast<volatile unsigned*>(to)) atomicMax(to, bits);
}

__device__ __forceinline__ void take_fp8_scales(const BlockSink& sink, const BlockCopy& copy, int64_t row,
                                                int64_t column, const Amaxes& amaxes, float (&scales)[kRuns]) {
  if (sink.quantizer.scheme == Scheme::kMx) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      scales[i] = mx_scale(sink, copy, row + i, column, from_bits(lanes_max(amaxes[i], 1, 2)));
    return;
  }
  // These take two divisions, so each of a row's first four lanes works out one and passes it on.
  const unsigned lane = threadIdx.x % kLanes;
  const float own = fp32_scale(sink, copy, row + lane % kRuns, column - (lane < kRuns ? lane * kRun : 0),
                               from_bits(spread_max(amaxes, kLanes)));
#pragma unroll
  for (int i = 0; i < kRuns; ++i) scales[i] = __shfl_sync(kFullWarp, own, i, kLanes);
}

// The runs are columns of the matrix, from `column` on.
template <class T>
__device__ __forceinline__ void store_sums(const BlockSink& sink, int64_t tile_row, int64_t column,
                                           const Run<T> (&runs)[kRuns]) {
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    float sum = 0;
#pragma unroll
    for (int j = 0; j < kPack; ++j) sum += runs[i].halves[0][j] + runs[i].halves[1][j];
#pragma unroll
    for (int distance = 1; distance < kLanes; distance *= 2) sum += __shfl_xor_sync(kFullWarp, sum, distance);
    if (threadIdx.x % kLanes == 0 && column + i < sink.columns)
      sink.tile_sums[tile_row * sink.columns + column + i] = sum;
  }
}

// Rare, so a call, which spares the other casts a step for each value.
template <class T>
__device__ __noinline__ Pack<T> turn_infinities_to_nan(Pack<T> pack) {
  float values[kPack];
#pragma unroll
  for (int j = 0; j < kPack; ++j) values[j] = fmaf(pack[j], 0.0F, pack[j]);
  return Pack<T>::round(values);
}

template <DType kFormat, class T>
__device__ __forceinline__ void store_fp8(const Run<T> (&runs)[kRuns], const float (&scales)[kRuns], uint8_t* to,
                                          int64_t stride) {
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    const uint2 low = cast_pack<kFormat, true>(runs[i].halves[0], scales[i]),
                high = cast_pack<kFormat, true>(runs[i].halves[1], scales[i]);
    *reinterpret_cast<uint4*>(to + i * stride) = {low.x, low.y, high.x, high.y};
  }
}

template <class T>
__device__ __forceinline__ void store_nv(const BlockArgs& args, int direction, int64_t row, int64_t column,
                                         const Run<T> (&runs)[kRuns], const Amaxes& amaxes) {
  const BlockSink& sink = args.sinks[0];
  double gains[kRuns] = {};
  if (sink.quantizer.four_over_six != FourOverSix::kOff) {
#pragma unroll
    for (int i = 0; i < kRuns; ++i)
      gains[i] = run_gain(sink, direction, row + i, column, runs[i], from_bits(amaxes[i]));
    if (sink.quantizer.square) {
      double sum = (gains[0] + gains[1]) + (gains[2] + gains[3]);
      for (int distance = kLanes; distance < 32; distance *= 2) sum += __shfl_xor_sync(kFullWarp, sum, distance);
#pragma unroll
      for (double& gain : gains) gain = sum;
    }
  }
#pragma unroll
  for (int i = 0; i < kRuns; ++i)
    store_nv_run(args, direction, row + i, column, runs[i], from_bits(amaxes[i]), gains[i] > 0);
}

// One copy of one staged tile, which starts at (tile_row, tile_column) of the sink's matrix.
template <bool kNv, class T>
__device__ __forceinline__ void quantize_copy(const BlockArgs& args, const BlockSink& sink, int direction,
                                              int64_t tile_row, int64_t tile_column, Stage<T>& stage) {
  const BlockCopy& copy = sink.copies[direction];
  const bool wanted = args.measure ? copy.amax != nullptr : copy.codes != nullptr;
  const bool summed = direction == 1 && sink.tile_sums != nullptr;
  if (!wanted && !summed) return;
  const int64_t row = (direction == 0 ? tile_row : tile_column) + threadIdx.x / kLanes * kRuns;
  const int64_t column = (direction == 0 ? tile_column : tile_row) + threadIdx.x % kLanes * kRun;
  Run<T> runs[kRuns];
  if (direction == 0) {
    stage.gather_rows(runs);
  } else {
    stage.gather_columns(runs);
  }
  if (summed) store_sums(sink, tile_row / kTile, row, runs);
  if (!wanted) return;

  uint32_t amaxes[kRuns];
#pragma unroll
  for (int i = 0; i < kRuns; ++i) {
    amaxes[i] = run_amax(runs[i]);
    if constexpr (kNv) {
      if (copy.hadamard) amaxes[i] = transformed_amax(runs[i]);
    }
  }
  if (args.measure) return fold_amaxes(copy, row, amaxes);
  if (copy.square) {
    const uint32_t shared = square_amax(sink.quantizer.block(), amaxes, stage);
#pragma unroll
    for (uint32_t& amax : amaxes) amax = shared;
  }

  if constexpr (kNv) {
    store_nv(args, direction, row, column, runs, amaxes);
  } else {
    float scales[kRuns];
    take_fp8_scales(sink, copy, row, column, amaxes, scales);
    // The padding is a multiple of 16, so the runs are all inside or all outside.
    if (row >= copy.layout.rows || column >= copy.layout.columns) return;
    if (!is_finite(from_bits(largest(amaxes)))) {
#pragma unroll
      for (int i = 0; i < 2 * kRuns; ++i) runs[i / 2].halves[i % 2] = turn_infinities_to_nan(runs[i / 2].halves[i % 2]);
    }
    uint8_t* to = copy.codes + row * copy.layout.columns + column;
    if (sink.quantizer.format == DType::kE4M3) return store_fp8<DType::kE4M3>(runs, scales, to, copy.layout.columns);
    store_fp8<DType::kE5M2>(runs, scales, to, copy.layout.columns);
  }
}

// Stages the tile that starts at (row, column). A plain copy has registers to spare, and issues all its loads at once.
template <class Make, class T>
__device__ __forceinline__ void stage_tile(const SourceArgs& args, int64_t row, int64_t column, bool whole,
                                           Stage<T>* stages) {
  constexpr int kTogether = std::is_same_v<Make, CopyProducer> ? kTile / kPassRows : 1;
  const unsigned pack = threadIdx.x % 16;
#pragma unroll 1
  for (unsigned first = threadIdx.x / 16 * kPatchRows; first < kTile; first += kTogether * kPassRows) {
    Place places[kTogether];
    Patch<T> parts[kTogether][Make::kParts];
#pragma unroll
    for (int pass = 0; pass < kTogether; ++pass) {
      places[pass] = Place::of(args, row + first + pass * kPassRows, column + pack * kPack, whole);
      Make::template compute<T>(args, places[pass], parts[pass]);
    }
#pragma unroll
    for (int pass = 0; pass < kTogether; ++pass) {
#pragma unroll
      for (int part = 0; part < Make::kParts; ++part) {
        zero_outside(places[pass], parts[pass][part]);
#pragma unroll
        for (int i = 0; i < kPatchRows; ++i) {
          parts[pass][part][i].store(reinterpret_cast<T*>(&stages[part].at(first + pass * kPassRows + i, pack)));
        }
      }
    }
  }
}

// As many as leave enough registers not to spill.
template <class Make, class T, bool kNv>
constexpr int kResidentBlocks =
    sizeof(T) == 4 || kHoldsPatches<Make> || kNv ? 2 : (std::is_same_v<Make, AttentionGradientProducer> ? 3 : 4);

template <class Make, class T, bool kNv>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Make, T, kNv>)
    block_scaled_kernel(const __grid_constant__ BlockArgs args, unsigned across, bool whole) {
  allow_thin_gemm(args.rows);
  if (std::is_same_v<Make, CopyProducer> && args.gate.is_shut()) return;
  extern __shared__ uint4 shared[];
  auto* stages = reinterpret_cast<Stage<T>*>(shared);
  // The passes run in opposite directions, so each starts on what its predecessor left in the L2 cache.
  const unsigned tile = args.measure ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
  const int64_t row = int64_t{tile / across} * kTile, column = int64_t{tile % across} * kTile;
  stage_tile<Make>(args, row, column, whole, stages);
  __syncthreads();
#pragma unroll 1
  for (int step = 0; step < 2 * Make::kParts; ++step) {
    const int part = step / 2;
    const bool main = part < Make::kMainParts;
    quantize_copy<kNv>(args, args.sinks[main ? 0 : 1], step % 2, row, column + (main ? part * args.columns : 0),
                       stages[part]);
  }
}

template <class Make, class T, bool kNv = false>
void launch_tiles(Cuda cuda, const BlockArgs& args) {
  const int64_t across = ceil_div(args.columns, kTile);
  const Launch shape{blocks_for(ceil_div(args.rows, kTile) * across), kThreads, Make::kParts * sizeof(Stage<T>)};
  launch(cuda, "block_scaled", block_scaled_kernel<Make, T, kNv>, shape, args, blocks_for(across),
         has_whole_packs(args));
}

template <class Make>
void launch_fused(Cuda cuda, const BlockArgs& args) {
  if (args.dtype == DType::kFloat16) return launch_tiles<Make, __half>(cuda, args);
  launch_tiles<Make, __nv_bfloat16>(cuda, args);
}

template <bool kBackward>
void launch_activation(Cuda cuda, const BlockArgs& args) {
  if (args.activation.gated) return launch_fused<ActivationProducer<true, kBackward>>(cuda, args);
  launch_fused<ActivationProducer<false, kBackward>>(cuda, args);
}

}  // namespace

void run(Cuda cuda, const BlockArgs& args) {
  switch (args.producer) {
    case Producer::kCopy:
      return with_float_type(args.dtype, [&]<class T>() {
        if (args.sinks[0].quantizer.scheme == Scheme::kNv) return launch_tiles<CopyProducer, T, true>(cuda, args);
        launch_tiles<CopyProducer, T>(cuda, args);
      });
    case Producer::kNorm:
      return launch_fused<NormProducer>(cuda, args);
    case Producer::kActivation:
      return launch_activation<false>(cuda, args);
    case Producer::kActivationGradient:
      return launch_activation<true>(cuda, args);
    case Producer::kAttentionGradient:
      if (FarAttentionGradientProducer::is_needed(args.attention))
        return launch_fused<FarAttentionGradientProducer>(cuda, args);
      return launch_fused<AttentionGradientProducer>(cuda, args);
    case Producer::kCombine:
      fail(OCTAVO_FAILED, "block scaling is not fused with combine");
  }
}

}  // namespace octavo
