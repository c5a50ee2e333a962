// wgmma, the asynchronous matrix product of a warpgroup, and the layout of its accumulators.
#pragma once

#include "cuda/sm90/arch/ptx.cuh"

namespace octavo::sm90 {

// A warp holds 16 of the 64 rows. A thread's share is pairs of neighbouring columns, in two rows: accumulator number
// 4i + 2r + c is at row row_in_warp() + 8r and column thread_column() + 8i + c.
inline constexpr int kWarpRows = 16;
__device__ __forceinline__ int row_in_warp() { return static_cast<int>(threadIdx.x % 32 / 4); }
__device__ __forceinline__ int thread_column() { return static_cast<int>(threadIdx.x % 4 * 2); }
// The r of accumulator number i, and its 8i + c.
__device__ __forceinline__ constexpr int row_of_accumulator(int i) { return i / 2 % 2; }
__device__ __forceinline__ constexpr int column_of_accumulator(int i) { return i / 4 * 8 + i % 2; }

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

template <int kCount>
__device__ __forceinline__ void wgmma_fence_operand(uint32_t (&pairs)[kCount]) {
#pragma unroll
  for (uint32_t& pair : pairs) asm volatile("" : "+r"(pair)::"memory");
}

// The low word of wgmma's descriptor for an operand that TMA wrote in boxes of `box_rows` by 128 swizzled bytes. Its
// fields count units of 16 bytes, so adding n to it moves the start by 16n bytes.
__device__ __forceinline__ uint32_t smem_descriptor(uint32_t address, uint32_t box_rows = 64) {
  const uint32_t leading_byte_offset = box_rows * 128;  // from one box to the next
  constexpr uint32_t kAddressMask = 0x3FFFF;
  return (leading_byte_offset / 16) << 16U | (address & kAddressMask) / 16;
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
  static constexpr char kFlagOfB[] = {',', '0' + kB, 0};
};
template <bool kA, bool kB>
struct WgmmaTypes<DType::kFloat16, DType::kFloat16, kA, kB> {
  static constexpr char kTypes[] = "k16.f32.f16.f16", kFlags[] = {',', '0' + kA, ',', '0' + kB, 0};
  static constexpr char kFlagOfB[] = {',', '0' + kB, 0};
};

// The accumulators as asm operands from d[i] on, and the operands' numbers in the instruction's text.
#define OCTAVO_D_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define OCTAVO_D_16(i) OCTAVO_D_4(i), OCTAVO_D_4((i) + 4), OCTAVO_D_4((i) + 8), OCTAVO_D_4((i) + 12)
#define OCTAVO_D_64(i) OCTAVO_D_16(i), OCTAVO_D_16((i) + 16), OCTAVO_D_16((i) + 32), OCTAVO_D_16((i) + 48)
#define OCTAVO_TEN(t) "%" #t "0,%" #t "1,%" #t "2,%" #t "3,%" #t "4,%" #t "5,%" #t "6,%" #t "7,%" #t "8,%" #t "9,"
#define OCTAVO_FIRST_30 OCTAVO_TEN() OCTAVO_TEN(1) OCTAVO_TEN(2)
#define OCTAVO_FIRST_60 OCTAVO_FIRST_30 OCTAVO_TEN(3) OCTAVO_TEN(4) OCTAVO_TEN(5)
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
  } else if constexpr (kCount == 32) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %34, 0;"
        " wgmma.mma_async.sync.aligned.m64n64%35 {" OCTAVO_FIRST_30 "%30,%31}, %32, %33, add, 1, 1%36; }"
        : OCTAVO_D_16(0), OCTAVO_D_16(16)
        : OCTAVO_INPUTS);
  } else if constexpr (kCount == 48) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %50, 0;"
        " wgmma.mma_async.sync.aligned.m64n96%51 {" OCTAVO_FIRST_30 OCTAVO_TEN(
            3) "%40,%41,%42,%43,%44,%45,%46,%47}, %48, %49, add, 1, 1%52; }"
        : OCTAVO_D_16(0), OCTAVO_D_16(16), OCTAVO_D_16(32)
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

// The same with a in four registers, as the 16-bit pairs of eight consecutive accumulators. They must not change until
// the product has ended.
template <class Types, int kCount>
__device__ __forceinline__ void wgmma(float (&d)[kCount], const uint32_t* a, uint32_t b, bool accumulate) {
#define OCTAVO_INPUTS                                                                                             \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(whole_descriptor(b)), "r"(int{accumulate}), "C"(Types::kTypes), \
      "C"(Types::kFlagOfB)
  if constexpr (kCount == 32) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %37, 0;"
        " wgmma.mma_async.sync.aligned.m64n64%38 {" OCTAVO_FIRST_30 "%30,%31}, {%32,%33,%34,%35}, %36, add, 1, 1%39; }"
        : OCTAVO_D_16(0), OCTAVO_D_16(16)
        : OCTAVO_INPUTS);
  } else if constexpr (kCount == 64) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %69, 0;"
        " wgmma.mma_async.sync.aligned.m64n128%70 {" OCTAVO_FIRST_60
        "%60,%61,%62,%63}, {%64,%65,%66,%67}, %68, add, 1, 1%71; }"
        : OCTAVO_D_64(0)
        : OCTAVO_INPUTS);
  } else if constexpr (kCount == 96) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %101, 0;"
        " wgmma.mma_async.sync.aligned.m64n192%102 {" OCTAVO_FIRST_60 OCTAVO_TEN(6) OCTAVO_TEN(7)
            OCTAVO_TEN(8) "%90,%91,%92,%93,%94,%95}, {%96,%97,%98,%99}, %100, add, 1, 1%103; }"
        : OCTAVO_D_64(0), OCTAVO_D_16(64), OCTAVO_D_16(80)
        : OCTAVO_INPUTS);
  } else {
    static_assert(kCount == 128);
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %133, 0;"
        " wgmma.mma_async.sync.aligned.m64n256%134 {" OCTAVO_FIRST_60 OCTAVO_NEXT_60
        "%120,%121,%122,%123,%124,%125,%126,%127}, {%128,%129,%130,%131}, %132, add, 1, 1%135; }"
        : OCTAVO_D_64(0), OCTAVO_D_64(64)
        : OCTAVO_INPUTS);
  }
}

#undef OCTAVO_INPUTS
#undef OCTAVO_FIRST_30
#undef OCTAVO_D_4
#undef OCTAVO_D_16
#undef OCTAVO_D_64
#undef OCTAVO_TEN
#undef OCTAVO_FIRST_60
#undef OCTAVO_NEXT_60

}  // namespace octavo::sm90
