// The product of few tokens with an E4M3 weight.
//
// The weight is the 64-row side of a warpgroup's product and the tokens are its columns. A thread block takes two slabs
// of the weight, one for each warpgroup, while a ninth warp streams blocks of 128 summed values into shared memory. For
// 16-bit tokens the weight's codes are widened in registers, which rounds nothing. A cluster of blocks splits k; each
// block then receives the others' sums for some of the rows, and adds them in a fixed order.
// Under a gated activation the slabs are the two halves' rows of the same features.
#include <cuda_fp8.h>

#include "cuda/overlap.cuh"
#include "cuda/sm90/ptx.cuh"
#include "cuda/sm90/tensor_map.h"
#include "cuda/warp_product.cuh"
#include "formats/element.h"
#include "kernels/thin_gemm.h"

namespace octavo {
namespace {

using namespace sm90;

[[maybe_unused]] constexpr int kRows = ThinGemmArgs::kWeightRows, kBlock = ThinGemmArgs::kBlock;
constexpr int kMultipliers = 256, kThreads = kMultipliers + 32;
constexpr int kSharedBytes = 112 * 1024;  // two thread blocks fit on a multiprocessor
[[maybe_unused]] constexpr int kSlab = kRows / 2;

struct Parameters : ThinGemmArgs {
  CUtensorMap weights, tokens;

  [[maybe_unused]] __device__ __forceinline__ int first_row(int slab) const {
    return activation.gated ? blockIdx.z * kSlab + slab * (n / 2) : blockIdx.z * kRows + slab * kSlab;
  }
};

template <class A, int kTokens>
struct Shared {
  // Lines of 128 swizzled bytes. 16-bit tokens take two boxes.
  struct Stage {
    uint8_t weights[kRows][128], tokens[sizeof(A)][kTokens][128];
  };
  static constexpr int kInbox = kTokens * (kRows + 2 * ThinGemmArgs::kMostSplits), kScales = kRows + 32;
  static constexpr int kStages = (kSharedBytes - 1024 - 4 * kInbox) / (sizeof(Stage) + 4 * kScales + 16);

  Stage stages[kStages];
  float scales[kStages][kScales];  // of the weight's rows, then of the tokens
  float inbox[kInbox];             // [splits, slabs, tokens, this block's rows]
  uint64_t full[kStages], empty[kStages];
};

#if OCTAVO_SM90A
// A weight is read once, so it should not displace the code and the activations of the kernels around it.
__device__ __forceinline__ void load_weights(uint32_t to, const CUtensorMap& map, int column, int row,
                                             uint32_t barrier) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
      "l"(&map), "r"(column), "r"(row), "r"(0), "r"(barrier), "l"(static_cast<uint64_t>(Eviction::kFirst))
      : "memory");
}

#define OCTAVO_SUMS(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])

// Starts d = a * b^T (+ d) over 32 codes.
template <int kCount>
__device__ __forceinline__ void multiply_codes(float (&d)[kCount], uint32_t a, uint32_t b, bool add) {
  if constexpr (kCount == 4) {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %6, 0;"
        " wgmma.mma_async.sync.aligned.m64n8k32.f32.e4m3.e4m3 {%0,%1,%2,%3}, %4, %5, add, 1, 1; }"
        : OCTAVO_SUMS(0)
        : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int{add}));
  } else {
    asm volatile(
        "{ .reg .pred add; setp.ne.b32 add, %18, 0;"
        " wgmma.mma_async.sync.aligned.m64n32k32.f32.e4m3.e4m3"
        " {%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15}, %16, %17, add, 1, 1; }"
        : OCTAVO_SUMS(0), OCTAVO_SUMS(4), OCTAVO_SUMS(8), OCTAVO_SUMS(12)
        : "l"(whole_descriptor(a)), "l"(whole_descriptor(b)), "r"(int{add}));
  }
}

#undef OCTAVO_SUMS

