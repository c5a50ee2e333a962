// What the CUDA kernels share: element types, 8-element packs, reductions and launches.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <type_traits>

#include "cuda/common/shared_memory.h"
#include "formats/dtype.h"
#include "runtime/cuda_status.h"
#include "runtime/device.h"

namespace octavo {

inline constexpr unsigned kFullWarp = 0xFFFFFFFFU;
inline constexpr int kPack = 8;

// Calls body.operator()<T>() with the element type of a float dtype.
template <class Body>
void with_float_type(DType dtype, const Body& body) {
  switch (dtype) {
    case DType::kFloat32:
      return body.template operator()<float>();
    case DType::kFloat16:
      return body.template operator()<__half>();
    default:
      return body.template operator()<__nv_bfloat16>();
  }
}

// Two values rounded to a 16-bit type, the first in the low half.
template <class T>
__device__ __forceinline__ uint32_t round_pair(float low, float high) {
  uint32_t word;
  if constexpr (std::is_same_v<T, __half>) {
    const __half2 pair = __floats2half2_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  } else {
    const __nv_bfloat162 pair = __floats2bfloat162_rn(low, high);
    memcpy(&word, &pair, sizeof word);
  }
  return word;
}

// Eight consecutive elements, held as words so that they stay in registers and move in 16-byte accesses.
template <class T>
struct alignas(16) Pack {
  static constexpr int kWords = kPack * sizeof(T) / 4;
  uint32_t words[kWords];

  static __device__ __forceinline__ Pack round(const float (&values)[kPack]) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < kWords; ++w) {
      if constexpr (sizeof(T) == 4) {
        pack.words[w] = to_bits(values[w]);
      } else {
        pack.words[w] = round_pair<T>(values[2 * w], values[2 * w + 1]);
      }
    }
    return pack;
  }

  static __device__ __forceinline__ float decode(uint32_t bits) {
    if constexpr (std::is_same_v<T, __half>) return __half2float(__ushort_as_half(static_cast<uint16_t>(bits)));
    return from_bits(sizeof(T) == 4 ? bits : bits << 16U);
  }

  __device__ __forceinline__ float operator[](int i) const {
    if constexpr (sizeof(T) == 4) {
      return decode(words[i]);
    } else {
      return decode(i % 2 == 0 ? words[i / 2] : words[i / 2] >> 16U);
    }
  }

  static __device__ __forceinline__ Pack load(const T* from) {
    Pack pack;
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      const uint4 quad = reinterpret_cast<const uint4*>(from)[w / 4];
      pack.words[w] = quad.x, pack.words[w + 1] = quad.y, pack.words[w + 2] = quad.z, pack.words[w + 3] = quad.w;
    }
    return pack;
  }

  __device__ __forceinline__ void store(T* to) const {
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      reinterpret_cast<uint4*>(to)[w / 4] = {words[w], words[w + 1], words[w + 2], words[w + 3]};
    }
  }

  // For global memory. The compiler may split a plain store into four, each of which takes its own way to the L2 cache.
  __device__ __forceinline__ void store_global(T* to) const {
#pragma unroll
    for (int w = 0; w < kWords; w += 4) {
      __stwb(reinterpret_cast<uint4*>(to) + w / 4, {words[w], words[w + 1], words[w + 2], words[w + 3]});
    }
  }

  // The slow ways, for the first `count` elements at any address. They are calls, to keep the kernels small.
  static __device__ __noinline__ Pack load_some(const T* from, int count) {
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = i < count ? static_cast<float>(from[i]) : 0.0F;
    return round(values);
  }

  static __device__ __noinline__ void store_some(Pack pack, T* to, int count) {
#pragma unroll
    for (int i = 0; i < kPack; ++i) {
      if (i < count) to[i] = static_cast<T>(pack[i]);
    }
  }

  static __device__ __noinline__ Pack keep_some(Pack pack, int count) {
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = i < count ? pack[i] : 0.0F;
    return round(values);
  }

  // `whole` says that every pack is complete and aligned.
  static __device__ __forceinline__ Pack load(const T* from, int count, bool whole) {
    return whole ? load(from) : load_some(from, count);
  }

  __device__ __forceinline__ void store(T* to, int count, bool whole) const {
    whole ? store_global(to) : store_some(*this, to, count);
  }
};

// How many of the eight elements from `start` on lie below `end`.
__device__ __forceinline__ int pack_count(int64_t start, int64_t end) {
  return static_cast<int>(greater<int64_t>(lesser<int64_t>(end - start, kPack), 0));
}

