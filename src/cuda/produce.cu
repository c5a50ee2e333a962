// Runs a producer over 128 x 128 tiles and stores its values in every form that a sink wants.
//
// A block's 16 x 16 threads cover half a tile at a time, each with a patch of 4 rows by 8 columns. Plain and row-wise
// values go straight from registers. For the column-wise copy a patch's bytes are transposed in registers and gathered
// in shared memory, so that each column leaves as one 128-byte line.
#include "cuda/common/attention_gradient.cuh"
#include "cuda/common/cast.cuh"
#include "cuda/common/overlap.cuh"
#include "cuda/common/producers.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256;
constexpr int kTile = kTileRows;
constexpr int kPassRows = kThreads / (kTile / kPack) * kPatchRows;
constexpr int kChunks = kTile / 16;                            // 16-byte pieces of a staged column
constexpr int kSumRows = kTile / kPassRows * (kThreads / 32);  // one per warp and pass

// Shared memory for one part. Chunk k of column c is kept at k ^ (c / 8 % 8), which spreads a warp over the banks.
struct Stage {
  uint4 codes[kTile][kChunks];
};
struct Sums {
  float rows[kSumRows][kTile];
};

__device__ __noinline__ void store_codes(uint8_t* to, uint2 codes, int count) {
  for (int i = 0; i < count; ++i) to[i] = static_cast<uint8_t>((i < 4 ? codes.x : codes.y) >> (i % 4 * 8));
}

template <class T>
__device__ __forceinline__ void stage_sums(const Patch<T>& patch, int pass, Sums& sums) {
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    float sum = (patch[0][j] + patch[1][j]) + (patch[2][j] + patch[3][j]);
    sum += __shfl_xor_sync(kFullWarp, sum, 16);
    if (threadIdx.x % 32 < 16) sums.rows[pass * (kThreads / 32) + threadIdx.x / 32][threadIdx.x % 16 * kPack + j] = sum;
  }
}

__device__ __forceinline__ void stage_codes(const uint2 (&codes)[kPatchRows], int pass, Stage& stage) {
  const unsigned lane = threadIdx.x % 16, word = pass * (kPassRows / 4) + threadIdx.x / 16;
  uint32_t halves[2][4] = {{codes[0].x, codes[1].x, codes[2].x, codes[3].x},
                           {codes[0].y, codes[1].y, codes[2].y, codes[3].y}};
  transpose_bytes(halves[0]);
  transpose_bytes(halves[1]);
#pragma unroll
  for (int j = 0; j < kPack; ++j) {
    reinterpret_cast<uint32_t*>(&stage.codes[lane * kPack + j][(word / 4) ^ (lane % 8)])[word % 4] =
        halves[j / 4][j % 4];
  }
}

// `offset` is the part's first column in the sink.
template <class T>
__device__ __forceinline__ void store_patch(const ProduceArgs& args, const Sink& sink, int64_t offset, float scale,
                                            const Place& place, const Patch<T>& patch, int pass, Stage& stage) {
  const int64_t column = offset + place.column;
  if (sink.plain != nullptr && place.columns > 0) {
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      T* to = static_cast<T*>(sink.plain) + (place.row + i) * sink.columns + column;
      if (i < place.rows) patch[i].store(to, place.columns, place.whole);
    }
  }
  if (!sink.casts()) return;
  uint2 codes[kPatchRows];
  if (sink.format == DType::kE4M3) {
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) codes[i] = cast_pack<DType::kE4M3>(patch[i], scale);
  } else {
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) codes[i] = cast_pack<DType::kE5M2>(patch[i], scale);
  }
  if (sink.rowwise != nullptr && place.columns > 0 && place.row < round_up(args.rows, kQuantizedPadding)) {
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i) {
      uint8_t* to = sink.rowwise + (place.row + i) * round_up(sink.columns, kQuantizedPadding) + column;
      if (place.whole) {
        *reinterpret_cast<uint2*>(to) = codes[i];
      } else {
        store_codes(to, codes[i], place.columns);
      }
    }
  }
  if (sink.columnwise != nullptr) stage_codes(codes, pass, stage);
}

