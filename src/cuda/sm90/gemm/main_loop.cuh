// The Hopper GEMM: sums = a * b^T, in tiles of 128 rows by one or two halves of 128 columns.
//
// Blocks are persistent. A scheduler hands each its tiles, and an epilogue stores their sums. One warpgroup loads: a
// thread of its first warp copies 128 bytes of the summed axis at a time into a ring of stages, and a thread of its
// second copies the block scales. Two warpgroups multiply, 64 rows each. The blocks of a cluster take tiles with the
// same columns, and each loads a share of b for all.
//
// The tensor cores keep only about 14 bits of an FP8 sum. With promotion they sum one stage at a time, and the threads
// scale that and add it up in FP32; one warpgroup does so while the other multiplies.
#pragma once

#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/tensor_map.h"

namespace octavo::sm90 {

inline constexpr int kTile = 128;     // rows of a tile, and columns of a half
inline constexpr int kLine = 128;     // bytes of the summed axis in a stage
inline constexpr int kSlabRows = 64;  // of one copy
inline constexpr int kSlabBytes = kSlabRows * kLine;
inline constexpr int kMultiplyingWarps = 8, kThreads = 384;
inline constexpr int kChunkBytes = 16 * kLine;  // a warp's unit of output

enum class Promotion : uint8_t {
  kNone,
  kPlain,    // no block scales
  kSquares,  // b has one block scale for each half
  kColumns,  // b has one for each column
};

template <DType kA, DType kB, Promotion kHow, int kHalvesOfTile, int kBlocksOfCluster = 2, bool kOuterA = false,
          bool kOuterB = false, int kStagesOfRing = kHalvesOfTile == 1 ? 6 : 4>
struct Config {
  using Types = Operands<kA, kB, kOuterA, kOuterB>;
  static constexpr Promotion kPromotion = kHow;
  static constexpr int kHalves = kHalvesOfTile, kCluster = kBlocksOfCluster;
  static constexpr bool kTransposedA = kOuterA, kTransposedB = kOuterB;  // stored with the summed axis outermost
  static constexpr bool kScaled = kHow >= Promotion::kSquares;
  static constexpr int kDepth = is_fp8(kA) ? kLine : kLine / 2;  // values of the summed axis in a stage
  static constexpr int kStages = kStagesOfRing;
  static constexpr int kStageBytes = (1 + kHalves) * kTile * kLine;
  static constexpr int kScales = kScaled ? kTile + (kHow == Promotion::kSquares ? 8 : kHalves * kTile) : 4;
  // What is left of the 227 KiB goes to the epilogue, as chunks for each warp.
  static constexpr int kChunks =
      (227 * 1024 - kStages * (kStageBytes + 4 * kScales + 16)) / (kMultiplyingWarps * kChunkBytes);

  struct Shared {
    uint8_t stages[kStages][kStageBytes];  // a's slabs, then b's
    uint8_t chunks[kMultiplyingWarps][kChunks][kChunkBytes];
    float scales[kStages][kScales];  // a's, then b's
    uint64_t full[kStages], empty[kStages];
  };
};

// What a scheduler gives. The tiles of a cluster may differ only in a's fields.
struct Tile {
  int a_row, b_rows[2];  // where each operand's rows start; a half of b need not follow the other
  int a_matrix, b_matrix;
  int start, stages;  // the first value of the summed axis, and how many stages follow, at least one
  bool apart;         // the cluster's tiles differ in b's fields too, so each block loads all of its own
};

// The scale of a row's block is at block * stride + row within its matrix, and a square's at row / 128 * stride +
// block. They are copied 16 bytes at a time, so both strides, `rows` and the rows where tiles start must be multiples
// of 4.
struct BlockScales {
  const float* data;
  int64_t matrix_stride, stride;
  int rows;
};

// A Scheduler has `bool find(unsigned index, unsigned rank, Tile&) const`: the tile of a cluster's block, or false for
// this and every later index. An Epilogue has `template <class C> void store(const Tile&, unsigned index,
// Sums<C>&, Chunks<C>&) const`, which each multiplying warp calls. If either leaves early by a condition that
// is not uniform(), the main loop loses its uniform registers and a tenth of its speed.
template <class Scheduler, class Epilogue>
struct Arguments {
  CUtensorMap a, b;  // with boxes of one slab
  Epilogue epilogue;
  Scheduler scheduler;
  BlockScales a_scales, b_scales;
};

// A thread's sums. Number 4i + 2r + c of a half is at row own_row() + 8r and column 8i + own_column() + c.
template <class C>
using Sums = float[C::kHalves * 64];

__device__ __forceinline__ int warp_row() { return static_cast<int>(threadIdx.x / 32 * 16); }
__device__ __forceinline__ int own_row() { return warp_row() + static_cast<int>(threadIdx.x % 32 / 4); }
__device__ __forceinline__ int own_column() { return static_cast<int>(threadIdx.x % 4 * 2); }

// A warp's ring of buffers, each of 16 lines of 128 swizzled bytes.
template <class C>
class Chunks {
 public:
  explicit __device__ Chunks(uint8_t* first) : first_(first) {}

