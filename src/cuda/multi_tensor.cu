// Updates and norms of many tensors. A block looks up its tensor in the table among the kernel's parameters.
#include <algorithm>

#include "contracts/multi_tensor.h"
#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;

__device__ __forceinline__ double add_lanes(double value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kFullWarp, value, distance);
  return value;
}

template <class T>
__device__ __forceinline__ double sum_squares(const void* data, int64_t first, int64_t count) {
  const T* x = static_cast<const T*>(data) + first;
  const int64_t packed = reinterpret_cast<uintptr_t>(x) % 16 == 0 ? count / kPack * kPack : 0;
  double sum = 0;
#pragma unroll 4
  for (int64_t index = threadIdx.x * kPack; index < packed; index += kThreads * kPack) {
    const auto pack = Pack<T>::load(x + index);
#pragma unroll
    for (int i = 0; i < kPack; ++i) sum = fma(static_cast<double>(pack[i]), static_cast<double>(pack[i]), sum);
  }
  for (int64_t index = packed + threadIdx.x; index < count; index += kThreads) {
    const double value = static_cast<float>(x[index]);
    sum = fma(value, value, sum);
  }
  return sum;
}

// A block sums the squares of one part.
__global__ void __launch_bounds__(kThreads) squares_kernel(const __grid_constant__ RowNormsArgs args) {
  __shared__ double by_warp[kWarps];
  const auto& entry = find_entry(args.entries, args.count, &RowNormsArgs::Entry::first_part, blockIdx.x);
  const auto part = static_cast<int>(blockIdx.x - entry.first_part);
  const int64_t length = entry.part_length(), begin = part % entry.parts * length;
  const int64_t first = part / entry.parts * entry.length + begin;
  const int64_t count = greater<int64_t>(lesser(length, entry.length - begin), 0);
  double sum = entry.dtype == DType::kFloat32   ? sum_squares<float>(entry.data, first, count)
               : entry.dtype == DType::kFloat16 ? sum_squares<__half>(entry.data, first, count)
                                                : sum_squares<__nv_bfloat16>(entry.data, first, count);
  sum = add_lanes(sum);
  if (threadIdx.x % 32 == 0) by_warp[threadIdx.x / 32] = sum;
  __syncthreads();
  if (threadIdx.x > 0) return;
  for (int warp = 1; warp < kWarps; ++warp) sum += by_warp[warp];
  args.sums[blockIdx.x] = sum;
}

// A warp adds up the parts of one row.
__global__ void __launch_bounds__(kThreads) norms_kernel(const __grid_constant__ RowNormsArgs args) {
  const int64_t row = int64_t{blockIdx.x} * kWarps + threadIdx.x / 32;
  if (row >= args.rows) return;
  const auto& entry = find_entry(args.entries, args.count, &RowNormsArgs::Entry::first_row, row);
  const double* sums = args.sums + entry.first_part + (row - entry.first_row) * entry.parts;
  double sum = 0;
#pragma unroll 8
  for (int part = threadIdx.x % 32; part < entry.parts; part += 32) sum += sums[part];
  sum = add_lanes(sum);
  if (threadIdx.x % 32 == 0) args.norms[row] = static_cast<float>(sqrt(sum));
}

// A warp updates one block at a time. A lane has two quads of elements, half a block apart, so that each access of the
// warp is contiguous whatever the dtype.
constexpr int kQuad = 4, kHalf = UpdateArgs::kBlock / 2;
using Values = float[2 * kQuad];

// A quad's codes lie in the first words of a uint4. These are for the quads that are cut short or misaligned.
__device__ __noinline__ uint4 load_some(const char* from, int size, int count) {
  uint32_t codes[kQuad] = {};
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (i >= count) break;
    codes[i] = size == 4   ? reinterpret_cast<const uint32_t*>(from)[i]
               : size == 2 ? reinterpret_cast<const uint16_t*>(from)[i]
                           : reinterpret_cast<const uint8_t*>(from)[i];
  }
  if (size == 4) return {codes[0], codes[1], codes[2], codes[3]};
  if (size == 2) return {codes[0] | codes[1] << 16U, codes[2] | codes[3] << 16U};
  return {codes[0] | codes[1] << 8U | codes[2] << 16U | codes[3] << 24U};
}

