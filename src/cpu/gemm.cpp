// d = a * b^T * scales + bias + residual. A task owns one square block of d. It decodes its operands to FP32, kDepth
// steps of k at a time, and rounds once at the end.
#include "contracts/gemm.h"

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "cpu/tile.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

constexpr int64_t kDepth = 128;
constexpr int64_t kLargeBlock = 256;

struct Span {
  int64_t first, count;
};

// Large blocks decode each operand less often; small ones give a small result to more threads.
int64_t block_size(const GemmProblem& problem) {
  return problem.m * problem.n >= 8 * kLargeBlock * kLargeBlock ? kLargeBlock : kLargeBlock / 2;
}

// Keeps the operand's own orientation.
void load_operand(Tile& tile, const GemmLayout& layout, const void* data, Span rows, Span depth) {
  const Span outer = layout.transposed ? depth : rows;
  const Span inner = layout.transposed ? rows : depth;
  tile.load(layout.dtype, data, outer.first * layout.stride + inner.first, layout.stride, outer.count, inner.count);
}

void finish(const GemmArgs& args, Tile& sums, Span rows, Span columns) {
  const GemmProblem& problem = args.problem;
  // The product of two tiny scales may be too small for FP32 when the result is not.
  auto value_of = [](const void* scale) { return scale != nullptr ? *static_cast<const float*>(scale) : 1.0; };
  const double scale = value_of(args.a_scale) * value_of(args.b_scale) * args.alpha;
  const float beta = args.beta;
  float bias[kLargeBlock] = {};
  float residual[kLargeBlock] = {};
  if (problem.has_bias) load(problem.dtype, args.bias, columns.first, columns.count, bias);
  for (int64_t r = 0; r < rows.count; ++r) {
    const int64_t first = (rows.first + r) * problem.n + columns.first;
    if (problem.has_residual) load(problem.dtype, args.residual, first, columns.count, residual);
    float* values = sums.row(r);
    for_each(columns.count, [=, &bias, &residual](int64_t i) {
      values[i] = static_cast<float>(values[i] * scale) + bias[i] + beta * residual[i];
    });
    store(problem.dtype, args.d, first, columns.count, values);
  }
}

void multiply_block(const GemmArgs& args, Span rows, Span columns) {
  const GemmProblem& problem = args.problem;
  thread_local Tile a, b, b_transposed, sums;
  sums.zeros(rows.count, columns.count);
  for (int64_t k = 0; k < problem.k; k += kDepth) {
    const Span depth{k, lesser(kDepth, problem.k - k)};
    load_operand(a, problem.a, args.a, rows, depth);
    load_operand(problem.b.transposed ? b_transposed : b, problem.b, args.b, columns, depth);
    if (!problem.b.transposed) b_transposed.transpose_of(b);
    if (problem.a.transposed) {
      sums.add_transposed_product(a, b_transposed);
    } else {
      sums.add_product(a, b_transposed);
    }
  }
  finish(args, sums, rows, columns);
}

GemmArgs matrix_of(GemmArgs args, int64_t matrix) {
  const GemmProblem& problem = args.problem;
  args.a = element(args.a, problem.a.dtype, matrix * problem.m * problem.k);
  args.b = element(args.b, problem.b.dtype, matrix * problem.n * problem.k);
  args.d = element(args.d, problem.dtype, matrix * problem.m * problem.n);
  if (problem.has_residual) args.residual = element(args.residual, problem.dtype, matrix * problem.m * problem.n);
  return args;
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const GemmArgs& args) {
  const GemmProblem& problem = args.problem;
  const int64_t size = cpu::block_size(problem);
  const int64_t across = ceil_div(problem.n, size);
  const int64_t blocks = ceil_div(problem.m, size) * across;
  parallel_for(problem.batch * blocks, [&](int64_t task) {
    const int64_t row = task % blocks / across * size;
    const int64_t column = task % across * size;
    cpu::multiply_block(cpu::matrix_of(args, task / blocks), {row, lesser(size, problem.m - row)},
                        {column, lesser(size, problem.n - column)});
  });
}

}  // namespace octavo
