// Hopper's asynchronous instructions: mbarriers and the Tensor Memory Accelerator (TMA). Each wrapper is named
// after its PTX instruction or its counterpart in CUTLASS. Shared memory is addressed by 32-bit offsets throughout.
#pragma once

#include <cuda.h>

#include "cuda/common/common.cuh"

// These instructions exist in the pass for sm_90a alone, so the other passes compile empty kernels.
#if defined(__CUDA_ARCH__) && defined(__CUDA_ARCH_FEAT_SM90_ALL)
#define OCTAVO_SM90A 1
#else
#define OCTAVO_SM90A 0
#pragma nv_diag_suppress declared_but_not_referenced
#endif

namespace octavo::sm90 {

__device__ __forceinline__ uint32_t shared_address(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

__device__ __forceinline__ void mbarrier_init(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Returns once the phase with this parity has completed. On a new mbarrier, a wait for parity 1 returns at once.
__device__ __forceinline__ void mbarrier_wait(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void mbarrier_arrive_expect_tx(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// The address of the same place in the shared memory of the cluster's block `rank`.
__device__ __forceinline__ uint32_t map_shared_rank(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ void mbarrier_arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// `barrier` comes from map_shared_rank().
__device__ __forceinline__ void mbarrier_arrive_cluster(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Stores a word in another block of the cluster, and completes one arrival on an mbarrier there once it has landed.
// Both addresses come from map_shared_rank().
__device__ __forceinline__ void store_async_cluster(uint32_t to, uint32_t word, uint32_t barrier) {
  asm volatile(
      "mbarrier.arrive.expect_tx.shared::cluster.b64 _, [%2], 4;"
      " st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.u32 [%0], %1, [%2];" ::"r"(to),
      "r"(word), "r"(barrier)
      : "memory");
}

// Makes new mbarriers visible to the cluster and to TMA.
__device__ __forceinline__ void mbarrier_init_fence_and_cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// A barrier that kThreads reach in all, by this call or by the next, which does not wait.
template <int kThreads>
__device__ __forceinline__ void named_barrier_sync(unsigned number) {
  asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

template <int kThreads>
__device__ __forceinline__ void named_barrier_arrive(unsigned number) {
  asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(kThreads) : "memory");
}

// Each warpgroup has a named barrier of its own, after number 0, which __syncthreads() uses.
__device__ __forceinline__ void warpgroup_sync() { named_barrier_sync<128>(1 + threadIdx.x / 128); }

// Tells the compiler that all lanes have this value, so that it can live in a uniform register.
template <class T>
__device__ __forceinline__ T warp_uniform(T value) {
  return __shfl_sync(kFullWarp, value, 0);
}

// True in one lane of a whole warp. Unlike a test of the lane's number it needs no register, and it tells the compiler
// that the lane is alone. That would otherwise put each TMA instruction into a loop over the active lanes.
__device__ __forceinline__ bool elect_one() {
  uint32_t elected;
  asm volatile("{ .reg .pred one; elect.sync _|one, %1; selp.b32 %0, 1, 0, one; }" : "=r"(elected) : "n"(kFullWarp));
  return elected != 0;
}

// Hides where a value came from, so that the compiler keeps it instead of computing it again inside a loop.
__device__ __forceinline__ uint32_t keep_in_register(uint32_t value) {
  return __shfl_sync(kFullWarp, value, threadIdx.x % 32);
}

// Also hides that all lanes have this value. ptxas may otherwise move what is loaded from such an address to a uniform
// register, and wait for the load in order to do so.
__device__ __forceinline__ uint32_t keep_per_lane(uint32_t value) {
  return keep_in_register(value + threadIdx.x) - threadIdx.x;
}

__device__ __forceinline__ float load_shared(uint32_t from) {
  float value;
  asm volatile("ld.shared.f32 %0, [%1];" : "=f"(value) : "r"(from) : "memory");
  return value;
}

__device__ __forceinline__ float2 load_shared_pair(uint32_t from) {
  float2 pair;
  asm volatile("ld.shared.v2.f32 {%0, %1}, [%2];" : "=f"(pair.x), "=f"(pair.y) : "r"(from) : "memory");
  return pair;
}

// A TMA load without a tensor map. Both addresses and the size are multiples of 16.
__device__ __forceinline__ void tma_load_bulk(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

__device__ __forceinline__ void prefetch_tensor_map(const CUtensorMap& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

// Which lines the L2 cache gives up first.
enum class CacheHint : uint64_t { kEvictNormal = 0x1000000000000000, kEvictFirst = 0x12F0000000000000 };

// Copies the tensor map's box at the coordinates `at`, and counts its bytes on `barrier`.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, int3 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
          "r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
      : "memory");
}

// Likewise for a map of five axes.
__device__ __forceinline__ void tma_load(uint32_t to, const CUtensorMap& map, int column, int4 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.5d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5, %6}], [%7];" ::"r"(to),
      "l"(&map), "r"(column), "r"(at.x), "r"(at.y), "r"(at.z), "r"(at.w), "r"(barrier)
      : "memory");
}

// For data that is read once.
__device__ __forceinline__ void tma_load_evict_first(uint32_t to, const CUtensorMap& map, int3 at, uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "l"(static_cast<uint64_t>(CacheHint::kEvictFirst))
      : "memory");
}

// To the same place and mbarrier in each block of a cluster of kBlocks.
template <int kBlocks>
__device__ __forceinline__ void tma_load_multicast(uint32_t to, const CUtensorMap& map, int3 at, uint32_t barrier) {
  if constexpr (kBlocks == 1) {
    tma_load(to, map, at, barrier);
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t{(1 << kBlocks) - 1})
        : "memory");
  }
}

__device__ __forceinline__ void tma_store(const CUtensorMap& map, int3 at, uint32_t from, CacheHint hint) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from), "l"(static_cast<uint64_t>(hint))
      : "memory");
}