__device__ __noinline__ void store_some(char* to, int size, int count, uint4 quad) {
  const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
#pragma unroll
  for (int i = 0; i < kQuad; ++i) {
    if (i >= count) break;
    if (size == 4) reinterpret_cast<uint32_t*>(to)[i] = words[i];
    if (size == 2) reinterpret_cast<uint16_t*>(to)[i] = static_cast<uint16_t>(words[i / 2] >> i % 2 * 16);
    if (size == 1) to[i] = static_cast<char>(words[0] >> i * 8);
  }
}

struct Codes {
  uint4 quads[2];

  template <int kSize>
  __device__ __forceinline__ uint32_t code(int i) const {
    const uint4& quad = quads[i / kQuad];
    const uint32_t words[] = {quad.x, quad.y, quad.z, quad.w};
    return words[i % kQuad * kSize / 4] >> i * kSize % 4 * 8;
  }

  template <bool kMayBeFp8>
  __device__ __forceinline__ void decode(DType dtype, Values& values) const {
    auto each = [&](auto decode) {
#pragma unroll
      for (int i = 0; i < 2 * kQuad; ++i) values[i] = decode(i);
    };
    if (dtype == DType::kFloat32) return each([&](int i) { return from_bits(code<4>(i)); });
    if (dtype == DType::kBFloat16) return each([&](int i) { return Pack<__nv_bfloat16>::decode(code<2>(i)); });
    if (!kMayBeFp8 || dtype == DType::kFloat16) return each([&](int i) { return Pack<__half>::decode(code<2>(i)); });
    each([&](int i) { return E4M3::decode(code<1>(i) & 0xFFU); });
  }

  template <class Encode>
  static __device__ __forceinline__ Codes of(const Values& values, const Encode& encode) {
    return {{encode(values), encode(values + kQuad)}};
  }

  template <class T>
  static __device__ __forceinline__ Codes rounded(const Values& values) {
    return of(values, [](const float* x) { return uint4{round_pair<T>(x[0], x[1]), round_pair<T>(x[2], x[3])}; });
  }

  template <bool kMayBeFp8>
  static __device__ __forceinline__ Codes encode(DType dtype, const Values& values) {
    if (dtype == DType::kFloat32) {
      return of(values,
                [](const float* x) { return uint4{to_bits(x[0]), to_bits(x[1]), to_bits(x[2]), to_bits(x[3])}; });
    }
    if (dtype == DType::kBFloat16) return rounded<__nv_bfloat16>(values);
    if (!kMayBeFp8 || dtype == DType::kFloat16) return rounded<__half>(values);
    return of(values, [](const float* x) {
      auto code = [&](int i) { return E4M3::cast(x[i], 1) << 8 * i; };
      return uint4{code(0) | code(1) | code(2) | code(3)};
    });
  }
};

// A lane's share of one block of an entry. `kPlain` promises BF16 throughout and no masters: with so few bytes to
// move, the choices among dtypes would set the pace.
template <Rule kRule, bool kPlain>
struct Share {
  static constexpr bool kNarrows = kRule == Rule::kAdam;
  const UpdateArgs& args;
  const UpdateArgs::Entry& entry;
  const Update<kRule>& update;
  int64_t first;  // element
  int left;       // from there to the end of the block or the tensor
  bool whole;     // whether the block is complete and aligned

  __device__ __forceinline__ DType dtype_of(Part part) const { return kPlain ? DType::kBFloat16 : args.dtypes[part]; }

  __device__ __forceinline__ bool has(Part part) const {
    if (kPlain) return part != kMaster;
    if (part == kSecond) return kRule == Rule::kAdam;
    if ((part == kMaster && !Update<kRule>::kReadsParam) || (part == kFirst && kRule == Rule::kScale)) return false;
    return entry.data[part] != nullptr;
  }

  __device__ __forceinline__ int size(Part part) const {
    return dtype_of(part) == DType::kFloat32 ? 4 : (kNarrows && part >= kFirst && is_fp8(dtype_of(part)) ? 1 : 2);
  }

  __device__ __forceinline__ float* scale_inv(Part part) const {
    float* all = kNarrows && !kPlain && part >= kMaster ? entry.scale_invs[part - kMaster] : nullptr;
    return all != nullptr ? all + static_cast<uint64_t>(first) / UpdateArgs::kBlock : nullptr;
  }

