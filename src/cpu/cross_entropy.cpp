// Cross entropy, one whole row at a time.
#include "contracts/cross_entropy.h"

#include <optional>
#include <vector>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/error.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

// Calls body(row, room for its values).
template <class Body>
void for_each_row(int64_t rows, int64_t columns, const Body& body) {
  const int64_t step = ceil_div(kTaskElements, greater<int64_t>(columns, 1));
  parallel_for(ceil_div(rows, step), [&](int64_t task) {
    std::vector<float> values(columns);
    for (int64_t row = task * step; row < lesser((task + 1) * step, rows); ++row) body(row, values.data());
  });
}

float largest_of(const float* values, int64_t count) {
  return vectorized([=](auto /*vectors*/) {
    float largest = -kLargestFloat;
#pragma omp simd reduction(max : largest)
    for (int64_t i = 0; i < count; ++i) largest = greater(largest, values[i]);
    return largest;
  });
}

// Of one row, which is ignored if it has no `gradient`. `x` is room for its values.
template <class Args>
void write_gradient(const Args& args, int64_t row, const std::optional<RowGradient>& gradient, float* x) {
  const int64_t id = args.labels[row], columns = args.columns;
  if (!gradient) {
    for_each(columns, [=](int64_t i) { x[i] = 0; });
  } else {
    const int64_t target = args.labels.in_vocabulary(id) ? id - args.first_column : -1;
    const RowGradient slope = *gradient;
    load(args.dtype, args.logits, row * columns, columns, x);
    if (args.softcap != 0) {
      for_each(columns, [=](int64_t i) { x[i] = slope.of<true>(x[i], i == target); });
    } else {
      for_each(columns, [=](int64_t i) { x[i] = slope.of<false>(x[i], i == target); });
    }
  }
  store(args.dtype, args.dx, row * columns, columns, x);
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const CrossEntropyArgs& args) {
  const Labels& labels = args.labels;
  const int64_t columns = args.columns;
  for (int64_t row = 0; row < args.rows; ++row) {
    require(labels[row] == labels.ignored_id || labels.in_vocabulary(labels[row]), "target must hold ids from 0 to ",
            labels.vocabulary - 1, " or the ignored ", labels.ignored_id, ", got ", labels[row]);
  }
  cpu::for_each_row(args.rows, columns, [&](int64_t row, float* x) {
    if (args.losses != nullptr) args.losses[row] = 0;
    if (labels[row] == labels.ignored_id) {
      if (args.dx != nullptr) cpu::write_gradient(args, row, {}, x);
      return;
    }
    cpu::load(args.dtype, args.logits, row * columns, columns, x);
    if (args.softcap != 0)
      cpu::for_each(columns, [x, cap = args.softcap](int64_t i) { x[i] = capped_logit(x[i], cap); });
    const float largest = cpu::largest_of(x, columns);
    const auto sum = static_cast<float>(cpu::sum_of(columns, [=](int64_t i) { return exponential(x[i] - largest); }));
    const double total = labels.smoothing > 0 ? cpu::sum_of(columns, [=](int64_t i) { return x[i]; }) : 0;
    args.store(row, largest, sum, args.holds(labels[row]) ? x[labels[row] - args.first_column] : 0, total);
    if (args.dx != nullptr)
      cpu::write_gradient(args, row, RowGradient(labels, args.softcap, largest, sum, args.gain), x);
  });
}

void run(Cpu /*cpu*/, const TotalLossArgs& args) {
  double total = 0;
  double count = 0;
  for (int64_t row = 0; row < args.rows; ++row) {
    total += args.losses[row];
    count += args.labels[row] != args.labels.ignored_id ? 1 : 0;
  }
  args.store(total, count);
}

void run(Cpu /*cpu*/, const CrossEntropyBackwardArgs& args) {
  cpu::for_each_row(args.rows, args.columns, [&](int64_t row, float* x) {
    const bool ignored = args.labels[row] == args.labels.ignored_id;
    cpu::write_gradient(args, row, ignored ? std::nullopt : std::optional(RowGradient(args, row)), x);
  });
}

}  // namespace octavo
