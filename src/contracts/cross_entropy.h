// Cross entropy of each row of logits against one target id, with label smoothing e over a vocabulary of V:
//
//   loss = log(sum of exp(x)) - (1 - e) * x[target] - e * mean(x)
//   dx   = dy * (softmax(x) - e / V - (1 - e) * [column is target])
//
// An ignored row gives zeros whatever it holds. A target outside the vocabulary is an error on the CPU. The GPU cannot
// report one without a synchronization, so there the row's loss and gradient are NaN.
#pragma once

#include "formats/dtype.h"
#include "runtime/device.h"

namespace octavo {

struct Labels {
  const void* ids;
  DType dtype;  // int32 or int64
  int64_t vocabulary, ignored_id;
  float smoothing;

  [[nodiscard]] OCTAVO_PORTABLE int64_t operator[](int64_t row) const {
    return dtype == DType::kInt64 ? static_cast<const int64_t*>(ids)[row] : static_cast<const int32_t*>(ids)[row];
  }
  [[nodiscard]] OCTAVO_PORTABLE bool in_vocabulary(int64_t id) const { return id >= 0 && id < vocabulary; }

  // From the row's largest logit, the sum of exp(x - largest), the target's logit and the mean logit.
  [[nodiscard]] OCTAVO_PORTABLE float loss(float largest, float sum, float chosen, float mean) const {
    // A term without weight is left out, since a masked logit of -Inf would make it NaN.
    return logf(sum) + (smoothing < 1 ? (1 - smoothing) * (largest - chosen) : 0) +
           (smoothing > 0 ? smoothing * (largest - mean) : 0);
  }
};

// `statistics` is [rows, 2]: the largest logit and the sum of exp(x - largest). One log-sum would lose the digits of
// the sum beside a large logit.
struct CrossEntropyArgs {
  DType dtype;
  int64_t rows, columns, first_column;
  const void* logits;  // dense [rows, columns]
  Labels labels;
  float* losses;
  float* statistics;  // or null
  // Instead of those two, for a part of the vocabulary: the statistics, the target's logit or 0, and the logits' sum.
  float* partials;

  [[nodiscard]] OCTAVO_PORTABLE bool holds(int64_t id) const {
    return id >= first_column && id < first_column + columns;
  }
  OCTAVO_PORTABLE void store(int64_t row, float largest, float sum, float chosen, double total) const {
    if (float* to = partials != nullptr ? partials + 4 * row : nullptr) {
      to[0] = largest;
      to[1] = sum;
      to[2] = chosen;
      to[3] = static_cast<float>(total);
      return;
    }
    losses[row] = labels.loss(largest, sum, chosen, static_cast<float>(total / static_cast<double>(columns)));
    if (statistics == nullptr) return;
    statistics[2 * row] = largest;
    statistics[2 * row + 1] = sum;
  }
};

// The mean over the rows that are not ignored, and 1 / their number. Both are 0 if there is none.
struct MeanLossArgs {
  int64_t rows;
  const float* losses;
  Labels labels;
  float* mean;
  float* share;  // or null
};

// For the columns from `first_column` on.
struct CrossEntropyBackwardArgs {
  DType dtype;
  int64_t rows, columns, first_column;
  const void* logits;  // dense [rows, columns], like dx
  Labels labels;
  const float* statistics;
  const float* dy;     // one per row, or with `share` one for all
  const float* share;  // or null
  void* dx;
};

// What turns the logits of a row that is not ignored into their gradients.
class RowGradient {
 public:
  OCTAVO_PORTABLE RowGradient(const CrossEntropyBackwardArgs& args, int64_t row)
      : largest_(args.statistics[2 * row]),
        normalizer_(1 / args.statistics[2 * row + 1]),
        floor_(args.labels.smoothing / static_cast<float>(args.labels.vocabulary)),
        peak_(floor_ + (1 - args.labels.smoothing)),
        dy_(args.share != nullptr ? *args.dy * *args.share : args.dy[row]) {}

  OCTAVO_PORTABLE float operator()(float logit, bool is_target) const {
    return dy_ * (exponential(logit - largest_) * normalizer_ - (is_target ? peak_ : floor_));
  }

 private:
  float largest_, normalizer_, floor_, peak_, dy_;
};

void run(Cpu, const CrossEntropyArgs& args);
void run(Cuda, const CrossEntropyArgs& args);
void run(Cpu, const MeanLossArgs& args);
void run(Cuda, const MeanLossArgs& args);
void run(Cpu, const CrossEntropyBackwardArgs& args);
void run(Cuda, const CrossEntropyBackwardArgs& args);

}  // namespace octavo
