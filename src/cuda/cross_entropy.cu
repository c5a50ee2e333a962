// Cross entropy. A block takes one row and reads it once per pass. A row starts anywhere, so it is cut at the packs of
// the whole matrix: up to 7 single elements, then aligned packs, then up to 7 single elements.
//
// A forward pass that also gives the gradient holds as much of the row as fits in shared memory, and finds the rest in
// the L2 cache.
#include "contracts/cross_entropy.h"
#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256, kMostThreads = 1024;
constexpr int kTotalThreads = 1024;
constexpr int kPacksInFlight = 4;

// Places in the whole matrix.
struct Row {
  __device__ Row(int64_t row, int64_t columns)
      : begin(row * columns),
        end(begin + columns),
        packs_begin(lesser(round_up(begin, kPack), end)),
        packs_end(greater(end / kPack * kPack, packs_begin)) {}

  // The single element that this thread takes, or -1.
  __device__ int64_t single() const {
    const int64_t head = begin + threadIdx.x;
    const int64_t place = head < packs_begin ? head : head + (packs_end - packs_begin);
    return place < end ? place : -1;
  }

  int64_t begin, end, packs_begin, packs_end;
};

// Of some logits: the largest, the sum of exp(x - largest), and the plain sum. `largest` starts finite, so that logits
// of -Inf add 0 instead of NaN.
struct Partial {
  float largest, sum, total;

  static __device__ __forceinline__ Partial empty() { return {-kLargestFloat, 0, 0}; }

  __device__ __forceinline__ void raise_to(float value) {
    const float raised = fmaxf(largest, value);
    sum *= exponential(largest - raised);
    largest = raised;
  }

  // After raise_to(logit).
  __device__ __forceinline__ void add(float logit) {
    sum += exponential(logit - largest);
    total += logit;
  }

  // Leaves the whole warp's in each lane.
  __device__ __forceinline__ void merge_warp() {
    float top = largest;
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) top = fmaxf(top, __shfl_xor_sync(kFullWarp, top, distance));
    raise_to(top);
    sum = warp_sum(sum);
    total = warp_sum(total);
  }
};

constexpr int kWarpsBytes = kMostThreads / 32 * sizeof(Partial);
static_assert(kWarpsBytes % 32 == 0);

// Calls body(place, load(place)) for the thread's packs. dx may be the logits, so no load can move above a store. A
// thread therefore loads several packs first.
template <class T, class Load, class Body>
__device__ __forceinline__ void for_each_pack(const Row& row, const Load& load, const Body& body) {
  const int step = static_cast<int>(blockDim.x) * kPack;
  for (int64_t start = row.packs_begin + threadIdx.x * kPack; start < row.packs_end; start += kPacksInFlight * step) {
    Pack<T> packs[kPacksInFlight] = {};
#pragma unroll
    for (int turn = 0; turn < kPacksInFlight; ++turn) {
      if (start + turn * step < row.packs_end) packs[turn] = load(start + turn * step);
    }
#pragma unroll
    for (int turn = 0; turn < kPacksInFlight; ++turn) {
      if (start + turn * step < row.packs_end) body(start + turn * step, packs[turn]);
    }
  }
}

template <class T>
__device__ __forceinline__ void write_zeros(const Row& row, T* dx) {
  if (const int64_t single = row.single(); single >= 0) dx[single] = static_cast<T>(0.0F);
  for (int64_t place = row.packs_begin + threadIdx.x * kPack; place < row.packs_end; place += blockDim.x * kPack) {
    Pack<T>{}.store_global(dx + place);
  }
}

template <class T, bool kCapped, class Args, class Load>
__device__ __forceinline__ void write_gradient(const Args& args, const Row& row, int64_t id,
                                               const RowGradient& gradient, const Load& load) {
  T* dx = static_cast<T*>(args.dx);
  // A target in other columns falls outside this row's places.
  const int64_t target = args.labels.in_vocabulary(id) ? row.begin + id - args.first_column : -1;
  if (const int64_t single = row.single(); single >= 0) {
    const auto logit = static_cast<float>(static_cast<const T*>(args.logits)[single]);
    dx[single] = static_cast<T>(gradient.of<kCapped>(logit, single == target));
  }
  for_each_pack<T>(row, load, [&](int64_t place, const Pack<T>& pack) {
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = gradient.of<kCapped>(pack[i], false);
    if (target >= place && target < place + kPack) {
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = gradient.of<kCapped>(pack[i], place + i == target);
    }
    Pack<T>::round(values).store_global(dx + place);
  });
}

