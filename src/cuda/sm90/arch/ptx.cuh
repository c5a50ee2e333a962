// Hopper's asynchronous instructions: barriers, bulk copies and warpgroup products. Shared memory is addressed by
// 32-bit offsets throughout.
#pragma once

#include <cuda.h>

#include "cuda/common.cuh"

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

__device__ __forceinline__ void init_barrier(uint32_t barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}

// Returns once the barrier's phase of this parity is over. A new barrier counts as having ended an odd one.
__device__ __forceinline__ void wait_barrier(uint32_t barrier, uint32_t parity) {
  asm volatile(
      "{ .reg .pred over; again: mbarrier.try_wait.parity.shared::cta.b64 over, [%0], %1; @!over bra again; }" ::"r"(
          barrier),
      "r"(parity)
      : "memory");
}

__device__ __forceinline__ void arrive_expecting(uint32_t barrier, uint32_t bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes) : "memory");
}

// Where an address of this block is in the cluster's block `rank`.
__device__ __forceinline__ uint32_t address_in(uint32_t address, uint32_t rank) {
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
  return address;
}

__device__ __forceinline__ void arrive_here(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// At a barrier anywhere in the cluster.
__device__ __forceinline__ void arrive(uint32_t barrier) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(barrier) : "memory");
}

// Makes new barriers visible to the cluster and to the copy engine.
__device__ __forceinline__ void publish_barriers() {
  asm volatile("fence.mbarrier_init.release.cluster; barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

// Tells the compiler that all lanes have this value.
template <class T>
__device__ __forceinline__ T uniform(T value) {
  return __shfl_sync(kFullWarp, value, 0);
}

// Keeps a value in a register, where the compiler would rather work it out again inside a loop.
__device__ __forceinline__ uint32_t opaque(uint32_t value) { return __shfl_sync(kFullWarp, value, threadIdx.x % 32); }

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

// Both addresses and the size are multiples of 16.
__device__ __forceinline__ void load_bytes(uint32_t to, const void* from, uint32_t bytes, uint32_t barrier) {
  asm volatile("cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1], %2, [%3];" ::"r"(to),
               "l"(from), "r"(bytes), "r"(barrier)
               : "memory");
}

// Copies the map's box at `at`, to the same place in the first kBlocks blocks of the cluster if that is more than one.
template <int kBlocks>
__device__ __forceinline__ void load_box(uint32_t to, const CUtensorMap& map, int3 at, uint32_t barrier) {
  if constexpr (kBlocks == 1) {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes [%0], [%1, {%2, %3, %4}], [%5];" ::
            "r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier)
        : "memory");
  } else {
    asm volatile(
        "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.multicast::cluster"
        " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
        "l"(&map), "r"(at.x), "r"(at.y), "r"(at.z), "r"(barrier), "h"(uint16_t{(1 << kBlocks) - 1})
        : "memory");
  }
}

__device__ __forceinline__ void store_box(const CUtensorMap& map, int3 at, uint32_t from) {
  asm volatile("cp.async.bulk.tensor.3d.global.shared::cta.bulk_group [%0, {%1, %2, %3}], [%4];" ::"l"(&map), "r"(at.x),
               "r"(at.y), "r"(at.z), "r"(from)
               : "memory");
}

// Which lines the L2 cache gives up first.
enum class Eviction : uint64_t { kNormal = 0x1000000000000000, kFirst = 0x12F0000000000000 };

__device__ __forceinline__ void store_box(const CUtensorMap& map, int3 at, uint32_t from, Eviction eviction) {
  asm volatile(
      "cp.async.bulk.tensor.3d.global.shared::cta.bulk_group.L2::cache_hint [%0, {%1, %2, %3}], [%4], %5;" ::"l"(&map),
      "r"(at.x), "r"(at.y), "r"(at.z), "r"(from), "l"(static_cast<uint64_t>(eviction))
      : "memory");
}

__device__ __forceinline__ void commit_stores() { asm volatile("cp.async.bulk.commit_group;" ::: "memory"); }

// Waits until all but the thread's latest kPending groups of stores have read their source.
template <int kPending>
__device__ __forceinline__ void wait_stores() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(kPending) : "memory");
}

// Orders the thread's writes to shared memory before the copy engine's reads.
__device__ __forceinline__ void fence_copy_engine() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

template <bool kTransposed = false>
__device__ __forceinline__ void store_matrices(uint32_t to, uint32_t a, uint32_t b, uint32_t c, uint32_t d) {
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

__device__ __forceinline__ void load_matrices(uint32_t from, uint32_t (&to)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
               : "r"(from)
               : "memory");
}

template <int kRegisters>
__device__ __forceinline__ void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