  __device__ __forceinline__ Codes load(Part part) const {
    const int bytes = size(part);
    const char* from = static_cast<const char*>(entry.data[part]) + first * bytes;
    if (!whole) return {{load_some(from, bytes, left), load_some(from + kHalf * bytes, bytes, left - kHalf)}};
    if (bytes == 4) return {{reinterpret_cast<const uint4*>(from)[0], reinterpret_cast<const uint4*>(from)[32]}};
    if (bytes == 1)
      return {{{reinterpret_cast<const uint32_t*>(from)[0]}, {reinterpret_cast<const uint32_t*>(from)[32]}}};
    const uint2 low = reinterpret_cast<const uint2*>(from)[0], high = reinterpret_cast<const uint2*>(from)[32];
    return {{{low.x, low.y}, {high.x, high.y}}};
  }

  __device__ __forceinline__ void store(Part part, const Codes& codes) const {
    const int bytes = size(part);
    char* to = static_cast<char*>(entry.data[part]) + first * bytes;
    auto each = [&](auto store_quad) { store_quad(0, codes.quads[0]), store_quad(1, codes.quads[1]); };
    if (!whole)
      return each([&](int q, uint4 quad) { store_some(to + q * kHalf * bytes, bytes, left - q * kHalf, quad); });
    if (bytes == 4) return each([&](int q, uint4 quad) { reinterpret_cast<uint4*>(to)[32 * q] = quad; });
    if (bytes == 2) return each([&](int q, uint4 quad) { reinterpret_cast<uint2*>(to)[32 * q] = {quad.x, quad.y}; });
    each([&](int q, uint4 quad) { reinterpret_cast<uint32_t*>(to)[32 * q] = quad.x; });
  }

  template <Part kPart>
  __device__ __forceinline__ void decode(const Codes& codes, Values& values) const {
    codes.decode<kNarrows && kPart >= kFirst>(dtype_of(kPart), values);
    if (const float* by = scale_inv(kPart)) {
#pragma unroll
      for (float& value : values) value *= *by;
    }
  }

  template <Part kPart>
  __device__ __forceinline__ void write(Values& values) const {
    if (!has(kPart)) return;
    const DType dtype = dtype_of(kPart);
    if (kNarrows && kPart >= kMaster && dtype != DType::kFloat32) {
      const Narrowing narrowing(dtype);
      if (float* stored = scale_inv(kPart)) {
        uint32_t amax = 0;
#pragma unroll
        for (const float value : values) amax = max(amax, magnitude_bits(value));
#pragma unroll
        for (int distance = 16; distance > 0; distance /= 2)
          amax = max(amax, __shfl_xor_sync(kFullWarp, amax, distance));
        const float by = narrowing.scale_inv(amax), scale = 1 / by;
        if (threadIdx.x % 32 == 0) *stored = by;
#pragma unroll
        for (float& value : values) value = narrowing.scaled(kPart, value, scale);
      }
#pragma unroll
      for (int i = 0; i < 2 * kQuad; ++i) {
        values[i] = narrowing.round(values[i], update.noise(kPart, first + i / kQuad * kHalf + i % kQuad));
      }
    }
    store(kPart, Codes::encode < kNarrows && kPart >= kFirst > (dtype, values));
  }

  __device__ __forceinline__ float rounded_like_param(float value) const {
    if (dtype_of(kParam) == DType::kFloat32) return value;
    return dtype_of(kParam) == DType::kBFloat16 ? __bfloat162float(__float2bfloat16_rn(value))
                                                : __half2float(__float2half_rn(value));
  }

  __device__ __forceinline__ void follow_param(const Codes& codes, Values& master) const {
    Values param;
    decode<kParam>(codes, param);
    const float* by = scale_inv(kMaster);
#pragma unroll
    for (int i = 0; i < 2 * kQuad; ++i) {
      const float slack = by != nullptr ? master_slack(master[i], *by) : 0.0F;
      const float least = rounded_like_param(master[i] - slack), most = rounded_like_param(master[i] + slack);
      master[i] = followed(master[i], param[i], least, most);
    }
  }

