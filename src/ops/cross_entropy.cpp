#include "ops/cross_entropy.h"

#include "contracts/shards.h"
#include "ops/copy.h"

namespace octavo {

CrossEntropy::CrossEntropy(Builder& builder, const CrossEntropySpec& spec, Tensor ids)
    : builder_(builder),
      spec_(spec),
      ids_(std::move(ids)),
      losses_(builder.temporary(DType::kFloat32, ids_.shape)),
      statistics_(builder.temporary(DType::kFloat32, {ids_.shape[0], 2})),
      share_(builder.temporary(DType::kFloat32, {1})) {}

template <class Args>
void CrossEntropy::bind_labels(Kernel<Args>& kernel, int64_t first_row, int64_t rows) const {
  kernel->rows = rows;
  kernel->labels = {nullptr, ids_.dtype, spec_.vocabulary, spec_.ignored_id, spec_.smoothing};
  kernel.read(kernel->labels.ids, ids_.slice(0, first_row, rows));
}

void CrossEntropy::forward(const Tensor& logits, int64_t first_row, std::optional<float> gain) {
  const int64_t rows = logits.shape[0];
  Kernel<CrossEntropyArgs> kernel;
  kernel->dtype = logits.dtype;
  bind_labels(kernel, first_row, rows);
  kernel.read(kernel->logits, logits);
  kernel->columns = logits.columns();
  kernel->first_column = spec_.group.rank * logits.columns();
  kernel->softcap = spec_.softcap;
  const Tensor losses = losses_.slice(0, first_row, rows), statistics = statistics_.slice(0, first_row, rows);
  if (!spec_.group) {
    kernel.write(kernel->losses, losses);
    kernel.offer(kernel->statistics, statistics);
    kernel->gain = gain.value_or(0);
    if (gain) kernel.offer(kernel->dx, logits);
    return kernel.record(builder_, "cross_entropy");
  }
  const Tensor partials = builder_.temporary(DType::kFloat32, {rows, 4});
  kernel.write(kernel->partials, partials);
  kernel.record(builder_, "cross_entropy");
  Kernel<JoinVocabularyArgs> join;
  join->ranks = spec_.group.ranks;
  bind_labels(join, first_row, rows);
  join.read(join->partials, all_gather(builder_, spec_.group, partials).wait());
  join.write(join->losses, losses);
  join.offer(join->statistics, statistics);
  join.record(builder_, "join_vocabulary");
  if (gain) backward(logits, logits, first_row, 0, {}, *gain);
}

Tensor CrossEntropy::loss() {
  if (spec_.reduction == Reduction::kNone) return losses_;
  Tensor total = builder_.temporary(DType::kFloat32, {1});
  Kernel<TotalLossArgs> kernel;
  bind_labels(kernel, 0, ids_.shape[0]);
  kernel->mean = spec_.reduction == Reduction::kMean;
  kernel.read(kernel->losses, losses_);
  kernel.write(kernel->total, total);
  kernel.offer(kernel->share, share_);
  kernel.record(builder_, "total_loss");
  return total;
}

Tensor CrossEntropy::row_gradients(const Tensor& dy) {
  if (spec_.reduction == Reduction::kNone) return dy.reshape(ids_.shape);
  if (spec_.reduction == Reduction::kSum) return dy.reshape({1});
  Tensor shared = builder_.temporary(DType::kFloat32, {1});
  copy(builder_, dy.reshape({1}), shared, {.scale = share_});
  return shared;
}

void CrossEntropy::backward(const Tensor& logits, const Tensor& dx, int64_t first_row, int64_t first_column,
                            const Tensor& dy, float gain) {
  const int64_t rows = logits.shape[0];
  Kernel<CrossEntropyBackwardArgs> kernel;
  kernel->dtype = logits.dtype;
  kernel->columns = logits.columns();
  kernel->first_column = spec_.vocabulary / spec_.group.ranks * spec_.group.rank + first_column;
  kernel->softcap = spec_.softcap;
  kernel->gain = gain;
  kernel->dy_stride = spec_.reduction == Reduction::kNone ? 1 : 0;
  bind_labels(kernel, first_row, rows);
  kernel.read(kernel->logits, logits);
  kernel.read(kernel->statistics, statistics_.slice(0, first_row, rows));
  kernel.read(kernel->dy, dy && kernel->dy_stride != 0 ? dy.slice(0, first_row, rows) : dy);
  kernel.write(kernel->dx, dx);
  kernel.record(builder_, "cross_entropy_backward");
}

}  // namespace octavo
