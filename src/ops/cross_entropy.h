// Cross entropy of logits that may come a part at a time. Each part is a dense matrix that starts at 16 bytes.
#pragma once

#include "contracts/cross_entropy.h"
#include "ops/comm/collectives.h"

namespace octavo {

struct CrossEntropySpec {
  int64_t vocabulary, ignored_id;
  float smoothing;
  bool mean;    // over the rows that are not ignored, instead of a loss per row
  Group group;  // whose ranks have equal consecutive parts of the vocabulary; columns then count within this one's
};

class CrossEntropy {
 public:
  // `ids` is a dense vector with one target per row.
  CrossEntropy(Builder& builder, const CrossEntropySpec& spec, Tensor ids);

  // Takes whole rows.
  void forward(const Tensor& logits, int64_t first_row);
  // In FP32, once every row has been taken.
  Tensor loss();
  // The gradient of any rectangle of the logits, from that of the whole loss.
  Tensor backward(const Tensor& dy, const Tensor& logits, int64_t first_row, int64_t first_column);

 private:
  template <class Args>
  void bind_labels(Kernel<Args>& kernel, int64_t first_row, int64_t rows) const;

  Builder& builder_;
  CrossEntropySpec spec_;
  Tensor ids_, losses_, statistics_, share_, partials_;
};

}  // namespace octavo
