// Cross entropy. A block takes one row and reads it once per pass. A row starts anywhere, so it is cut at the packs of
// the whole matrix: up to 7 single elements, then aligned packs, then up to 7 single elements.
#include "contracts/cross_entropy.h"
#include "cuda/common/common.cuh"

namespace octavo {
namespace {

constexpr int kThreads = 256, kWarps = kThreads / 32;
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

template <class T, bool kCapped>
__global__ void __launch_bounds__(kThreads) cross_entropy_kernel(const CrossEntropyArgs args) {
  __shared__ Partial warps[kWarps];
  const Labels& labels = args.labels;
  const int64_t index = blockIdx.x, id = labels[index];
  if (id == labels.ignored_id) {
    if (threadIdx.x == 0 && args.losses != nullptr) args.losses[index] = 0;
    return;
  }
  const T* logits = static_cast<const T*>(args.logits);
  const Row row(index, args.columns);
  auto cap = [&](float logit) { return kCapped ? capped_logit(logit, args.softcap) : logit; };
  Partial partial = Partial::empty();
  if (const int64_t place = row.single(); place >= 0) {
    const float logit = cap(static_cast<float>(logits[place]));
    partial.raise_to(logit);
    partial.add(logit);
  }
#pragma unroll 4
  for (int64_t place = row.packs_begin + threadIdx.x * kPack; place < row.packs_end; place += kThreads * kPack) {
    const auto pack = Pack<T>::load(logits + place);
    float values[kPack];
#pragma unroll
    for (int i = 0; i < kPack; ++i) values[i] = cap(pack[i]);
    float top = values[0];
#pragma unroll
    for (int i = 1; i < kPack; ++i) top = fmaxf(top, values[i]);
    partial.raise_to(top);
#pragma unroll
    for (int i = 0; i < kPack; ++i) partial.add(values[i]);
  }
  partial.merge_warp();
  if (threadIdx.x % 32 == 0) warps[threadIdx.x / 32] = partial;
  __syncthreads();
  if (threadIdx.x >= 32) return;
  partial = threadIdx.x < kWarps ? warps[threadIdx.x] : Partial::empty();
  partial.merge_warp();
  if (threadIdx.x != 0) return;

  const bool valid = labels.in_vocabulary(id);
  const float sum = valid ? partial.sum : NAN;  // which reaches the loss and every gradient of the row
  const float chosen = args.holds(id) ? cap(static_cast<float>(logits[row.begin + id - args.first_column])) : 0;
  args.store(index, partial.largest, sum, chosen, partial.total);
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

// dx may be the logits, so no load can move above a store. A thread therefore loads several packs first.
template <class T, bool kCapped>
__global__ void __launch_bounds__(kThreads) cross_entropy_backward_kernel(const CrossEntropyBackwardArgs args) {
  const T* logits = static_cast<const T*>(args.logits);
  T* dx = static_cast<T*>(args.dx);
  const int64_t index = blockIdx.x, id = args.labels[index];
  const Row row(index, args.columns);
  const int64_t single = row.single(), first = row.packs_begin + threadIdx.x * kPack;
  if (id == args.labels.ignored_id) {
    if (single >= 0) dx[single] = static_cast<T>(0.0F);
    for (int64_t place = first; place < row.packs_end; place += kThreads * kPack) Pack<T>{}.store_global(dx + place);
    return;
  }
  const RowGradient gradient(args, index);
  // A target in other columns falls outside this row's places.
  const int64_t target = args.labels.in_vocabulary(id) ? row.begin + id - args.first_column : -1;
  if (single >= 0)
    dx[single] = static_cast<T>(gradient.of<kCapped>(static_cast<float>(logits[single]), single == target));
  constexpr int kStep = kThreads * kPack;
  for (int64_t start = first; start < row.packs_end; start += kPacksInFlight * kStep) {
    Pack<T> packs[kPacksInFlight] = {};
#pragma unroll
    for (int turn = 0; turn < kPacksInFlight; ++turn) {
      if (start + turn * kStep < row.packs_end) packs[turn] = Pack<T>::load(logits + start + turn * kStep);
    }
#pragma unroll
    for (int turn = 0; turn < kPacksInFlight; ++turn) {
      const int64_t place = start + turn * kStep;
      if (place >= row.packs_end) continue;
      const int hit = target >= place && target < place + kPack ? static_cast<int>(target - place) : -1;
      float values[kPack];
#pragma unroll
      for (int i = 0; i < kPack; ++i) values[i] = gradient.of<kCapped>(packs[turn][i], i == hit);
      Pack<T>::round(values).store_global(dx + place);
    }
  }
}

}  // namespace

void run(Cuda cuda, const CrossEntropyArgs& args) {
  with_float_type(args.dtype, [&]<class T>() {
    const auto kernel = args.softcap != 0 ? cross_entropy_kernel<T, true> : cross_entropy_kernel<T, false>;
    launch(cuda, "cross_entropy", kernel, {blocks_for(args.rows), kThreads}, args);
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
