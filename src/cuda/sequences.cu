// The light kernels on sequences and on attention's rows. Most give a warp to each item.
#include "contracts/attention_rows.h"
#include "contracts/cudnn_attention.h"
#include "cuda/common/items.cuh"

namespace octavo {
namespace {

constexpr int kThreads = kItemThreads;

// One block, so that all its threads learn of a bad entry.
__global__ void __launch_bounds__(kThreads) sums_kernel(const __grid_constant__ MeasureArgs args) {
  bool bad = false;
  for (int64_t b = threadIdx.x; b < args.batch; b += kThreads) bad |= args.from_sums(b).is_bad();
  bad = __syncthreads_or(bad) != 0;
  for (int64_t b = threadIdx.x; b < args.batch; b += kThreads) args.spans[b] = bad ? Span::bad() : args.from_sums(b);
}

// A block for each sequence.
__global__ void __launch_bounds__(kThreads) padding_kernel(const __grid_constant__ MeasureArgs args) {
  int32_t length = 0;
  bool bad = false;
  for (int64_t first = 0; first < args.length; first += kThreads) {
    const int64_t position = first + threadIdx.x;
    bad |= position < args.length && args.follows_padding(blockIdx.x, position);
    length += __syncthreads_count(position < args.length && args.is_token(blockIdx.x, position));
  }
  if (length == 0 && args.needs_a_token) {
    bool has_token = false;
    for (int64_t b = threadIdx.x; b < args.batch; b += kThreads) has_token |= args.is_token(b, 0);
    bad |= __syncthreads_or(has_token) == 0;
  }
  bad = __syncthreads_or(bad) != 0;
  if (threadIdx.x == 0) args.spans[blockIdx.x] = bad ? Span::bad() : Span{0, length};
}

// A block for each line.
__global__ void __launch_bounds__(kThreads) huge_scores_kernel(const __grid_constant__ FindHugeScoresArgs args) {
  const AttentionProblem& p = args.problem;
  bool huge = false;
  for (int64_t head = 0; head < p.heads; ++head) {
    for (int64_t query = threadIdx.x; query < p.queries; query += kThreads) {
      const int64_t at = p.rows.at(blockIdx.x, query, head);
      huge |= !(fabsf(args.lse[at]) < FindHugeScoresArgs::kHugeLse);
      if (args.corrections != nullptr) args.corrections[at] = 1;
    }
  }
  huge = __syncthreads_or(huge) != 0;
  if (threadIdx.x != 0) return;
  args.queries[blockIdx.x] = {0, huge ? static_cast<int32_t>(p.queries) : 0};
  args.keys[blockIdx.x] = {0, huge ? static_cast<int32_t>(p.keys) : 0};
}

template <class T>
__global__ void __launch_bounds__(kThreads) deltas_kernel(const __grid_constant__ DeltasArgs args) {
  const AttentionProblem& p = args.problem;
  const int64_t row = own_item();
  if (row >= p.row_count()) return;
  const int64_t first = place_of_row(p, p.o, row);
  const T* o = static_cast<const T*>(args.o) + first;
  const T* d_o = static_cast<const T*>(args.d_o) + first;
  float sum = 0;
  for (int64_t c = threadIdx.x % 32; c < p.v_size; c += 32)
    sum += static_cast<float>(o[c]) * static_cast<float>(d_o[c]);
  sum = warp_sum(sum);
  if (threadIdx.x % 32 == 0) args.deltas[place_of_row(p, p.rows, row)] = sum;
}

// A block for each head.
__global__ void __launch_bounds__(kThreads) per_head_kernel(const __grid_constant__ PerHeadArgs args) {
  __shared__ float parts[kThreads];
  float result = args.neutral();
  for (int64_t token = threadIdx.x; token < args.count(); token += kThreads) {
    result = args.combine(result, args.term(blockIdx.x, token));
  }
  parts[threadIdx.x] = result;
  for (unsigned half = kThreads / 2; half > 0; half /= 2) {
    __syncthreads();
    if (threadIdx.x < half) parts[threadIdx.x] = args.combine(parts[threadIdx.x], parts[threadIdx.x + half]);
  }
  if (threadIdx.x == 0) args.results[blockIdx.x] = parts[0];
}

}  // namespace

void run(Cuda cuda, const MeasureArgs& args) {
  if (args.sums != nullptr) return launch(cuda, "measure_sequences", sums_kernel, {1, kThreads}, args);
  launch(cuda, "measure_sequences", padding_kernel, {blocks_for(args.batch), kThreads}, args);
}

void run(Cuda cuda, const TokenAnglesArgs& args) { apply_to_items(cuda, "token_angles", args); }
void run(Cuda cuda, const DropPathArgs& args) { apply_to_items(cuda, "drop_path", args); }
void run(Cuda cuda, const CopyHeadsArgs& args) { apply_to_items(cuda, "copy_heads", args); }
void run(Cuda cuda, const FillPaddingArgs& args) { apply_to_items(cuda, "fill_padding", args); }
void run(Cuda cuda, const SinkArgs& args) { apply_to_items(cuda, "sink", args); }
void run(Cuda cuda, const CorrectGradientArgs& args) { apply_to_items(cuda, "correct_gradient", args); }
void run(Cuda cuda, const CudnnSeedArgs& args) { apply_to_items(cuda, "cudnn_seed", args); }
void run(Cuda cuda, const CudnnSequencesArgs& args) { apply_to_items(cuda, "cudnn_sequences", args); }

void run(Cuda cuda, const FindHugeScoresArgs& args) {
  launch(cuda, "find_huge_scores", huge_scores_kernel, {blocks_for(args.problem.batch), kThreads}, args);
}

void run(Cuda cuda, const DeltasArgs& args) {
  with_float_type(args.problem.dtype, [&]<class T>() {
    launch(cuda, "attention_deltas", deltas_kernel<T>, warp_per_item(args.problem.row_count()), args);
  });
}

void run(Cuda cuda, const PerHeadArgs& args) {
  launch(cuda, "per_head", per_head_kernel, {blocks_for(args.problem.heads), kThreads}, args);
}

}  // namespace octavo
