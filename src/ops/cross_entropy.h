// Cross entropy of logits that may come a part at a time. Each part is a dense matrix that starts at 16 bytes.
#pragma once

#include <optional>

#include "contracts/cross_entropy.h"
#include "ops/comm/collectives.h"

namespace octavo {

// A mean is over the rows that are not ignored.
enum class Reduction : uint8_t { kNone, kMean, kSum };

struct CrossEntropySpec {
  int64_t vocabulary, ignored_id;
  float smoothing, softcap;
  Reduction reduction;
  Group group;  // whose ranks have equal consecutive parts of the vocabulary; columns then count within this one's
};

class CrossEntropy {
 public:
  // `ids` is a dense vector with one target per row.
  CrossEntropy(Builder& builder, const CrossEntropySpec& spec, Tensor ids);

  // Takes whole rows. With a `gain` it then replaces the logits by the gradient of their losses' sum times that.
  void forward(const Tensor& logits, int64_t first_row, std::optional<float> gain = {});
  // In FP32, once every row has been taken.
  Tensor loss();
  // The gradient of each row's loss, from that of loss(). For a mean or a sum it is one value for all.
  Tensor row_gradients(const Tensor& dy);
  // Writes the gradient of any rectangle of the logits whose rows have been taken. `dx` may be the logits. Without
  // `dy`, the gradient of each row's loss is `gain`.
  void backward(const Tensor& logits, const Tensor& dx, int64_t first_row, int64_t first_column, const Tensor& dy,
                float gain = 1);

 private:
  template <class Args>
  void bind_labels(Kernel<Args>& kernel, int64_t first_row, int64_t rows) const;

  Builder& builder_;
  CrossEntropySpec spec_;
  Tensor ids_, losses_, statistics_, share_;
};

}  // namespace octavo
