// Hopper's asynchronous instructions: mbarriers, the Tensor Memory Accelerator (TMA) and wgmma. Each wrapper is named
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

// Makes new mbarriers visible to the cluster and to TMA.
__device__ __forceinline__ void mbarrier_init_fence_and_cluster_sync() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ __forceinline__ void cluster_arrive() { asm volatile("barrier.cluster.arrive;" ::: "memory"); }
__device__ __forceinline__ void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

// Each warpgroup has a named barrier of its own, after number 0, which __syncthreads() uses.
__device__ __forceinline__ void warpgroup_sync() {
  asm volatile("bar.sync %0, 128;" ::"r"(1 + threadIdx.x / 128) : "memory");
}

// Tells the compiler that all lanes have this value, so that it can live in a uniform register.
template <class T>
__device__ __forceinline__ T warp_uniform(T value) {
  return __shfl_sync(kFullWarp, value, 0);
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

__device__ __forceinline__ void tma_store_commit() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the thread's latest kPending commits of stores have read their source.
template <int kPending>
__device__ __forceinline__ void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders the thread's writes to shared memory before TMA's reads.
__device__ __forceinline__ void tma_store_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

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

__device__ __forceinline__ void wgmma_arrive() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the accumulators across the instructions above.
template <int kCount>
__device__ __forceinline__ void wgmma_fence_operand(float (&accumulators)[kCount]) {
#pragma unroll
  for (float& value : accumulators) asm volatile("" : "+f"(value)::"memory");
}

// The low word of wgmma's descriptor for an operand that TMA wrote in boxes of 64 rows by 128 swizzled bytes. Its
// fields count units of 16 bytes, so adding n to it moves the start by 16n bytes.
__device__ __forceinline__ uint32_t smem_descriptor(uint32_t address) {
  constexpr uint32_t kLeadingByteOffset = 8192;  // from one box to the next
  constexpr uint32_t kAddressMask = 0x3FFFF;
  return (kLeadingByteOffset / 16) << 16U | (address & kAddressMask) / 16;
}

// The high word is the same for all operands.
__device__ __forceinline__ uint64_t whole_descriptor(uint32_t low) {
  constexpr uint32_t kSwizzle128Bytes = 1U << 30U;
  constexpr uint32_t kStrideByteOffset = 1024;  // from 8 rows to the next 8
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(kSwizzle128Bytes | kStrideByteOffset / 16));
  return descriptor;
}

// The parts of a wgmma instruction that depend on its operands. Only 16-bit ones may be transposed, which is MN-major.
template <DType kA, DType kB, bool kTransposedA = false, bool kTransposedB = false>
struct WgmmaTypes;

template <>
struct WgmmaTypes<DType::kE4M3, DType::kE4M3> {
  static constexpr char kTypes[] = "k32.f32.e4m3.e4m3", kFlags[] = "";
};
template <>
struct WgmmaTypes<DType::kE5M2, DType::kE4M3> {
  static constexpr char kTypes[] = "k32.f32.e5m2.e4m3", kFlags[] = "";
};
template <bool kA, bool kB>
struct WgmmaTypes<DType::kBFloat16, DType::kBFloat16, kA, kB> {
  static constexpr char kTypes[] = "k16.f32.bf16.bf16", kFlags[] = {',', '0' + kA, ',', '0' + kB, 0};
};
template <bool kA, bool kB>
struct WgmmaTypes<DType::kFloat16, DType::kFloat16, kA, kB> {
  static constexpr char kTypes[] = "k16.f32.f16.f16", kFlags[] = {',', '0' + kA, ',', '0' + kB, 0};
};

// The accumulators as asm operands from d[i] on, and the operands' numbers in the instruction's text.
#define OCTAVO_D_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define OCTAVO_D_16(i) OCTAVO_D_4(i), OCTAVO_D_4((i) + 4), OCTAVO_D_4((i) + 8), OCTAVO_D_4((i) + 12)
#define OCTAVO_D_64(i) OCTAVO_D_16(i), OCTAVO_D_16((i) + 16), OCTAVO_D_16((i) + 32), OCTAVO_D_16((i) + 48)
#define OCTAVO_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define OCTAVO_FIRST_60 OCTAVO_TEN() OCTAVO_TEN(1) OCTAVO_TEN(2) OCTAVO_TEN(3) OCTAVO_TEN(4) OCTAVO_TEN(5)
#define OCTAVO_NEXT_60 OCTAVO_TEN(6) OCTAVO_TEN(7) OCTAVO_TEN(8) OCTAVO_TEN(9) OCTAVO_TEN(10) OCTAVO_TEN(11)

// Starts d = a * b^T (+ d) over 32 bytes of K, for 64 rows of a and 2 * kCount of b. Both are smem descriptors.
template <class Types, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], uint32_t a, uint32_t b, bool accumulate) {
#define OCTAVO_INPUTS \
  "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int{accumulate}), "C"(Types::kTypes), "C"(Types::kFlags)
  if constexpr (kCount == 4) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %6, 0;"
        " wgmma.mma_async.sync.aligned.m64n8%7 {%0,%1,%2,%3}, %4, %5, add, 1, 1%8; }"
        : OCTAVO_D_4(0)
        : OCTAVO_INPUTS);
  } else if constexpr (kCount == 16) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %18, 0;"
        " wgmma.mma_async.sync.aligned.m64n32%19 {" OCTAVO_TEN() "%10,%11,%12,%13,%14,%15}, %16, %17, add, 1, 1%20; }"
        : OCTAVO_D_16(0)
        : OCTAVO_INPUTS);
  } else if constexpr (kCount == 64) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %66, 0;"
        " wgmma.mma_async.sync.aligned.m64n128%67 {" OCTAVO_FIRST_60 "%60,%61,%62,%63}, %64, %65, add, 1, 1%68; }"
        : OCTAVO_D_64(0)
        : OCTAVO_INPUTS);
  } else {
    static_assert(kCount == 128);
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %130, 0;"
        " wgmma.mma_async.sync.aligned.m64n256%131 {" OCTAVO_FIRST_60 OCTAVO_NEXT_60
        "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, add, 1, 1%132; }"
        : OCTAVO_D_64(0), OCTAVO_D_64(64)
        : OCTAVO_INPUTS);
  }
}

#undef OCTAVO_INPUTS
#undef OCTAVO_D_4
#undef OCTAVO_D_16
#undef OCTAVO_D_64
#undef OCTAVO_TEN
#undef OCTAVO_FIRST_60
#undef OCTAVO_NEXT_60

}  // namespace octavo::sm90