// A TMA store without a tensor map.
__device__ __forceinline__ void tma_store_bulk(void* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.async.bulk.global.shared::cta.bulk_group [%0], [%1], %2;" ::"l"(to), "r"(from), "r"(bytes)
               : "memory");
}

// Adds FP32 values to global memory, each atomically. It counts as a store.
__device__ __forceinline__ void tma_reduce_add(float* to, uint32_t from, uint32_t bytes) {
  asm volatile("cp.reduce.async.bulk.global.shared::cta.bulk_group.add.f32 [%0], [%1], %2;" ::"l"(to), "r"(from),
               "r"(bytes)
               : "memory");
}

__device__ __forceinline__ void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the thread's latest kPending commits of stores have read their source.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Waits until all the thread's stores have also been written.
__device__ __forceinline__ void tma_store_complete() { asm volatile("cp.async.bulk.wait_group 0;" ::: "memory"); }

// Orders TMA's accesses to global memory with the thread's own.
__device__ __forceinline__ void tma_global_fence() { asm volatile("fence.proxy.async.global;" ::: "memory"); }

// Orders the thread's writes to shared memory before TMA's reads.
__device__ __forceinline__ void tma_store_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Where the 16-byte piece number `piece` of a row of 128 bytes is, under TMA's 128-byte swizzle.
__device__ __forceinline__ unsigned swizzled_offset(unsigned row, unsigned piece) {
  return row * 128 + (piece ^ (row % 8)) * 16;
}

template <bool kTransposed = false>
__device__ __forceinline__ void stmatrix_x4(uint32_t to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
  if constexpr (kTransposed) {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a), "r"(b),
                 "r"(c), "r"(d)
                 : "memory");
  } else {
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(to), "r"(a), "r"(b), "r"(c),
                 "r"(d)
                 : "memory");
  }
}

__device__ __forceinline__ void ldmatrix_x4_trans(uint32_t from, uint32_t (&to)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

__device__ __forceinline__ void ldmatrix_x4(uint32_t from, uint32_t (&to)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

// Moves registers from the producer warpgroup to the consumers.
template <int kRegisters>
__device__ __forceinline__ void warpgroup_reg_dealloc() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void warpgroup_reg_alloc() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

}  // namespace octavo::sm90