template <int kRegisters>
__device__ __forceinline__ void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kRegisters));
}

__device__ __forceinline__ void begin_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
__device__ __forceinline__ void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int kPending>
__device__ __forceinline__ void wait_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// Keeps the compiler from moving uses of the sums across the instructions above.
template <int kCount>
__device__ __forceinline__ void pin(float (&sums)[kCount]) {
#pragma unroll
  for (float& sum : sums) asm volatile("" : "+f"(sum)::"memory");
}

// How the tensor cores read slabs of 64 lines by 128 swizzled bytes. Groups of 8 lines are 1024 bytes apart, and slabs
// 8192. This is the descriptor's low word, and adding n to it moves the start by 16n bytes.
__device__ __forceinline__ uint32_t describe_slabs(uint32_t address) {
  return 8192 / 16 << 16U | (address & 0x3FFFFU) / 16;
}

__device__ __forceinline__ uint64_t whole_descriptor(uint32_t low) {
  uint64_t descriptor;
  asm("mov.b64 %0, {%1, %2};" : "=l"(descriptor) : "r"(low), "n"(1U << 30U | 1024 / 16));
  return descriptor;
}

// The operand types that the tensor cores are given. 16-bit ones may be stored with the summed axis outermost.
template <DType kA, DType kB, bool kTransposedA = false, bool kTransposedB = false>
struct Operands;

template <>
struct Operands<DType::kE4M3, DType::kE4M3> {
  static constexpr char kTypes[] = "k32.f32.e4m3.e4m3", kFlags[] = "";
};
template <>
struct Operands<DType::kE5M2, DType::kE4M3> {
  static constexpr char kTypes[] = "k32.f32.e5m2.e4m3", kFlags[] = "";
};
template <bool kA, bool kB>
struct Operands<DType::kBFloat16, DType::kBFloat16, kA, kB> {
  static constexpr char kTypes[] = "k16.f32.bf16.bf16", kFlags[] = {',', '0' + kA, ',', '0' + kB, 0};
};
template <bool kA, bool kB>
struct Operands<DType::kFloat16, DType::kFloat16, kA, kB> {
  static constexpr char kTypes[] = "k16.f32.f16.f16", kFlags[] = {',', '0' + kA, ',', '0' + kB, 0};
};

#define OCTAVO_SUMS_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define OCTAVO_SUMS_16(i) OCTAVO_SUMS_4(i), OCTAVO_SUMS_4((i) + 4), OCTAVO_SUMS_4((i) + 8), OCTAVO_SUMS_4((i) + 12)
#define OCTAVO_SUMS_64(i) \
  OCTAVO_SUMS_16(i), OCTAVO_SUMS_16((i) + 16), OCTAVO_SUMS_16((i) + 32), OCTAVO_SUMS_16((i) + 48)
#define OCTAVO_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define OCTAVO_SIXTY OCTAVO_TEN() OCTAVO_TEN(1) OCTAVO_TEN(2) OCTAVO_TEN(3) OCTAVO_TEN(4) OCTAVO_TEN(5)

// Starts d = a * b^T (+ d) over 32 bytes of the summed axis, for 64 rows of a and 128 or 256 of b.
template <class Types>
__device__ __forceinline__ void multiply(float (&d)[64], uint32_t a, uint32_t b, bool add) {
  asm volatile("{ .reg .pred add; setp.ne.b32 add, %66, 0; wgmma.mma_async.sync.aligned.m64n128%67 {" OCTAVO_SIXTY
               "%60,%61,%62,%63}, %64, %65, add, 1, 1%68; }"
               : OCTAVO_SUMS_64(0)
               : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int{add}), "C"(Types::kTypes),
                 "C"(Types::kFlags));
}

template <class Types>
__device__ __forceinline__ void multiply(float (&d)[128], uint32_t a, uint32_t b, bool add) {
  asm volatile(
      "{ .reg .pred add; setp.ne.b32 add, %130, 0; wgmma.mma_async.sync.aligned.m64n256%131 {" OCTAVO_SIXTY OCTAVO_TEN(
          6) OCTAVO_TEN(7) OCTAVO_TEN(8) OCTAVO_TEN(9) OCTAVO_TEN(10)
          OCTAVO_TEN(11) "%120,%121,%122,%123,%124,%125,%126,%127}, %128, %129, add, 1, 1%132; }"
      : OCTAVO_SUMS_64(0), OCTAVO_SUMS_64(64)
      : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int{add}), "C"(Types::kTypes), "C"(Types::kFlags));
}

#undef OCTAVO_SUMS_4
#undef OCTAVO_SUMS_16
#undef OCTAVO_SUMS_64
#undef OCTAVO_TEN
#undef OCTAVO_SIXTY

}  // namespace octavo::sm90