__device__ __forceinline__ void flush_tile(const ProduceArgs& args, const Sink& sink, int64_t offset, int64_t row,
                                           int64_t column, const Stage& stage, const Sums& sums) {
  const int64_t padded_rows = round_up(args.rows, kQuantizedPadding);
  const unsigned chunk = threadIdx.x % kChunks;
  if (sink.columnwise != nullptr && row + chunk * 16 < padded_rows) {
#pragma unroll
    for (int step = 0; step < kTile; step += kThreads / kChunks) {
      const unsigned c = step + threadIdx.x / kChunks;
      uint8_t* to = sink.columnwise + (offset + column + c) * padded_rows + row + chunk * 16;
      if (column + c < args.columns) *reinterpret_cast<uint4*>(to) = stage.codes[c][chunk ^ (c / kPack % 8)];
    }
  }
  if (sink.tile_sums != nullptr && threadIdx.x < kTile && column + threadIdx.x < args.columns) {
    float sum = 0;
#pragma unroll
    for (const auto& partial : sums.rows) sum += partial[threadIdx.x];
    sink.tile_sums[row / kTile * sink.columns + offset + column + threadIdx.x] = sum;
  }
}

// A whole warp calls this. `seen` are earlier notes, which spare most warps the atomics.
__device__ __forceinline__ void note_scale(uint32_t* notes, uint2 seen, float scale) {
  const uint32_t bits = to_bits(scale);
  if (__shfl_sync(kFullWarp, bits, 0) == bits && threadIdx.x % 32 != 0) return;
  if (bits > seen.x) atomicMax(notes, bits);
  if (~bits > seen.y) atomicMax(notes + 1, ~bits);
}

struct Tiling {
  unsigned tiles, across;
  bool whole;
  bool staged;  // whether any sink needs shared memory
  bool may_be_done;
};

template <class Make, class T>
constexpr int kResidentBlocks = sizeof(T) == 4 ? 1 : (kHoldsPatches<Make> ? 2 : 4);

template <class Make, class T>
__global__ void __launch_bounds__(kThreads, kResidentBlocks<Make, T>)
    produce_kernel(const __grid_constant__ ProduceArgs args, const Tiling tiling) {
  wait_for_previous_kernel();
  if (args.measure || args.guess.notes != nullptr) allow_next_kernel();  // which is the second pass
  allow_thin_gemm(args.rows);
  constexpr bool kCopies = std::is_same_v<Make, CopyProducer>;
  if (kCopies && args.gate.is_shut()) return;
  if (args.measure && args.sinks[0].source.is_known()) return;
  extern __shared__ Stage stages[];
  Sums* sums = reinterpret_cast<Sums*>(stages + Make::kParts);
  constexpr int kSinks = Make::kParts > Make::kMainParts ? 2 : 1;
  float scales[kSinks];
#pragma unroll
  for (int index = 0; index < kSinks; ++index) {
    const Sink& sink = args.sinks[index];
    scales[index] = sink.source.get();
    if (blockIdx.x == 0 && threadIdx.x == 0) sink.publish(scales[index]);
  }
  if (kCopies && args.guess.kept != nullptr && blockIdx.x == 0 && threadIdx.x == 0) *args.guess.kept = scales[0];
  if (kCopies && args.guess.was(scales[0]) && args.sinks[0].plain == nullptr && args.sinks[0].tile_sums == nullptr)
    return;
  float* const amax_target = args.sinks[0].amax;
  if (tiling.may_be_done && args.sinks[0].source.is_known()) {
    if (blockIdx.x > 0 || threadIdx.x > 0 || amax_target == nullptr) return;
    atomicMax(reinterpret_cast<unsigned*>(amax_target), to_bits(*args.sinks[0].source.measured));
    return;
  }
  const float amax_seen = peek(amax_target);
  uint32_t* const notes = kCopies ? args.guess.notes : nullptr;
  const uint2 notes_seen = notes != nullptr ? __ldcg(reinterpret_cast<const uint2*>(notes)) : uint2{};
  Amax<T> amax;

  for (unsigned step = blockIdx.x; step < tiling.tiles; step += gridDim.x) {
    // The passes run in opposite directions, so each starts on what its predecessor left in the L2 cache.
    const unsigned tile = args.measure ? step : tiling.tiles - 1 - step;
    const int64_t row = int64_t{tile / tiling.across} * kTile, column = int64_t{tile % tiling.across} * kTile;
#pragma unroll 1
    for (int pass = 0; pass < kTile / kPassRows; ++pass) {
      const Place place = Place::of(args, row + pass * kPassRows + threadIdx.x / 16 * kPatchRows,
                                    column + threadIdx.x % 16 * kPack, tiling.whole);
      Patch<T> parts[Make::kParts];
      Make::template compute<T>(args, place, parts);
#pragma unroll
      for (int part = 0; part < Make::kParts; ++part) {
        const bool main = part < Make::kMainParts;
        const Sink& sink = args.sinks[main ? 0 : 1];
        zero_outside(place, parts[part]);
        if (main && amax_target != nullptr) {
#pragma unroll
          for (const Pack<T>& pack : parts[part]) amax.add(pack);
        }
        if (sink.tile_sums != nullptr) stage_sums(parts[part], pass, sums[part]);
        store_patch(args, sink, main ? part * args.columns : 0, scales[main ? 0 : kSinks - 1], place, parts[part], pass,
                    stages[part]);
      }
    }
    if (!tiling.staged) continue;
    __syncthreads();
#pragma unroll
    for (int part = 0; part < Make::kParts; ++part) {
      const bool main = part < Make::kMainParts;
      flush_tile(args, args.sinks[main ? 0 : 1], main ? part * args.columns : 0, row, column, stages[part], sums[part]);
    }
    if (step + gridDim.x < tiling.tiles) __syncthreads();
  }
  if (amax_target != nullptr) amax.fold_into(amax_target, amax_seen);
  if (notes != nullptr) note_scale(notes, notes_seen, scales[0]);
}

