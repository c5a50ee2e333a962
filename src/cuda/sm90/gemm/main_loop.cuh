// The Hopper GEMM: accumulators = a * b^T, in tiles of 128 rows by one or two halves of 128 columns.
//
// The kernel is persistent and warp-specialized. Clusters claim tiles from a counter, a tile scheduler says where each
// lies, and an epilogue stores its accumulators. In the producer warpgroup one thread fills a pipeline by TMA, with a K
// block of 128 bytes and its block scales in each stage. A second thread for the scales was measured to be slower. Two
// consumer warpgroups run wgmma, on 64 rows each; while one promotes its partial sums, the other keeps the tensor cores
// busy. The blocks of a cluster take tiles with the same columns, and each multicasts a share of b to all.
#pragma once

#include "cuda/sm90/arch/pipeline.cuh"
#include "cuda/sm90/arch/tensor_map.h"
#include "cuda/sm90/gemm/block_scales.cuh"
#include "cuda/sm90/gemm/store_pipeline.cuh"

namespace octavo::sm90 {

// A TileScheduler gives the tile of a cluster's block, or false for this and every later index:
//   bool get_tile(unsigned index, unsigned rank, Tile&) const
// Each consumer warp calls the Epilogue:
//   template <class C> void store(const Tile&, unsigned index, Accumulators<C>&, StorePipeline<C>&) const
// If either returns early on a condition that is not warp_uniform(), the main loop loses its uniform registers and a
// tenth of its speed. An Epilogue may also have these:
//   bool is_needless() const   whether to compute no tile at all
//   State prepare() const      called once by each consumer, for a last argument of store()
// The producer warpgroup's other three warps call the SideJob, with true in one warp of the grid:
//   void run(bool is_first) const
struct NoSideJob {
  __device__ __forceinline__ void run(bool) const {}
};

template <class TileScheduler, class Epilogue, class SideJob = NoSideJob>
struct Arguments {
  CUtensorMap a, b;  // with the Config's boxes
  Epilogue epilogue;
  TileScheduler scheduler;
  BlockScales a_scales, b_scales;
  uint32_t* tile_counter;  // two zeros, for the tiles claimed and the clusters finished
  SideJob side_job;
};

inline constexpr unsigned kNoTile = 1U << 31U;  // an index past every scheduler's last

// index_of(turn) gives the index of the cluster's tile in that turn.
template <class C, class TileScheduler, class IndexOf, class Visit>
__device__ __forceinline__ void for_each_tile(const TileScheduler& scheduler, const IndexOf& index_of,
                                              const Visit& visit) {
  for (unsigned turn = 0;; ++turn) {
    Tile tile;
    const unsigned index = index_of(turn);
    if (!scheduler.get_tile(index, blockIdx.x % C::kCluster, tile)) return;
    visit(tile, index);
  }
}

// The producer. That of a cluster's first block also claims the tiles, of which it has the first already. It
// claims each while the consumers still work through the last stages of the one before.
template <class C, class Args>
__device__ __forceinline__ void load_operands(const Args& args, typename C::SharedStorage& shared,
                                              unsigned first_index) {
  constexpr int kRowsOfB = C::kHalves * kTile, kOwnRows = kRowsOfB / C::kCluster;
  unsigned square_slot = 0;
  PipelineState<C::kStages> write;
  auto index_of = [&](unsigned turn) {
    if (blockIdx.x % C::kCluster != 0) return shared.queue.read(turn);
    const unsigned index = turn == 0 ? first_index : atomicAdd(args.tile_counter, 1);
    shared.queue.template publish<C::kCluster>(turn, index);
    return index;
  };
  for_each_tile<C>(args.scheduler, index_of, [&](const Tile& tile, unsigned) {
    ScaleLoads<C> scales(args.a_scales, args.b_scales, tile);
#pragma unroll 1
    for (int k = tile.k_start; k < tile.k_start + tile.k_blocks * C::kBlockK; k += C::kBlockK, write.advance()) {
      const uint32_t full = shared_address(&shared.full[write.stage]);
      const uint32_t of_a = shared_address(shared.stages[write.stage]), of_b = of_a + kTile * kRowBytes;
      auto coordinates = [&](bool transposed, int row, int matrix) {
        return transposed ? int3{row, k, matrix} : int3{k, row, matrix};
      };
      auto box_of_b = [&](unsigned row) {
        const int first = (row < kTile ? tile.b_rows[0] : tile.b_rows[1]) + static_cast<int>(row % kTile);
        return coordinates(C::kTransposedB, first, tile.b_matrix);
      };
      const bool starts_slot = SquareRing::starts_slot(static_cast<unsigned>(k) / kRowBytes, k == tile.k_start);
      mbarrier_wait(shared_address(&shared.empty[write.stage]), write.phase ^ 1U);
      mbarrier_arrive_expect_tx(full, C::kStageBytes + scales.bytes(starts_slot));
#pragma unroll
      for (int row = 0; row < kTile; row += C::kBoxRowsOfA) {
        tma_load(of_a + row * kRowBytes, args.a, coordinates(C::kTransposedA, tile.a_row + row, tile.a_matrix), full);
      }
      if (tile.no_multicast) {
#pragma unroll
        for (int row = 0; row < kRowsOfB; row += C::kBoxRowsOfB) {
          tma_load(of_b + row * kRowBytes, args.b, box_of_b(row), full);
        }
      } else {
#pragma unroll
        for (int own = 0; own < kOwnRows; own += C::kBoxRowsOfB) {
          const unsigned row = blockIdx.x % C::kCluster * kOwnRows + own;
          tma_load_multicast<C::kCluster>(of_b + row * kRowBytes, args.b, box_of_b(row), full);
        }
      }
      scales.start(shared, write.stage, starts_slot, square_slot);
    }
  });
  // The last cluster to finish leaves both counters at 0, so that the same step can run again.
  const unsigned last = gridDim.x / C::kCluster - 1;
  if (blockIdx.x % C::kCluster == 0 && atomicInc(args.tile_counter + 1, last) == last) *args.tile_counter = 0;
  // The producer's tail: the block must not exit while its neighbour may still arrive on its mbarriers.
  for (int stage = 0; stage < C::kStages; ++stage, write.advance()) {
    mbarrier_wait(shared_address(&shared.empty[write.stage]), write.phase ^ 1U);
  }
}

// A consumer warp. Whatever comes between the end of a warpgroup's wgmma and the start of its next one leaves the
// tensor cores idle. So addresses stay in registers, and the next stage is waited for and its scales are read while
// wgmma runs.
template <class C>
class Consumer {
 public:
  explicit __device__ Consumer(typename C::SharedStorage& shared)
      : first_descriptor_(warp_uniform(smem_descriptor(shared_address(shared.stages)))),
        own_box_(warp_uniform(threadIdx.x / 128) * (kBoxBytes / 16)),
        full_(warp_uniform(shared_address(shared.full))),
        other_empty_(kReleasesByLanes
                         ? keep_in_register(map_shared_rank(shared_address(shared.empty), threadIdx.x % C::kCluster))
                         : warp_uniform(map_shared_rank(shared_address(shared.empty), (blockIdx.x + 1) % C::kCluster))),
        a_scales_(keep_in_register(shared_address(&shared.scales[0][thread_row()]))),
        b_scales_(kColumns ? keep_in_register(shared_address(&shared.scales[0][kTile + thread_column()]))
                           : keep_per_lane(shared_address(shared.squares.scales))) {}

