// A warp's update of 256 elements, in any of the dtypes of contracts/multi_tensor.h.
#pragma once

#include <algorithm>

#include "contracts/multi_tensor.h"
#include "cuda/common/common.cuh"

namespace octavo {

// A warp updates one block at a time. A lane has two quads of elements, half a block apart, so that each access of the
// warp is contiguous whatever the dtype.
inline constexpr int kQuad = 4, kHalf = UpdateArgs::kBlock / 2;
using Values = float[2 * kQuad];

// A quad's codes lie in the first words of a uint4. These are for the quads that are cut short or misaligned.
inline __device__ __noinline__ uint4 load_some(const char* from, int size, int count) {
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

inline __device__ __noinline__ void store_some(char* to, int size, int count, uint4 quad) {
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

// What a kernel is promised of its entries.
enum class Dtypes : uint8_t {
  kAny,
  kUnscaled,  // no state has scales, so the halves of a block may lie apart
  kPlain,     // BF16 throughout and no masters: with so few bytes to move, the choices among dtypes would set the pace
};

// A lane's share of one block of an entry. A `Param` promises that there is a parameter, of that type.
template <Rule kRule, Dtypes kDtypes, class Param = void>
struct Share {
  static constexpr bool kNarrows = kRule == Rule::kAdam, kPlain = kDtypes == Dtypes::kPlain;
  static constexpr bool kScales = kNarrows && kDtypes == Dtypes::kAny;
  const UpdateSettings& args;
  const UpdateEntry& entry;
  const Update<kRule>& update;
  int64_t first;  // element
  int64_t apart;  // from there to the second quad, which is kHalf unless the block is whole
  int left;       // from the first element to the end of the block or the tensor
  bool whole;     // whether the block is complete and aligned

  __device__ __forceinline__ DType dtype_of(Part part) const {
    if (kPlain || (part == kParam && std::is_same_v<Param, __nv_bfloat16>)) return DType::kBFloat16;
    if (part == kParam && std::is_same_v<Param, __half>) return DType::kFloat16;
    return part == kParam && std::is_same_v<Param, float> ? DType::kFloat32 : args.dtypes[part];
  }

  __device__ __forceinline__ bool has(Part part) const {
    if (kPlain) return part != kMaster;
    if (part == kSecond) return kRule == Rule::kAdam;
    if (part == kParam && !std::is_void_v<Param>) return true;
    if ((part == kMaster && !Update<kRule>::kReadsParam) || (part == kFirst && kRule == Rule::kScale)) return false;
    return entry.data[part] != nullptr;
  }

  __device__ __forceinline__ int size(Part part) const {
    return dtype_of(part) == DType::kFloat32 ? 4 : (kScales && part >= kFirst && is_fp8(dtype_of(part)) ? 1 : 2);
  }

  __device__ __forceinline__ float* scale_inv(Part part) const {
    float* all = kScales && part >= kMaster ? entry.scale_invs[part - kMaster] : nullptr;
    return all != nullptr ? all + static_cast<uint64_t>(first) / UpdateArgs::kBlock : nullptr;
  }

  __device__ __forceinline__ Codes load(Part part) const {
    const int bytes = size(part);
    const char* from = static_cast<const char*>(entry.data[part]) + first * bytes;
    if (!whole) return {{load_some(from, bytes, left), load_some(from + kHalf * bytes, bytes, left - kHalf)}};
    const char* next = from + apart * bytes;
    if (bytes == 4) return {{*reinterpret_cast<const uint4*>(from), *reinterpret_cast<const uint4*>(next)}};
    if (bytes == 1) return {{{*reinterpret_cast<const uint32_t*>(from)}, {*reinterpret_cast<const uint32_t*>(next)}}};
    const uint2 low = *reinterpret_cast<const uint2*>(from), high = *reinterpret_cast<const uint2*>(next);
    return {{{low.x, low.y}, {high.x, high.y}}};
  }

  __device__ __forceinline__ void store(Part part, const Codes& codes) const {
    const int bytes = size(part);
    char* to = static_cast<char*>(entry.data[part]) + first * bytes;
    auto each = [&](auto store_quad) { store_quad(0, codes.quads[0]), store_quad(1, codes.quads[1]); };
    if (!whole)
      return each([&](int q, uint4 quad) { store_some(to + q * kHalf * bytes, bytes, left - q * kHalf, quad); });
    if (bytes == 4) return each([&](int q, uint4 quad) { *reinterpret_cast<uint4*>(to + q * apart * 4) = quad; });
    if (bytes == 2)
      return each([&](int q, uint4 quad) { *reinterpret_cast<uint2*>(to + q * apart * 2) = {quad.x, quad.y}; });
    each([&](int q, uint4 quad) { *reinterpret_cast<uint32_t*>(to + q * apart * 1) = quad.x; });
  }

  template <Part kPart>
  __device__ __forceinline__ void decode(const Codes& codes, Values& values) const {
    codes.decode<kScales && kPart >= kFirst>(dtype_of(kPart), values);
    if (const float* by = scale_inv(kPart)) {
#pragma unroll
      for (float& value : values) value *= *by;
    }
  }

  template <Part kPart>
  __device__ __forceinline__ void write(Values& values) const {
    if (!has(kPart)) return;
    const DType dtype = dtype_of(kPart);
    if (kNarrows && dtype != DType::kFloat32) {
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
        values[i] = narrowing.round(values[i], update.noise(kPart, first + i / kQuad * apart + i % kQuad));
      }
    }
    store(kPart, Codes::encode<(kScales && kPart >= kFirst)>(dtype, values));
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

  // Shows the parameter's new codes to `observe`.
  template <class Observe>
  __device__ __forceinline__ void step(const Observe& observe) const {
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
    if (has(kParam)) {
      const Codes stored = Codes::encode<false>(dtype_of(kParam), param);
      store(kParam, stored);
      observe(stored);
    }
    if (!has_remainder) write<kMaster>(param);
    write<kFirst>(moment);
    write<kSecond>(second);
  }
};

template <class Args>
bool is_plain_adam(const Args& args) {
  auto is_bf16 = [&](Part part) { return args.dtypes[part] == DType::kBFloat16; };
  return args.rule == Rule::kAdam && is_bf16(kGradient) && is_bf16(kParam) && is_bf16(kFirst) && is_bf16(kSecond) &&
         std::none_of(args.entries, args.entries + args.count,
                      [](const UpdateEntry& entry) { return entry.data[kMaster] != nullptr; });
}

}  // namespace octavo