// Shared memory has each warp's Partial, and then room for the first `held` elements of the row's packs.
template <class T, bool kCapped>
__global__ void __launch_bounds__(kMostThreads) cross_entropy_kernel(const CrossEntropyArgs args, int held) {
  extern __shared__ uint4 shared[];
  auto* warps = reinterpret_cast<Partial*>(shared);
  T* room = reinterpret_cast<T*>(shared + kWarpsBytes / sizeof(uint4));
  const Labels& labels = args.labels;
  const int64_t index = blockIdx.x, id = labels[index];
  const Row row(index, args.columns);
  if (id == labels.ignored_id) {
    if (threadIdx.x == 0 && args.losses != nullptr) args.losses[index] = 0;
    if (args.dx != nullptr) write_zeros(row, static_cast<T*>(args.dx));
    return;
  }
  const T* logits = static_cast<const T*>(args.logits);
  auto cap = [&](float logit) { return kCapped ? capped_logit(logit, args.softcap) : logit; };
  auto load = [&](int64_t place) { return Pack<T>::load(logits + place); };
  const bool has_target = threadIdx.x == 0 && args.holds(id);
  const float chosen = has_target ? cap(static_cast<float>(logits[row.begin + id - args.first_column])) : 0;
  Partial partial = Partial::empty();
  if (const int64_t place = row.single(); place >= 0) {
    const float logit = cap(static_cast<float>(logits[place]));
    partial.raise_to(logit);
    partial.add(logit);
  }
  for_each_pack<T>(row, load, [&](int64_t place, const Pack<T>& pack) {
    if (place - row.packs_begin < held) pack.store(room + (place - row.packs_begin));
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = cap(pack[i]);
    float top = values[0];
#pragma unroll
    for (int i = 1; i < kPack; ++i) top = fmaxf(top, values[i]);
    partial.raise_to(top);
#pragma unroll
    for (int i = 0; i < kPack; ++i) partial.add(values[i]);
  });
  partial.merge_warp();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = partial;
  __syncthreads();
  partial = threadIdx.x % 32 < blockDim.x / 32 ? warps[threadIdx.x % 32] : Partial::empty();
  partial.merge_warp();

  const float sum =
      labels.in_vocabulary(id) ? partial.sum : NAN;  // which reaches the loss and every gradient of the row
  if (threadIdx.x == 0) args.store(index, partial.largest, sum, chosen, partial.total);
  if (args.dx == nullptr) return;
  write_gradient<T, kCapped>(
      args, row, id, {labels, args.softcap, partial.largest, sum, args.gain}, [&](int64_t place) {
        return place - row.packs_begin < held ? Pack<T>::load(room + (place - row.packs_begin)) : load(place);
      });
}

// One block, which sums in FP64 and in a fixed order.
__global__ void __launch_bounds__(kTotalThreads) total_loss_kernel(const TotalLossArgs args) {
  __shared__ double totals[kTotalThreads], counts[kTotalThreads];
  double total = 0, count = 0;
  for (int64_t row = threadIdx.x; row < args.rows; row += kTotalThreads) {
    total += args.losses[row];
    count += args.labels[row] != args.labels.ignored_id ? 1 : 0;
  }
  totals[threadIdx.x] = total;
  counts[threadIdx.x] = count;
  for (unsigned half = kTotalThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) {
      totals[threadIdx.x] += totals[threadIdx.x + half];
      counts[threadIdx.x] += counts[threadIdx.x + half];
    }
  }
  if (threadIdx.x == 0) args.store(totals[0], counts[0]);
}

template <class T, bool kCapped>
__global__ void __launch_bounds__(kThreads) cross_entropy_backward_kernel(const CrossEntropyBackwardArgs args) {
  const int64_t index = blockIdx.x, id = args.labels[index];
  const Row row(index, args.columns);
  if (id == args.labels.ignored_id) return write_zeros(row, static_cast<T*>(args.dx));
  write_gradient<T, kCapped>(args, row, id, {args, index},
                             [&](int64_t place) { return Pack<T>::load(static_cast<const T*>(args.logits) + place); });
}

int64_t most_shared_bytes() {
  int device = 0, bytes = 0;
  check_cuda(cudaGetDevice(&device), "cross_entropy");
  check_cuda(cudaDeviceGetAttribute(&bytes, cudaDevAttrMaxSharedMemoryPerBlockOptin, device), "cross_entropy");
  return bytes;
}

}  // namespace

void run(Cuda cuda, const CrossEntropyArgs& args) {
  with_float_type(args.dtype, [&]<class T>() {
    const auto kernel = args.softcap != 0 ? cross_entropy_kernel<T, true> : cross_entropy_kernel<T, false>;
    // Fewer long rows fit a multiprocessor, and each needs more threads to keep it busy.
    const int64_t bytes = args.columns * size_of(args.dtype);
    const unsigned threads = bytes <= 48 * 1024 ? kThreads : (bytes <= 112 * 1024 ? kMostThreads / 2 : kMostThreads);
    const int64_t room = args.dx != nullptr ? lesser(bytes, most_shared_bytes() - kWarpsBytes) : 0;
    const auto held = static_cast<int>(room / sizeof(Pack<T>) * kPack);
    launch(cuda, "cross_entropy", kernel, {blocks_for(args.rows), threads, kWarpsBytes + held * sizeof(T)}, args, held);
  });
}

void run(Cuda cuda, const TotalLossArgs& args) {
  launch(cuda, "total_loss", total_loss_kernel, {1, kTotalThreads}, args);
}

void run(Cuda cuda, const CrossEntropyBackwardArgs& args) {
  with_float_type(args.dtype, [&]<class T>() {
    const auto kernel =
        args.softcap != 0 ? cross_entropy_backward_kernel<T, true> : cross_entropy_backward_kernel<T, false>;
    launch(cuda, "cross_entropy_backward", kernel, {blocks_for(args.rows), kThreads}, args);
  });
}

}  // namespace octavo