  __device__ __forceinline__ void accumulate(const Tile& tile, Accumulators<C>& accumulators) {
    if constexpr (C::kPromotion == Promotion::kNone) {
      accumulate_in_place(tile.k_blocks, accumulators);
    } else {
      accumulate_with_promotion(tile.k_start / kRowBytes, tile.k_start / kRowBytes + tile.k_blocks, accumulators);
    }
  }

 private:
  static constexpr bool kColumns = C::kPromotion == Promotion::kColumns;
  // Lane i arrives in block i, with one instruction for all. That takes a register, and gains only in this loop.
  static constexpr bool kReleasesByLanes = C::kPromotion == Promotion::kSquares && kArrivingLanes == 1;
  static constexpr int kBarrierBytes = 8, kScaleBytes = 4 * C::kScales;
  using Columns = ColumnScales<kColumns>;

  // What is read of a stage as soon as it is full.
  struct FullStage {
    uint32_t index, descriptor;
    float row_scales[2], square_scales[2];
  };

  __device__ __forceinline__ FullStage wait_full(int k_block, bool starts_tile = false) {
    mbarrier_wait(full_ + kBarrierBytes * read_.stage, read_.phase);
    FullStage stage{read_.stage, warp_uniform(first_descriptor_ + read_.stage * (C::kStageBytes / 16))};
    if constexpr (C::kBlockScaled) {
      const uint32_t offset = kScaleBytes * read_.stage;
      if (SquareRing::starts_slot(k_block, starts_tile)) square_slot_ = (square_slot_ + 1) % SquareRing::kSlots;
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        stage.row_scales[i] = load_shared(a_scales_ + offset + 4 * (8 * i));
        if (!kColumns && i < C::kHalves) {
          constexpr unsigned kBlocks = SquareRing::kBlocksOfSlot;
          stage.square_scales[i] = load_shared(b_scales_ + 4 * ((2 * square_slot_ + i) * kBlocks + k_block % kBlocks));
        }
      }
    }
    read_.advance();
    return stage;
  }