  // Where a line's 16-byte piece is in a chunk.
  static __device__ __forceinline__ unsigned offset(unsigned line, unsigned piece) {
    return line * kLine + (piece ^ line % 8) * 16;
  }

  // The next chunk, once the copy engine has read it. Follow each call with one of send() or skip().
  __device__ __forceinline__ uint8_t* take() {
    wait_stores<C::kChunks - 1>();
    __syncwarp();
    next_ = next_ + 1 == C::kChunks ? 0 : next_ + 1;
    return first_ + next_ * kChunkBytes;
  }

  template <class... Hint>
  __device__ __forceinline__ void send(const CUtensorMap& map, int3 at, Hint... hint) const {
    fence_copy_engine();
    __syncwarp();
    if (threadIdx.x % 32 == 0) store_box(map, at, shared_address(first_ + next_ * kChunkBytes), hint...);
    commit_stores();
  }

  __device__ __forceinline__ void skip() const { commit_stores(); }

 private:
  uint8_t* first_;
  unsigned next_ = 0;
};

// A place in the ring of stages.
template <class C>
struct Cursor {
  unsigned stage = 0, parity = 0;

  __device__ __forceinline__ void advance() {
    if (++stage == C::kStages) stage = 0, parity ^= 1U;
  }
};

template <class C, class Scheduler, class Visit>
__device__ __forceinline__ void for_each_tile(const Scheduler& scheduler, const Visit& visit) {
  Tile tile;
  for (unsigned index = blockIdx.x / C::kCluster; scheduler.find(index, blockIdx.x % C::kCluster, tile);
       index += gridDim.x / C::kCluster) {
    visit(tile, index);
  }
}

template <class C, class Args>
__device__ __forceinline__ void load_operands(const Args& args, typename C::Shared& shared) {
  constexpr int kOwnSlabs = 2 * C::kHalves / C::kCluster;
  Cursor<C> cursor;
  for_each_tile<C>(args.scheduler, [&](const Tile& tile, unsigned) {
#pragma unroll 1
    for (int k = tile.start; k < tile.start + tile.stages * C::kDepth; k += C::kDepth, cursor.advance()) {
      const uint32_t full = shared_address(&shared.full[cursor.stage]);
      const uint32_t stage = shared_address(shared.stages[cursor.stage]);
      auto corner = [&](bool transposed, int row, int matrix) {
        return transposed ? int3{row, k, matrix} : int3{k, row, matrix};
      };
      wait_barrier(shared_address(&shared.empty[cursor.stage]), cursor.parity ^ 1U);
      arrive_expecting(full, C::kStageBytes);
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        const int3 at = corner(C::kTransposedA, tile.a_row + slab * kSlabRows, tile.a_matrix);
        load_box<1>(stage + slab * kSlabBytes, args.a, at, full);
      }
      if (tile.apart) {
#pragma unroll
        for (int slab = 0; slab < 2 * C::kHalves; ++slab) {
          const int3 at = corner(C::kTransposedB, tile.b_rows[slab / 2] + slab % 2 * kSlabRows, tile.b_matrix);
          load_box<1>(stage + (2 + slab) * kSlabBytes, args.b, at, full);
        }
        continue;
      }
#pragma unroll
      for (int own = 0; own < kOwnSlabs; ++own) {
        const int slab = static_cast<int>(blockIdx.x % C::kCluster) * kOwnSlabs + own;
        const int row = (slab < 2 ? tile.b_rows[0] : tile.b_rows[1]) + slab % 2 * kSlabRows;
        load_box<C::kCluster>(stage + (2 + slab) * kSlabBytes, args.b, corner(C::kTransposedB, row, tile.b_matrix),
                              full);
      }
    }
  });
  // The block must outlive the arrivals from its neighbour.
  for (int stage = 0; stage < C::kStages; ++stage, cursor.advance()) {
    wait_barrier(shared_address(&shared.empty[cursor.stage]), cursor.parity ^ 1U);
  }
}