// The maximum over the lanes whose numbers differ only in the bits from `first` to below `end`.
__device__ __forceinline__ uint32_t lanes_max(uint32_t bits, int first, int end) {
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    if (distance >= first && distance < end) bits = max(bits, __shfl_xor_sync(kFullWarp, bits, distance));
  }
  return bits;
}

// The maximum of number lane % 4 over `lanes` neighbours. Each exchange halves the numbers that a lane looks after.
__device__ __forceinline__ uint32_t spread_max(const uint32_t (&bits)[4], int lanes) {
  auto exchange = [](uint32_t low, uint32_t high, unsigned bit) {
    const bool upper = (threadIdx.x & bit) != 0;
    return max(upper ? high : low, __shfl_xor_sync(kFullWarp, upper ? low : high, bit));
  };
  const uint32_t first = exchange(bits[0], bits[1], 1), second = exchange(bits[2], bits[3], 1);
  return lanes_max(exchange(first, second, 2), 4, lanes);
}

// Starts a line's way into the L2 cache, which takes no registers.
__device__ __forceinline__ void prefetch(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

// The largest magnitude of the packs it has seen. It compares bits, so NaN wins over Inf.
template <class T>
class Amax {
 public:
  __device__ __forceinline__ void add(uint32_t word) {
    bits_ = sizeof(T) == 4 ? max(bits_, word & 0x7FFFFFFFU) : __vmaxu2(bits_, word & 0x7FFF7FFFU);
  }

  __device__ __forceinline__ void add(const Amax& other) { add(other.bits_); }

  __device__ __forceinline__ void add(const Pack<T>& pack) {
#pragma unroll
    for (const uint32_t word : pack.words) add(word);
  }

  // Those of the magnitude in FP32.
  __device__ __forceinline__ uint32_t bits() const {
    return magnitude_bits(Pack<T>::decode(sizeof(T) == 4 ? bits_ : max(bits_ & 0xFFFFU, bits_ >> 16U)));
  }

  // A whole warp calls this. `seen` is an earlier value of *amax, which spares most warps the atomic.
  __device__ __forceinline__ void fold_into(float* amax, float seen) const {
    const uint32_t bits = lanes_max(this->bits(), 1, 32);
    if (threadIdx.x % 32 == 0 && bits > to_bits(seen)) atomicMax(reinterpret_cast<unsigned*>(amax), bits);
  }

 private:
  uint32_t bits_ = 0;
};

// An earlier value of an amax that may be null, for Amax::fold_into().
__device__ __forceinline__ float peek(const float* amax) {
  return amax != nullptr ? *static_cast<const volatile float*>(amax) : 0.0F;
}

__device__ __forceinline__ float warp_sum(float value) {
#pragma unroll
  for (int distance = 16; distance > 0; distance /= 2) value += __shfl_xor_sync(kFullWarp, value, distance);
  return value;
}

inline bool is_aligned(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer) % 16 == 0; }

struct Launch {
  dim3 grid, block;
  size_t shared_bytes = 0;
  bool clustered = false;  // for launch_early(): the blocks along x form one cluster
};

inline unsigned blocks_for(int64_t count) {
  if (count > 0x7FFFFFFF) fail(OCTAVO_UNSUPPORTED, "the tensors need ", count, " thread blocks, past CUDA's 2^31");
  return static_cast<unsigned>(count);
}

// The arguments must have the very types of the kernel's parameters.
template <class... Arguments>
void submit(Cuda cuda, const char* name, void (*kernel)(Arguments...), const Launch& shape, bool early,
            const Arguments&... arguments) {
  static_assert(sizeof...(Arguments) <= Launches::kMostArguments);
  const KernelLaunch described{name,
                               reinterpret_cast<const void*>(kernel),
                               {shape.grid.x, shape.grid.y, shape.grid.z},
                               {shape.block.x, shape.block.y, shape.block.z},
                               static_cast<unsigned>(shape.shared_bytes),
                               early && shape.clustered ? shape.grid.x : 0,
                               early};
  cuda.stream.launch(described, std::array{bytes_of(arguments)...});
}

template <class... Parameters>
void launch(Cuda cuda, const char* name, void (*kernel)(Parameters...), const Launch& shape,
            const std::type_identity_t<Parameters>&... arguments) {
  if (shape.grid.x == 0 || shape.grid.y == 0) return;
  if (shape.shared_bytes > 48 * 1024)
    allow_shared_bytes(name, reinterpret_cast<const void*>(kernel), shape.shared_bytes);
  submit(cuda, name, kernel, shape, false, arguments...);
}

}  // namespace octavo