  // Starts the four wgmma of a stage, with b's rows from `half` on.
  template <int kCount>
  __device__ __forceinline__ void issue_wgmma(float (&d)[kCount], uint32_t descriptor, int half,
                                              bool accumulate) const {
    // Each takes 32 bytes of K: the next bytes of a row, or in a transposed operand the next 16 rows.
    constexpr int kAlongRow = 32 / 16, kAcrossRows = 16 * kRowBytes / 16;
    constexpr int kStepA = C::kTransposedA ? kAcrossRows : kAlongRow;
    constexpr int kStepB = C::kTransposedB ? kAcrossRows : kAlongRow;
    const uint32_t a = descriptor + own_box_, b = descriptor + (2 + 2 * half) * (kBoxBytes / 16);
    wgmma_fence_operand(d);
    wgmma_arrive();
#pragma unroll
    for (int step = 0; step < 4; ++step) {
      wgmma<typename C::Types>(d, a + step * kStepA, b + step * kStepB, accumulate || step > 0);
    }
    wgmma_commit();
  }

  // Arrives on the stage's empty mbarrier, in both blocks of the cluster. Those follow the full ones in memory.
  __device__ __forceinline__ void release(unsigned stage) const {
    __syncwarp();
    if constexpr (kReleasesByLanes) {
      if (threadIdx.x % 32 < C::kCluster) mbarrier_arrive_cluster(other_empty_ + kBarrierBytes * stage);
      return;
    }
    const bool is_leader = elect_one();
    if (kArrivingLanes > 1 || is_leader) mbarrier_arrive(full_ + kBarrierBytes * (C::kStages + stage));
    if (C::kCluster == 2 && is_leader) mbarrier_arrive_cluster(other_empty_ + kBarrierBytes * stage);
  }

  __device__ __forceinline__ void accumulate_in_place(int k_blocks, Accumulators<C>& accumulators) {
    unsigned previous = 0;
    for (int k_block = 0; k_block < k_blocks; ++k_block) {
      const FullStage stage = wait_full(0);
      issue_wgmma(accumulators, stage.descriptor, 0, k_block > 0);
      wgmma_wait<1>();
      if (k_block > 0) release(previous);
      previous = stage.index;
    }
    wgmma_wait<0>();
    wgmma_fence_operand(accumulators);
    release(previous);
  }

  // Adds a half's partial sums, whose wgmma have ended, to its accumulators. The last half also releases the stage, as
  // soon as it has read all its scales.
  __device__ __forceinline__ void promote(float (&partial)[64], const FullStage& stage, int half, Columns& columns,
                                          bool last, float* accumulators) const {
    wgmma_fence_operand(partial);
    if (last && !kColumns) release(stage.index);
#pragma unroll
    for (int i = 0; i < 64; ++i) {
      const int r = row_of_accumulator(i);
      if constexpr (kColumns) {  // the column's scale lies in the partial sum's register bank, so it comes second
        accumulators[i] = fmaf(partial[i] * stage.row_scales[r], columns.next(i), accumulators[i]);
      } else {
        const float scale = C::kBlockScaled ? stage.row_scales[r] * stage.square_scales[half] : 1.0F;
        accumulators[i] = fmaf(partial[i], scale, accumulators[i]);
      }
    }
    if (last && kColumns) release(stage.index);
  }

  __device__ __forceinline__ Columns columns_of(const FullStage& stage, int half) const {
    return {b_scales_ + kScaleBytes * stage.index, half};
  }

  __device__ __forceinline__ void accumulate_with_promotion(int k_block, int end, Accumulators<C>& accumulators) {
#pragma unroll
    for (float& value : accumulators) value = 0;
    FullStage next = wait_full(k_block, true);
    // A narrow tile has registers for the partial sums of two stages, so it promotes one while the other's wgmma runs.
#pragma unroll 1
    while (C::kHalves == 1 && k_block + 2 <= end) {
      float partials[2][64];
      const FullStage first = next;
      issue_wgmma(partials[0], first.descriptor, 0, false);
      Columns first_columns = columns_of(first, 0);
      const FullStage second = wait_full(k_block + 1);
      issue_wgmma(partials[1], second.descriptor, 0, false);
      wgmma_wait<1>();
      promote(partials[0], first, 0, first_columns, true, accumulators);
      wgmma_fence_operand(accumulators);
      Columns second_columns = columns_of(second, 0);
      k_block += 2;
      if (k_block < end) next = wait_full(k_block);
      wgmma_wait<0>();
      promote(partials[1], second, 0, second_columns, true, accumulators);
    }
#pragma unroll 1
    while (k_block < end) {
      const FullStage stage = next;
#pragma unroll
      for (int half = 0; half < C::kHalves; ++half) {
        const bool last = half + 1 == C::kHalves;
        float partial[64];
        issue_wgmma(partial, stage.descriptor, half, false);
        Columns columns = columns_of(stage, half);
        if (last && ++k_block < end) next = wait_full(k_block);
        wgmma_wait<0>();
        promote(partial, stage, half, columns, last, accumulators + 64 * half);
      }
    }
  }