// Scales past the last row are not copied. What the stage holds there reaches no sum that is stored.
template <class C, class Args>
__device__ __forceinline__ void load_scales(const Args& args, typename C::Shared& shared) {
  constexpr bool kSquares = C::kPromotion == Promotion::kSquares;
  Cursor<C> cursor;
  for_each_tile<C>(args.scheduler, [&](const Tile& tile, unsigned) {
    const float* from[1 + C::kHalves];
    uint32_t bytes[1 + C::kHalves], total = 0;
#pragma unroll
    for (int i = 0; i <= C::kHalves; ++i) {
      const BlockScales& scales = i == 0 ? args.a_scales : args.b_scales;
      const int row = i == 0 ? tile.a_row : tile.b_rows[i - 1];
      from[i] = scales.data + (i == 0 ? tile.a_matrix : tile.b_matrix) * scales.matrix_stride +
                (kSquares && i > 0 ? row / kTile * scales.stride : row);
      total += bytes[i] = 4 * max(min(scales.rows - row, kSquares && i > 0 ? 4 : kTile), 0);
    }
#pragma unroll 1
    for (int block = tile.start / kLine; block < tile.start / kLine + tile.stages; ++block, cursor.advance()) {
      const uint32_t full = shared_address(&shared.full[cursor.stage]);
      wait_barrier(shared_address(&shared.empty[cursor.stage]), cursor.parity ^ 1U);
      arrive_expecting(full, total);
#pragma unroll
      for (int i = 0; i <= C::kHalves; ++i) {
        const bool square = kSquares && i > 0;
        const int64_t offset = square ? block & ~3 : block * (i == 0 ? args.a_scales : args.b_scales).stride;
        const float* to = &shared.scales[cursor.stage][square ? kTile + 4 * (i - 1) : i * kTile];
        if (bytes[i] > 0) load_bytes(shared_address(to), from[i] + offset, bytes[i], full);
      }
    }
  });
}

// Whatever comes between the end of a warpgroup's products and the start of its next ones leaves the tensor cores idle.
// So addresses stay in registers, and the next stage is waited for and its scales are read while products run.
template <class C>
class Multiplier {
 public:
  explicit __device__ Multiplier(typename C::Shared& shared)
      : slabs_(uniform(describe_slabs(shared_address(shared.stages)))),
        own_slab_(uniform(threadIdx.x / 128) * (kSlabBytes / 16)),
        full_(uniform(shared_address(shared.full))),
        neighbour_(uniform(address_in(shared_address(shared.empty), (blockIdx.x + 1) % C::kCluster))),
        row_scales_(opaque(shared_address(&shared.scales[0][own_row()]))),
        column_scales_(opaque(shared_address(&shared.scales[0][kTile + (kColumns ? own_column() : 0)]))),
        leads_(opaque(threadIdx.x % 32 == 0) != 0) {}

