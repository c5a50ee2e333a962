// A task takes some tokens, and works on a row at a time in FP32.
#include "contracts/permute.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/threads.h"

namespace octavo {
namespace {

// Calls visit(token, two rows of scratch).
template <class Visit>
void for_each_token(const Placement& args, const Visit& visit) {
  const int64_t batch = ceil_div(cpu::kTaskElements, args.columns + args.slots + 1);
  parallel_for(ceil_div(args.tokens, batch), [&](int64_t task) {
    std::vector<float> scratch(2 * args.columns);
    for (int64_t token = task * batch; token < lesser((task + 1) * batch, args.tokens); ++token) {
      visit(token, scratch.data(), scratch.data() + args.columns);
    }
  });
}

}  // namespace

void run(Cpu /*cpu*/, const MergeArgs& args) {
  const int64_t columns = args.columns;
  for_each_token(args, [&](int64_t token, float* sums, float* row) {
    std::fill_n(sums, columns, 0.0F);
    if (args.residual != nullptr) cpu::load(args.dtype, args.residual, token * columns, columns, sums);
    for (int64_t entry = token * args.slots; entry < (token + 1) * args.slots; ++entry) {
      const int32_t position = args.positions[entry];
      if (position < 0) continue;
      if (args.is_lost(position)) {
        std::fill_n(row, columns, NAN);
      } else {
        cpu::load(args.dtype, args.from, position * columns, columns, row);
      }
      cpu::for_each(columns, [=, prob = args.prob(entry)](int64_t i) { sums[i] += prob * row[i]; });
    }
    cpu::store(args.dtype, args.to, token * columns, columns, sums);
  });
}

void run(Cpu /*cpu*/, const SpreadArgs& args) {
  auto is_lost = [&](int32_t position) { return args.is_lost(position); };
  if (args.lost != nullptr && std::any_of(args.positions, args.positions + args.tokens * args.slots, is_lost))
    *args.lost = 1;
  const int64_t columns = args.columns;
  for_each_token(args, [&](int64_t token, float* own, float* row) {
    cpu::load(args.dtype, args.from, token * columns, columns, own);
    for (int64_t entry = token * args.slots; entry < (token + 1) * args.slots; ++entry) {
      const int32_t position = args.positions[entry];
      if (args.dots != nullptr) args.dots[entry] = args.is_lost(position) ? NAN : 0;
      if (position < 0 || args.is_lost(position)) continue;
      if (args.dots != nullptr) {
        cpu::load(args.dtype, args.other, position * columns, columns, row);
        args.dots[entry] = static_cast<float>(std::transform_reduce(own, own + columns, row, 0.0));
      }
      if (args.to == nullptr) continue;
      cpu::for_each(columns, [=, prob = args.prob(entry)](int64_t i) { row[i] = prob * own[i]; });
      cpu::store(args.dtype, args.to, position * columns, columns, row);
    }
  });
}

}  // namespace octavo