template <class T>
__device__ __forceinline__ uint32_t decode_pair(uint16_t codes) {
  const __half2_raw pair = __nv_cvt_fp8x2_to_halfraw2(codes, __NV_E4M3);
  if constexpr (std::is_same_v<T, __half>) return pair.x | uint32_t{pair.y} << 16U;
  const float2 wide = __half22float2(pair);
  return __byte_perm(to_bits(wide.x), to_bits(wide.y), 0x7632);
}

// This warpgroup's rows times FP8 tokens. The thread holds rows `row` and `row + 8`.
template <class Stage, int kCount>
__device__ __forceinline__ void multiply_stage(const Stage& stage, int row, float (&products)[kCount]) {
  const uint32_t weights = describe_slabs(shared_address(stage.weights[uniform(row) & kSlab]));
  const uint32_t tokens = describe_slabs(shared_address(stage.tokens));
  begin_products();
#pragma unroll
  for (int k = 0; k < 4; ++k) multiply_codes(products, weights + 2 * k, tokens + 2 * k, k > 0);
  commit_products();
  wait_products<0>();
  pin(products);
}

// Four codes of each of the thread's rows, as its share of a warp's left factor.
template <class A>
__device__ __forceinline__ void widen(uint32_t upper, uint32_t lower, uint32_t (&to)[4]) {
  uint16_t pairs[4];
  asm("mov.b32 {%0, %2}, %4; mov.b32 {%1, %3}, %5;"  // a shift would cost an instruction
      : "=h"(pairs[0]), "=h"(pairs[1]), "=h"(pairs[2]), "=h"(pairs[3])
      : "r"(upper), "r"(lower));
#pragma unroll
  for (int i = 0; i < 4; ++i) to[i] = decode_pair<A>(pairs[i]);
}

// For 16-bit tokens each warp multiplies alone. The order within a sum is then free, so a lane takes 32 consecutive
// values of each factor, in loads of 16 bytes. Half the lanes swap their two turns, so that no two share a bank.
template <class A, class Stage, int kCount>
__device__ __forceinline__ void multiply_widened(const Stage& stage, int row, float (&products)[kCount]) {
  const int line = row % 8, quarter = threadIdx.x % 4;
  auto piece = [&](const uint8_t (&bytes)[128], int number) {
    return reinterpret_cast<const uint4*>(bytes)[number ^ line];
  };
  Fragment sums[kCount / 4] = {};
#pragma unroll
  for (int turn = 0; turn < 2; ++turn) {
    const int half = turn ^ quarter / 2;
    const uint4 upper = piece(stage.weights[row], 2 * quarter + half);
    const uint4 lower = piece(stage.weights[row + 8], 2 * quarter + half);
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      uint32_t first[4], second[4];
      widen<A>(i == 0 ? upper.x : upper.z, i == 0 ? lower.x : lower.z, first);
      widen<A>(i == 0 ? upper.y : upper.w, i == 0 ? lower.y : lower.w, second);
#pragma unroll
      for (int group = 0; group < kCount / 4; ++group) {
        const uint4 values = piece(stage.tokens[quarter / 2][8 * group + line], quarter % 2 * 4 + 2 * half + i);
        multiply_add<A>(sums[group], first, values.x, values.y);
        multiply_add<A>(sums[group], second, values.z, values.w);
      }
    }
  }
#pragma unroll
  for (int i = 0; i < kCount; ++i) products[i] = sums[i / 4][i % 4];
}