  __device__ __forceinline__ void sum(const Tile& tile, Sums<C>& sums) {
    if constexpr (C::kPromotion == Promotion::kNone) {
      sum_directly(tile.stages, sums);
    } else {
      sum_with_promotion(tile.start / kLine, tile.start / kLine + tile.stages, sums);
    }
  }

 private:
  static constexpr bool kColumns = C::kPromotion == Promotion::kColumns;

  // What is read of a stage as soon as it is full.
  struct Opened {
    uint32_t stage, slabs;
    float rows[2], squares[2];
  };

  __device__ __forceinline__ Opened open(int block) {
    wait_barrier(full_ + 8 * cursor_.stage, cursor_.parity);
    Opened opened{cursor_.stage, uniform(slabs_ + cursor_.stage * (C::kStageBytes / 16))};
    if constexpr (C::kScaled) {
      const uint32_t stage = 4 * C::kScales * cursor_.stage;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        opened.rows[i] = load_shared(row_scales_ + stage + 32 * i);
        if (!kColumns && i < C::kHalves)
          opened.squares[i] = load_shared(column_scales_ + stage + 4 * (4 * i + (block & 3)));
      }
    }
    cursor_.advance();
    return opened;
  }

  // Starts a stage's products, with b's rows from a half on.
  template <int kCount>
  __device__ __forceinline__ void start(float (&sums)[kCount], uint32_t slabs, int half, bool add) const {
    constexpr int kStepA = C::kTransposedA ? 16 * kLine / 16 : 2, kStepB = C::kTransposedB ? 16 * kLine / 16 : 2;
    const uint32_t a = slabs + own_slab_, b = slabs + (2 + 2 * half) * (kSlabBytes / 16);
    pin(sums);
    begin_products();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      multiply<typename C::Types>(sums, a + step * kStepA, b + step * kStepB, add || step > 0);
    }
    commit_products();
  }

  // Each lane that has read scales arrives itself, since racecheck does not see the order that a warp's barrier gives.
  __device__ __forceinline__ void release(unsigned stage) const {
    __syncwarp();
    if (C::kScaled || leads_) arrive_here(full_ + 8 * (C::kStages + stage));
    if (C::kCluster == 2 && leads_) arrive(neighbour_ + 8 * stage);
  }

  __device__ __forceinline__ void sum_directly(int stages, Sums<C>& sums) {
    unsigned previous = 0;
    for (int step = 0; step < stages; ++step) {
      const Opened opened = open(0);
      start(sums, opened.slabs, 0, step > 0);
      wait_products<1>();
      if (step > 0) release(previous);
      previous = opened.stage;
    }
    wait_products<0>();
    pin(sums);
    release(previous);
  }

  // The scales of a thread's columns in one half. As many as the registers hold are read at once, and the rest as those
  // are used up.
  class Columns {
   public:
    __device__ __forceinline__ Columns(uint32_t stage, int half) : address_(stage + 4 * half * kTile) {
#pragma unroll
      for (int pair = 0; kColumns && pair < kEarly; ++pair) read(pair);
    }

    // That of sum number i, for each i in turn.
    __device__ __forceinline__ float take(int i) {
      if (i % 4 == 0 && i / 4 + kEarly < kPairs) read(i / 4 + kEarly);
      return i % 2 == 0 ? pairs_[i / 4].x : pairs_[i / 4].y;
    }

   private:
    static constexpr int kPairs = 16, kEarly = 6;

    __device__ __forceinline__ void read(int pair) { pairs_[pair] = load_shared_pair(address_ + 32 * pair); }

    uint32_t address_;
    float2 pairs_[kPairs];
  };

  // Adds the products of a half, which have ended, to the sums. With `last` their stage is given back.
  __device__ __forceinline__ void promote(float (&part)[64], const Opened& opened, int half, Columns& columns,
                                          bool last, float* sums) const {
    pin(part);
    if (last && !kColumns) release(opened.stage);
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      if constexpr (kColumns) {
        sums[i] = fmaf(part[i] * columns.take(i), opened.rows[i / 2 % 2], sums[i]);
      } else {
        sums[i] = fmaf(part[i], C::kScaled ? opened.rows[i / 2 % 2] * opened.squares[half] : 1.0F, sums[i]);
      }
    }
    if (last && kColumns) release(opened.stage);
  }

  __device__ __forceinline__ Columns columns_of(const Opened& opened, int half) const {
    return {column_scales_ + 4 * C::kScales * opened.stage, half};
  }

  __device__ __forceinline__ void sum_with_promotion(int block, int end, Sums<C>& sums) {
#pragma unroll
    for (float& sum : sums) sum = 0;
    Opened next = open(block);
    // A narrow tile has registers for the products of two stages, so it promotes one while the other runs.
#pragma unroll 1
    while (C::kHalves == 1 && block + 2 <= end) {
      float parts[2][64];
      const Opened first = next;
      start(parts[0], first.slabs, 0, false);
      Columns early = columns_of(first, 0);
      const Opened second = open(block + 1);
      start(parts[1], second.slabs, 0, false);
      wait_products<1>();
      promote(parts[0], first, 0, early, true, sums);
      pin(sums);
      Columns late = columns_of(second, 0);
      if ((block += 2) < end) next = open(block);
      wait_products<0>();
      promote(parts[1], second, 0, late, true, sums);
    }
#pragma unroll 1
    while (block < end) {
      const Opened now = next;
#pragma unroll
      for (int half = 0; half < C::kHalves; ++half) {
        const bool last = half + 1 == C::kHalves;
        float part[64];
        start(part, now.slabs, half, false);
        Columns columns = columns_of(now, half);
        if (last && ++block < end) next = open(block);
        wait_products<0>();
        promote(part, now, half, columns, last, sums + 64 * half);
      }
    }
  }

  const uint32_t slabs_, own_slab_, full_, neighbour_, row_scales_, column_scales_;
  const bool leads_;
  Cursor<C> cursor_;
};

