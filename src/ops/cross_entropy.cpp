#include "ops/cross_entropy.h"

#include "contracts/shards.h"

namespace octavo {

CrossEntropy::CrossEntropy(Builder& builder, const CrossEntropySpec& spec, Tensor ids)
    : builder_(builder),
      spec_(spec),
      ids_(std::move(ids)),
      losses_(builder.temporary(DType::kFloat32, ids_.shape)),
      statistics_(builder.temporary(DType::kFloat32, {ids_.shape[0], 2})),
      share_(spec.mean ? builder.temporary(DType::kFloat32, {1}) : Tensor{}),
      partials_(builder.temporary(DType::kFloat32, {ids_.shape[0], 4})) {}

template <class Args>
void CrossEntropy::bind_labels(Kernel<Args>& kernel, int64_t first_row, int64_t rows) const {
  kernel->rows = rows;
  kernel->labels = {nullptr, ids_.dtype, spec_.vocabulary, spec_.ignored_id, spec_.smoothing};
  kernel.read(kernel->labels.ids, ids_.slice(0, first_row, rows));
}

void CrossEntropy::forward(const Tensor& logits, int64_t first_row) {
  const int64_t rows = logits.shape[0];
  Kernel<CrossEntropyArgs> kernel;
  kernel->dtype = logits.dtype;
  bind_labels(kernel, first_row, rows);
  kernel.read(kernel->logits, logits);
  kernel->columns = logits.columns();
  kernel->first_column = spec_.group.rank * logits.columns();
  if (spec_.group) {
    kernel.write(kernel->partials, partials_.slice(0, first_row, rows));
  } else {
    kernel.write(kernel->losses, losses_.slice(0, first_row, rows));
    kernel.offer(kernel->statistics, statistics_.slice(0, first_row, rows));
  }
  kernel.record(builder_, "cross_entropy");
}

Tensor CrossEntropy::loss() {
  if (spec_.group) {
    Kernel<JoinVocabularyArgs> join;
    join->ranks = spec_.group.ranks;
    bind_labels(join, 0, ids_.shape[0]);
    join.read(join->partials, all_gather(builder_, spec_.group, partials_).wait());
    join.write(join->losses, losses_);
    join.offer(join->statistics, statistics_);
    join.record(builder_, "join_vocabulary");
  }
  if (!spec_.mean) return losses_;
  Tensor mean = builder_.temporary(DType::kFloat32, {1});
  Kernel<MeanLossArgs> kernel;
  bind_labels(kernel, 0, ids_.shape[0]);
  kernel.read(kernel->losses, losses_);
  kernel.write(kernel->mean, mean);
  kernel.offer(kernel->share, share_);
  kernel.record(builder_, "mean_loss");
  return mean;
}

Tensor CrossEntropy::backward(const Tensor& dy, const Tensor& logits, int64_t first_row, int64_t first_column) {
  const int64_t rows = logits.shape[0];
  Tensor dx = builder_.temporary(logits.dtype, logits.shape);
  Kernel<CrossEntropyBackwardArgs> kernel;
  kernel->dtype = logits.dtype;
  kernel->columns = logits.columns();
  kernel->first_column = spec_.vocabulary / spec_.group.ranks * spec_.group.rank + first_column;
  bind_labels(kernel, first_row, rows);
  kernel.read(kernel->logits, logits);
  kernel.read(kernel->statistics, statistics_.slice(0, first_row, rows));
  kernel.read(kernel->dy, spec_.mean ? dy : dy.reshape(ids_.shape).slice(0, first_row, rows));
  kernel.read(kernel->share, share_);
  kernel.write(kernel->dx, dx);
  kernel.record(builder_, "cross_entropy_backward");
  return dx;
}

}  // namespace octavo
