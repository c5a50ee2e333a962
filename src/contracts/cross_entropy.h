// Cross entropy of each row of logits against one target id, with label smoothing e over a vocabulary of V:
//
//   loss = log(sum of exp(x)) - (1 - e) * x[target] - e * mean(x)
//   dx   = dy * (softmax(x) - e / V - (1 - e) * [column is target])
//
// With a soft cap c, x stands for c * tanh(logit / c), and dx takes the slope of that as a further factor.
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

OCTAVO_PORTABLE float capped_logit(float logit, float softcap) { return softcap * tanhf(logit * (1 / softcap)); }

// `statistics` is [rows, 2]: the largest logit and the sum of exp(x - largest). One log-sum would lose the digits of
// the sum beside a large logit.
struct CrossEntropyArgs {
  DType dtype;
  int64_t rows, columns, first_column;
  const void* logits;  // dense [rows, columns]
  Labels labels;
  float softcap;  // 0 for none
  float* losses;
  float* statistics;  // or null
  // Instead of those two, for a part of the vocabulary: the statistics, the target's logit or 0, and the logits' sum.
  float* partials;
  // Null, or for a whole vocabulary the gradient that `gain` in each row gives. It may be the logits.
  void* dx;
  float gain;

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

// The sum of the losses times their share, and that share. It is 1, or for a mean 1 / the number of rows that are not
// ignored, and 0 if there is none.
struct TotalLossArgs {
  int64_t rows;
  const float* losses;
  Labels labels;
  bool mean;
  float* total;
  float* share;  // or null

  OCTAVO_PORTABLE void store(double sum, double count) const {
    const double each = mean ? (count > 0 ? 1 / count : 0) : 1;
    *total = static_cast<float>(sum * each);
    if (share != nullptr) *share = static_cast<float>(each);
  }
};

// For the columns from `first_column` on.
struct CrossEntropyBackwardArgs {
  DType dtype;
  int64_t rows, columns, first_column;
  const void* logits;  // dense [rows, columns], like dx, which may be the same memory
  Labels labels;
  float softcap;
  const float* statistics;
  const float* dy;    // or null for `gain` in each row
  int64_t dy_stride;  // 0 if the rows share one value
  float gain;
  void* dx;
};

// What turns the logits of a row that is not ignored into their gradients.
class RowGradient {
 public:
  OCTAVO_PORTABLE RowGradient(const Labels& labels, float softcap, float largest, float sum, float dy)
      : largest_(largest),
        normalizer_(1 / sum),
        floor_(labels.smoothing / static_cast<float>(labels.vocabulary)),
        peak_(floor_ + (1 - labels.smoothing)),
        dy_(dy),
        softcap_(softcap) {}
  OCTAVO_PORTABLE RowGradient(const CrossEntropyBackwardArgs& args, int64_t row)
      : RowGradient(args.labels, args.softcap, args.statistics[2 * row], args.statistics[2 * row + 1],
                    args.dy != nullptr ? args.dy[row * args.dy_stride] : args.gain) {}

  template <bool kCapped>
  [[nodiscard]] OCTAVO_PORTABLE float of(float logit, bool is_target) const {
    const float x = kCapped ? capped_logit(logit, softcap_) : logit;
    const float by_x = dy_ * (exponential(x - largest_) * normalizer_ - (is_target ? peak_ : floor_));
    if constexpr (!kCapped) return by_x;
    const float tanh = x * (1 / softcap_);
    return by_x * (1 - tanh * tanh);
  }

 private:
  float largest_, normalizer_, floor_, peak_, dy_, softcap_;
};

void run(Cpu, const CrossEntropyArgs& args);
void run(Cuda, const CrossEntropyArgs& args);
void run(Cpu, const TotalLossArgs& args);
void run(Cuda, const TotalLossArgs& args);
void run(Cpu, const CrossEntropyBackwardArgs& args);
void run(Cuda, const CrossEntropyBackwardArgs& args);

}  // namespace octavo