  __device__ __forceinline__ void step() const {
    const bool has_remainder = kNarrows && has(kMaster) && args.has_remainder();
    const bool reads_param = Update<kRule>::kReadsParam && (!has(kMaster) || has_remainder);
    const bool follows = has(kMaster) && !has_remainder && args.follow_param && has(kParam);
    // All the loads start before the first is decoded.
    Codes codes[kParts];
    codes[kGradient] = load(kGradient);
    if (reads_param || follows) codes[kParam] = load(kParam);
    if (has(kMaster)) codes[kMaster] = load(kMaster);
    if (has(kFirst)) codes[kFirst] = load(kFirst);
    if (has(kSecond)) codes[kSecond] = load(kSecond);

    Values gradient, param = {}, moment = {}, second = {};
    decode<kGradient>(codes[kGradient], gradient);
    if (reads_param) decode<kParam>(codes[kParam], param);
    if (has_remainder) {
#pragma unroll
      for (int i = 0; i < 2 * kQuad; ++i) param[i] = join_remainder(param[i], codes[kMaster].template code<2>(i));
    } else if (has(kMaster)) {
      decode<kMaster>(codes[kMaster], param);
      if (follows) follow_param(codes[kParam], param);
    }
    if (has(kFirst)) decode<kFirst>(codes[kFirst], moment);
    if (has(kSecond)) decode<kSecond>(codes[kSecond], second);

#pragma unroll
    for (int i = 0; i < 2 * kQuad; ++i) {
      if (kRule == Rule::kScale && args.overflow != nullptr && !is_finite(gradient[i])) *args.overflow = 1;
      update(gradient[i], param[i], moment[i], second[i]);
    }
    if (!whole) {  // with an eps of 0 the padding would turn to NaN, and spoil a master's scale
#pragma unroll
      for (int i = 0; i < 2 * kQuad; ++i) param[i] = i / kQuad * kHalf + i % kQuad < left ? param[i] : 0.0F;
    }

    if (has_remainder) {
      store(kMaster, Codes::of(param, [](const float* x) {
              auto low = [&](int i) { return is_finite(x[i]) ? to_bits(x[i]) & 0xFFFFU : 0U; };
              return uint4{low(0) | low(1) << 16U, low(2) | low(3) << 16U};
            }));
#pragma unroll
      for (float& value : param) value = without_remainder(value);
    }
    write<kParam>(param);
    if (!has_remainder) write<kMaster>(param);
    write<kFirst>(moment);
    write<kSecond>(second);
  }
};

template <Rule kRule, bool kPlain>
__global__ void __launch_bounds__(kThreads, kRule == Rule::kAdam && !kPlain ? 3 : 4)
    update_kernel(const __grid_constant__ UpdateArgs args) {
  if (args.skips()) return;
  const auto& entry = find_entry(args.entries, args.count, &UpdateArgs::Entry::first_chunk, blockIdx.x);
  const Update<kRule> update(args, entry);
  uintptr_t addresses = 0;
#pragma unroll
  for (const void* data : entry.data) addresses |= reinterpret_cast<uintptr_t>(data);
  const int64_t begin = (blockIdx.x - entry.first_chunk) * UpdateArgs::kChunk;
  const auto count = static_cast<int>(lesser(UpdateArgs::kChunk, entry.elements - begin));
#pragma unroll 1
  for (int start = threadIdx.x / 32 * UpdateArgs::kBlock; start < count; start += kWarps * UpdateArgs::kBlock) {
    const int first = start + threadIdx.x % 32 * kQuad;
    const bool whole = addresses % 16 == 0 && start + UpdateArgs::kBlock <= count;
    Share<kRule, kPlain>{args, entry, update, begin + first, count - first, whole}.step();
  }
}

}  // namespace

void run(Cuda cuda, const RowNormsArgs& args) {
  launch(cuda, "squares", squares_kernel, {blocks_for(args.parts), kThreads}, args);
  launch(cuda, "norms", norms_kernel, {blocks_for(ceil_div(args.rows, kWarps)), kThreads}, args);
}

void run(Cuda cuda, const UpdateArgs& args) {
  const Launch shape{blocks_for(args.chunks), kThreads};
  auto is_bf16 = [&](Part part) { return args.dtypes[part] == DType::kBFloat16; };
  const bool plain = is_bf16(kGradient) && is_bf16(kParam) && is_bf16(kFirst) && is_bf16(kSecond) &&
                     std::none_of(args.entries, args.entries + args.count,
                                  [](const auto& entry) { return entry.data[kMaster] != nullptr; });
  if (args.rule == Rule::kAdam && plain) return launch(cuda, "update", update_kernel<Rule::kAdam, true>, shape, args);
  with_rule(args.rule, [&]<Rule kRule>() { launch(cuda, "update", update_kernel<kRule, false>, shape, args); });
}

}  // namespace octavo