// The ninth warp. Each lane also copies the scales of four rows and of one token.
template <class Memory>
__device__ __forceinline__ void stream(const Parameters& args, Memory& shared, int begin, int end, int first_token) {
  const int lane = threadIdx.x % 32;
  const float* scales[5];
#pragma unroll
  for (int i = 0; i < 5; ++i) {
    const ThinScales& side = i < 4 ? args.b_scales : args.a_scales;
    const int row =
        i < 4 ? min(args.first_row(i / 2) + i % 2 * 32 + lane, args.n - 1) : min(first_token + lane, args.m - 1);
    scales[i] = side.values + (row >> side.row_shift) * side.row_stride;
  }
  prefetch(scales[0] + begin * args.b_scales.block_stride);
  if (lane == 0)
    asm volatile("prefetch.tensormap [%0]; prefetch.tensormap [%1];" ::"l"(&args.weights), "l"(&args.tokens));
  // Fetching weights this early too was slower: it holds up the small kernel that is still running.
  wait_for_previous_kernel();
  allow_next_kernel();
  for (int block = begin, slot = 0, parity = 1; block < end; ++block) {
    auto& stage = shared.stages[slot];
    const uint32_t full = shared_address(&shared.full[slot]);
    wait_barrier(shared_address(&shared.empty[slot]), parity);
    if (lane == 0) {
      constexpr int kBoxes = sizeof(stage.tokens) / sizeof(stage.tokens[0]);
      arrive_expecting(full, sizeof(stage));
#pragma unroll
      for (int slab = 0; slab < 2; ++slab) {
        load_weights(shared_address(stage.weights[slab * kSlab]), args.weights, block * kBlock, args.first_row(slab),
                     full);
      }
#pragma unroll
      for (int box = 0; box < kBoxes; ++box) {
        load_box<1>(shared_address(stage.tokens[box]), args.tokens, {block * kBlock + box * 64, first_token, 0}, full);
      }
    }
#pragma unroll
    for (int i = 0; i < 5; ++i) {
      const ThinScales& side = i < 4 ? args.b_scales : args.a_scales;
      if (side.values == nullptr) continue;
      start_copy<4>(&shared.scales[slot][32 * i + lane], scales[i] + block * side.block_stride, true);
    }
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(full) : "memory");
    if (++slot == Memory::kStages) slot = 0, parity ^= 1;
  }
}

// bias + residual of one token, for the row `offset` of both slabs.
__device__ __forceinline__ float2 added_terms(const Parameters& args, int64_t token, int offset) {
  auto term = [&](int row) {
    const float bias = row < args.n && args.bias != nullptr ? load_element(args.dtype, args.bias, row) : 0;
    if (row >= args.n || args.residual == nullptr) return bias;
    return bias + load_element(args.dtype, args.residual, token * args.n + row);
  };
  return {term(args.first_row(0) + offset), term(args.first_row(1) + offset)};
}

__device__ __forceinline__ void store(const Parameters& args, int64_t token, int offset, float2 sums) {
  const int first = args.first_row(0) + offset, second = args.first_row(1) + offset;
  if (!args.activation.gated) {
    if (first < args.n) store_element(args.dtype, args.d, token * args.n + first, sums.x);
    if (second < args.n) store_element(args.dtype, args.d, token * args.n + second, sums.y);
  } else if (second < args.n) {
    auto round = [&](float value) {
      if (args.dtype == DType::kFloat16) return __half2float(__float2half_rn(value));
      return args.dtype == DType::kBFloat16 ? __bfloat162float(__float2bfloat16_rn(value)) : value;
    };
    float value = 0;
    with_curve(args.activation.curve,
               [&]<Curve kCurve>() { value = activate<kCurve>(args.activation, round(sums.x), round(sums.y)).value; });
    store_element(args.dtype, args.d, token * (args.n / 2) + first, value);
  }
}
#endif