template <class C, class Scheduler, class Epilogue>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments<Scheduler, Epilogue> args) {
#if OCTAVO_SM90A
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename C::Shared*>(memory);
  if (threadIdx.x < C::kStages) {
    init_barrier(shared_address(&shared.full[threadIdx.x]), C::kScaled ? 2 : 1);
    init_barrier(shared_address(&shared.empty[threadIdx.x]), kMultiplyingWarps * (C::kCluster + (C::kScaled ? 31 : 0)));
  }
  publish_barriers();

  const unsigned warp = uniform(threadIdx.x / 32);
  if (warp >= kMultiplyingWarps) {
    shrink_registers<40>();
    if (threadIdx.x == kMultiplyingWarps * 32) load_operands<C>(args, shared);
    if constexpr (C::kScaled) {
      if (threadIdx.x == (kMultiplyingWarps + 1) * 32) load_scales<C>(args, shared);
    }
  } else {
    grow_registers<232>();
    Multiplier<C> multiplier(shared);
    Chunks<C> chunks(shared.chunks[warp][0]);
    for_each_tile<C>(args.scheduler, [&](const Tile& tile, unsigned index) {
      Sums<C> sums;
      multiplier.sum(tile, sums);
      args.epilogue.template store<C>(tile, index, sums, chunks);
    });
    wait_stores<0>();
  }
#endif
}

// `tiles` counts those of whole clusters, and may be an upper bound.
template <class C, class Scheduler, class Epilogue>
void launch_gemm(Cuda cuda, const Arguments<Scheduler, Epilogue>& args, int64_t tiles) {
  static_assert(C::kChunks >= 1);
  launch_clusters(cuda, reinterpret_cast<const void*>(gemm_kernel<C, Scheduler, Epilogue>), &args, tiles, C::kCluster,
                  kThreads, sizeof(typename C::Shared));
}

}  // namespace octavo::sm90
