// The shapes of the Hopper GEMM, and what its main loop, tile schedulers and epilogues pass to each other.
#pragma once

#include "cuda/sm90/arch/wgmma.cuh"
#include "cuda/sm90/gemm/tile_queue.cuh"

namespace octavo::sm90 {

inline constexpr int kTile = 128;      // rows of a tile, and columns of each of its one or two halves
inline constexpr int kRowBytes = 128;  // of a row in shared memory, which is the span of the swizzle
inline constexpr int kBoxRows = 64;    // of a TMA load, unless the Config has taller ones
inline constexpr int kBoxBytes = kBoxRows * kRowBytes;
inline constexpr int kConsumerWarps = 8, kThreads = 384;
inline constexpr int kStoreBufferBytes = kWarpRows * kRowBytes;

// FP8 tensor cores keep only about 14 bits of a sum. With promotion they sum one K block at a time, and the threads
// scale those partial sums and add them to their FP32 accumulators.
enum class Promotion : uint8_t {
  kNone,
  kPlain,    // no block scales
  kSquares,  // a has a block scale for each row, and b one for each half of the tile
  kColumns,  // likewise, but b has one for each column
};

// Departures from the usual kernel, which has K-major operands, tiles of 128 x 256, clusters of two and four stages.
using Variant = unsigned;
inline constexpr Variant kUsual = 0;
inline constexpr Variant kTransposeA = 1, kTransposeB = 2;  // the operand is stored with K outermost
inline constexpr Variant kNarrow = 4;                       // tiles of 128 x 128, and six stages
inline constexpr Variant kNoCluster = 8;
inline constexpr Variant kThreeStages = 16;  // which leaves store buffers for a whole tile

constexpr Variant transposing(bool a, bool b) { return (a ? kTransposeA : kUsual) | (b ? kTransposeB : kUsual); }

// A load is at least 16 bytes, so a square's scale comes with those of three more K blocks. These outlive their stage,
// and have a ring of their own. It needs no mbarriers, since each stage starts at most one slot.
struct SquareRing {
  static constexpr unsigned kSlots = 8, kBlocksOfSlot = 4;
  float scales[kSlots][2][kBlocksOfSlot];  // for each half

  static __device__ __forceinline__ bool starts_slot(int k_block, bool starts_tile) {
    return starts_tile || k_block % kBlocksOfSlot == 0;
  }
};

template <DType kA, DType kB, Promotion kHow, Variant kVariant = kUsual>
struct Config {
  static constexpr Promotion kPromotion = kHow;
  static constexpr bool kIsFp8 = is_fp8(kA), kBlockScaled = kHow >= Promotion::kSquares;
  static constexpr bool kTransposedA = (kVariant & kTransposeA) != 0, kTransposedB = (kVariant & kTransposeB) != 0;
  using Types = WgmmaTypes<kA, kB, kTransposedA, kTransposedB>;

  static constexpr int kHalves = (kVariant & kNarrow) != 0 ? 1 : 2;
  static constexpr int kCluster = (kVariant & kNoCluster) != 0 ? 1 : 2;
  static constexpr int kBlockK = is_fp8(kA) ? kRowBytes : kRowBytes / 2;  // values of K in a stage
  static constexpr int kStages = (kVariant & kThreeStages) != 0 ? 3 : (kHalves == 1 ? 6 : 4);
  static constexpr int kStageBytes = (1 + kHalves) * kTile * kRowBytes;
  // A producer that also loads scales is ahead with fewer, taller boxes. Each block of a cluster needs one of b's.
  static constexpr int kBoxRowsOfA = kBlockScaled ? kTile : kBoxRows;
  static constexpr int kBoxRowsOfB = kBlockScaled && kHalves >= kCluster ? kTile : kBoxRows;
  static constexpr int kScalesOfB = kHow == Promotion::kColumns ? kHalves * kTile : 0;
  static constexpr int kScales = kBlockScaled ? kTile + kScalesOfB : 4;
  // What the pipeline leaves of the 227 KiB of shared memory goes to the epilogue, as buffers for each warp.
  static constexpr int kPipelineBytes =
      kStages * (kStageBytes + kScales * sizeof(float) + 2 * sizeof(uint64_t)) + sizeof(SquareRing) + sizeof(TileQueue);
  static constexpr int kStoreBuffers = (227 * 1024 - kPipelineBytes) / (kConsumerWarps * kStoreBufferBytes);

  struct SharedStorage {
    uint8_t stages[kStages][kStageBytes];  // a's boxes, then b's
    uint8_t store_buffers[kConsumerWarps][kStoreBuffers][kStoreBufferBytes];
    float scales[kStages][kScales];  // a's, then b's
    SquareRing squares;
    uint64_t full[kStages], empty[kStages];
    TileQueue queue;
  };
  static_assert(kStages < TileQueue::kSlots && kStages < SquareRing::kSlots);
};

// What a tile scheduler gives. With multicast, the tiles of a cluster may differ only in a's fields.
struct Tile {
  int a_row, b_rows[2];  // where each operand's rows start; a half of b need not follow the other
  int a_matrix, b_matrix;
  int k_start, k_blocks;  // the first value of K, and how many K blocks follow, at least one
  bool no_multicast;      // the cluster's tiles differ in b's fields too, so each block loads all of its own
};

// A consumer thread's share of a tile, in wgmma's layout.
template <class C>
using Accumulators = float[C::kHalves * 64];

__device__ __forceinline__ int warp_row() { return static_cast<int>(threadIdx.x / 32 * kWarpRows); }
__device__ __forceinline__ int thread_row() { return warp_row() + row_in_warp(); }

}  // namespace octavo::sm90