// blockIdx.x counts splits, y groups of tokens and z tiles of the weight.
template <class A, int kTokens>
__global__ void __launch_bounds__(kThreads, 2) thin_gemm_kernel(const __grid_constant__ Parameters args) {
#if OCTAVO_SM90A
  using Memory = Shared<A, kTokens>;
  extern __shared__ std::byte memory[];
  auto& shared = *reinterpret_cast<Memory*>(memory + (0U - shared_address(memory)) % 1024);
  const int thread = threadIdx.x, split = blockIdx.x, splits = args.splits;
  const int first_token = blockIdx.y * kTokens;
  const int blocks = (args.k + kBlock - 1) / kBlock;
  const int begin = blocks * split / splits, end = blocks * (split + 1) / splits;
  const int tokens = min(kTokens, args.m - first_token), share = (kSlab + splits - 1) / splits;
  if (thread < Memory::kStages) {
    init_barrier(shared_address(&shared.full[thread]), 1 + 32);
    init_barrier(shared_address(&shared.empty[thread]), kMultipliers);
  }
  publish_barriers();

  if (uniform(thread) >= kMultipliers) {
    stream(args, shared, begin, end, first_token);
  } else {
    wait_for_previous_kernel();
    allow_next_kernel();
    const int row = thread / 32 * 16 + thread % 32 / 4, column = thread % 4 * 2;
    float sums[kTokens / 2] = {}, products[kTokens / 2] = {};
    for (int block = begin, slot = 0, parity = 0; block < end; ++block) {
      wait_barrier(shared_address(&shared.full[slot]), parity);
      if constexpr (sizeof(A) == 1) {
        multiply_stage(shared.stages[slot], row, products);
      } else {
        multiply_widened<A>(shared.stages[slot], row, products);
      }
      const float* scales = shared.scales[slot];
#pragma unroll
      for (int i = 0; i < kTokens / 2; ++i) {
        const float of_token = sizeof(A) == 1 ? scales[kRows + i / 4 * 8 + column + i % 2] : 1;
        sums[i] = fmaf(products[i] * of_token, scales[row + i / 2 % 2 * 8], sums[i]);
      }
      arrive_here(shared_address(&shared.empty[slot]));  // every lane has read scales, and racecheck wants to see it
      if (++slot == Memory::kStages) slot = 0, parity ^= 1;
    }
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const int own = row % kSlab + 8 * half, owner = own / share;
      float* inbox = static_cast<float*>(__cluster_map_shared_rank(shared.inbox, owner));
      inbox += (2 * split + row / kSlab) * kTokens * share + own - owner * share;
#pragma unroll
      for (int j = 0; j < kTokens / 4; ++j) {
        const int token = j / 2 * 8 + column + j % 2;
        if (token < tokens) inbox[token * share] = sums[j / 2 * 4 + 2 * half + j % 2];
      }
    }
  }
  asm volatile("barrier.cluster.arrive;" ::: "memory");
  auto offset = [&](int index) { return split * share + index % share; };
  auto terms = [&](int index) {
    const bool inside = index < tokens * share && offset(index) < kSlab;
    return inside ? added_terms(args, first_token + index / share, offset(index)) : float2{};
  };
  const float2 first_terms = terms(thread);  // they travel while the other blocks arrive
  asm volatile("barrier.cluster.wait;" ::: "memory");
  for (int index = thread; index < tokens * share; index += kThreads) {
    float2 sums = index == thread ? first_terms : terms(index);
#pragma unroll 1
    for (int other = 0; other < splits; ++other) {
      sums.x += shared.inbox[2 * other * kTokens * share + index];
      sums.y += shared.inbox[(2 * other + 1) * kTokens * share + index];
    }
    if (offset(index) < kSlab) store(args, first_token + index / share, offset(index), sums);
  }
#endif
}

template <class A, int kTokens>
void launch_for(Cuda cuda, const ThinGemmArgs& args) {
  static_assert(sizeof(Shared<A, kTokens>) + 1024 <= kSharedBytes);
  const dim3 grid(args.splits, blocks_for(ceil_div(args.m, kTokens)), blocks_for(ceil_div(args.n, kRows)));
  const Parameters parameters{args, map_boxes({args.b, DType::kE4M3, args.n, args.k, args.b_stride}, kSlab),
                              map_boxes({args.a, args.a_dtype, args.m, args.k, args.a_stride}, kTokens)};
  const Launch shape{.grid = grid, .block = kThreads, .shared_bytes = kSharedBytes, .clustered = true};
  launch_early(cuda, "thin GEMM", thin_gemm_kernel<A, kTokens>, shape, parameters);
}

template <class A>
void launch_for(Cuda cuda, const ThinGemmArgs& args) {
  args.m <= 8 ? launch_for<A, 8>(cuda, args) : launch_for<A, ThinGemmArgs::kTokens>(cuda, args);
}

}  // namespace

void run(Cuda cuda, const ThinGemmArgs& args) {
  if (args.a_dtype == DType::kE4M3) return launch_for<uint8_t>(cuda, args);
  args.a_dtype == DType::kFloat16 ? launch_for<__half>(cuda, args) : launch_for<__nv_bfloat16>(cuda, args);
}

}  // namespace octavo