  const uint32_t first_descriptor_, own_box_;                // in the descriptor's units of 16 bytes
  const uint32_t full_, other_empty_, a_scales_, b_scales_;  // addresses for the first stage
  PipelineState<C::kStages> read_;
  unsigned square_slot_ = 0;
};

// Even and odd registers are two banks, and a promotion is slower if its partial sum and its accumulator share one. An
// epilogue that stores FP32 pairs would make ptxas put them so. Stores of the swapped pairs, which must never run, make
// it do the opposite.
template <int kCount>
__device__ __forceinline__ void swap_register_banks(const float (&accumulators)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; i += 2) {
    asm volatile("st.shared.v2.f32 [%0], {%1, %2};" ::"r"(0), "f"(accumulators[i + 1]), "f"(accumulators[i]));
  }
}

template <class C, class TileScheduler, class Epilogue, class SideJob>
__global__ void __launch_bounds__(kThreads, 1)
    gemm_kernel(const __grid_constant__ Arguments<TileScheduler, Epilogue, SideJob> args) {
#if OCTAVO_SM90A
  extern __shared__ __align__(1024) uint8_t memory[];
  auto& shared = *reinterpret_cast<typename C::SharedStorage*>(memory);
  unsigned first_index = 0;
  if (threadIdx.x == kConsumerWarps * 32) {
    if (blockIdx.x % C::kCluster == 0) first_index = atomicAdd(args.tile_counter, 1);
    if constexpr (requires { args.epilogue.is_needless(); }) {
      if (args.epilogue.is_needless()) first_index = kNoTile;
    }
    prefetch_tensor_map(args.a);
    prefetch_tensor_map(args.b);
  }
  shared.queue.init();
  if (threadIdx.x < C::kStages) {
    constexpr int kArrivalsOfWarp = kArrivingLanes + (C::kCluster - 1);  // see Consumer::release()
    mbarrier_init(shared_address(&shared.full[threadIdx.x]), 1);
    mbarrier_init(shared_address(&shared.empty[threadIdx.x]), kConsumerWarps * kArrivalsOfWarp);
  }
  mbarrier_init_fence_and_cluster_sync();

  const unsigned warp = warp_uniform(threadIdx.x / 32);
  if (warp >= kConsumerWarps) {
    warpgroup_reg_dealloc<40>();
    first_index = warp_uniform(first_index);
    if (warp == kConsumerWarps && elect_one()) load_operands<C>(args, shared, first_index);
    if (warp > kConsumerWarps) args.side_job.run(blockIdx.x == 0 && warp == kConsumerWarps + 1);
  } else {
    warpgroup_reg_alloc<232>();
    Consumer<C> consumer(shared);
    StorePipeline<C> stores(shared.store_buffers[warp][0]);
    auto index_of = [&](unsigned turn) { return warp_uniform(shared.queue.read(turn)); };
    auto consume = [&](const auto&... state) {
      for_each_tile<C>(args.scheduler, index_of, [&](const Tile& tile, unsigned index) {
        Accumulators<C> accumulators;
        consumer.accumulate(tile, accumulators);
        if (C::kBlockScaled && args.tile_counter == nullptr) swap_register_banks(accumulators);
        args.epilogue.template store<C>(tile, index, accumulators, stores, state...);
      });
    };
    if constexpr (requires { args.epilogue.prepare(); }) {
      consume(args.epilogue.prepare());
    } else {
      consume();
    }
    tma_store_wait<0>();
  }
#endif
}

// `tiles` counts those of whole clusters, and may be an upper bound.
template <class C, class TileScheduler, class Epilogue, class SideJob>
void launch_gemm(Cuda cuda, const Arguments<TileScheduler, Epilogue, SideJob>& args, int64_t tiles) {
  static_assert(C::kStoreBuffers >= 1);
  launch_clusters(cuda, reinterpret_cast<const void*>(gemm_kernel<C, TileScheduler, Epilogue, SideJob>), bytes_of(args),
                  tiles, C::kCluster, kThreads, sizeof(typename C::SharedStorage));
}

}  // namespace octavo::sm90
