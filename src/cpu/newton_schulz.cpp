#include "contracts/newton_schulz.h"

#include <array>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/threads.h"

namespace octavo {
namespace {

constexpr int64_t kRun = 4096;

template <class Args>
void visit_each(const Args& args) {
  parallel_for(ceil_div(args.count(), cpu::kTaskElements), [&](int64_t task) {
    const int64_t end = lesser((task + 1) * cpu::kTaskElements, args.count());
    for (int64_t index = task * cpu::kTaskElements; index < end; ++index) args(index);
  });
}

}  // namespace

void run(Cpu /*cpu*/, const NormalizeArgs& args) {
  const int64_t runs = ceil_div(args.elements, kRun);
  parallel_for(args.batch * runs, [&](int64_t task) {
    const int64_t matrix = task / runs, start = task % runs * kRun, count = lesser(kRun, args.elements - start);
    std::array<float, kRun> values;
    cpu::load(args.x_dtype, args.x, matrix * args.elements + start, count, values.data());
    cpu::for_each(count,
                  [x = values.data(), by = args.factors(matrix)](int64_t i) { x[i] = x[i] * by.first * by.second; });
    cpu::store(args.y_dtype, args.y, matrix * args.elements + start, count, values.data());
  });
}

void run(Cpu /*cpu*/, const ShiftArgs& args) { visit_each(args); }
void run(Cpu /*cpu*/, const TriangleArgs& args) { visit_each(args); }

}  // namespace octavo
