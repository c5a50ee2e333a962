// How results leave the Hopper GEMM: each consumer warp fills a buffer in shared memory, and TMA stores it.
#pragma once

#include "cuda/sm90/gemm/config.cuh"

namespace octavo::sm90 {

// A warp's ring of buffers, each of 16 rows of 128 bytes.
template <class C>
class StorePipeline {
 public:
  explicit __device__ StorePipeline(uint8_t* buffers) : buffers_(buffers) {}

  // The next buffer, once TMA has read what it held. Follow each call with one of the two commits.
  __device__ __forceinline__ uint8_t* acquire() {
    tma_store_wait<C::kStoreBuffers - 1>();
    __syncwarp();
    current_ = current_ + 1 == C::kStoreBuffers ? 0 : current_ + 1;
    return buffers_ + current_ * kStoreBufferBytes;
  }

  __device__ __forceinline__ void commit(const CUtensorMap& map, int3 at,
                                         CacheHint hint = CacheHint::kEvictNormal) const {
    tma_store_fence();
    __syncwarp();
    if (elect_one()) tma_store(map, at, shared_address(buffers_ + current_ * kStoreBufferBytes), hint);
    tma_store_commit();
  }

  // acquire() counts commits, so a buffer that TMA does not store needs one too.
  __device__ __forceinline__ void commit_nothing() const { tma_store_commit(); }

  // The buffers of all warps as one object, for an epilogue that leaves none to TMA.
  template <class Shared>
  __device__ __forceinline__ Shared& of_all_warps() const {
    constexpr int kBytesOfWarp = C::kStoreBuffers * kStoreBufferBytes;
    static_assert(sizeof(Shared) <= kConsumerWarps * kBytesOfWarp);
    return *reinterpret_cast<Shared*>(buffers_ - threadIdx.x / 32 * kBytesOfWarp);
  }

 private:
  uint8_t* buffers_;
  unsigned current_ = 0;
};

}  // namespace octavo::sm90