template <class Make, class Body>
void with_type_for(DType dtype, const Body& body) {
  if constexpr (std::is_base_of_v<AttentionGradientProducer, Make>) {
    dtype == DType::kFloat16 ? body.template operator()<__half>() : body.template operator()<__nv_bfloat16>();
  } else {
    with_float_type(dtype, body);
  }
}

template <class Make>
void launch_produce(Cuda cuda, const ProduceArgs& args) {
  const int64_t across = ceil_div(args.columns, kTile), tiles = ceil_div(args.rows, kTile) * across;
  const bool whole = has_whole_packs(args);
  const auto& [first, second] = args.sinks;
  const bool summed = first.tile_sums != nullptr;
  const bool staged = summed || first.columnwise != nullptr || second.columnwise != nullptr;
  const bool may_be_done = args.cast_early && !staged && first.plain == nullptr;
  const size_t shared_bytes =
      (staged ? Make::kParts * sizeof(Stage) : 0) + (summed ? Make::kMainParts * sizeof(Sums) : 0);
  with_type_for<Make>(args.dtype, [&]<class T>() {
    // Such a pass often has nothing to do, which a grid that the device holds at once finds out soonest.
    const bool often_idle = args.measure || may_be_done || args.guess.noted != nullptr;
    const int64_t blocks = often_idle ? lesser<int64_t>(tiles, cuda.multiprocessors * kResidentBlocks<Make, T>) : tiles;
    // An empty matrix still gets its scale.
    const Launch shape{blocks_for(greater<int64_t>(blocks, 1)), kThreads, shared_bytes};
    const Tiling tiling{blocks_for(tiles), blocks_for(across), whole, staged, may_be_done};
    // An early start closes a gap on the device, and costs the host time, which only a large matrix has to spare.
    if (tiles >= 4 * cuda.multiprocessors)
      return launch_early(cuda, "produce", produce_kernel<Make, T>, shape, args, tiling);
    launch(cuda, "produce", produce_kernel<Make, T>, shape, args, tiling);
  });
}

template <bool kBackward>
void launch_activation(Cuda cuda, const ProduceArgs& args) {
  if (args.activation.gated) return launch_produce<ActivationProducer<true, kBackward>>(cuda, args);
  launch_produce<ActivationProducer<false, kBackward>>(cuda, args);
}

}  // namespace

void run(Cuda cuda, const ProduceArgs& args) {
  switch (args.producer) {
    case Producer::kCopy:
      return launch_produce<CopyProducer>(cuda, args);
    case Producer::kCombine:
      return launch_produce<CombineProducer>(cuda, args);
    case Producer::kNorm:
      return launch_produce<NormProducer>(cuda, args);
    case Producer::kActivation:
      return launch_activation<false>(cuda, args);
    case Producer::kActivationGradient:
      return launch_activation<true>(cuda, args);
    case Producer::kAttentionGradient:
      if (FarAttentionGradientProducer::is_needed(args.attention))
        return launch_produce<FarAttentionGradientProducer>(cuda, args);
      return launch_produce<AttentionGradientProducer>(cuda, args);
  }
}

}  // namespace octavo
