// LayerNorm and RMSNorm, one whole row at a time. The variance is taken about the mean, in a second pass.
#include "contracts/norm.h"

#include <vector>

#include "cpu/rows.h"
#include "cpu/simd.h"
#include "runtime/threads.h"

namespace octavo {
namespace cpu {
namespace {

// Zeros if `data` is null.
std::vector<float> load_vector(DType dtype, const void* data, int64_t count, float offset) {
  std::vector<float> values(count);
  if (data != nullptr) load(dtype, data, 0, count, values.data());
  for (float& value : values) value += offset;
  return values;
}

template <class Term>
double mean_of(int64_t count, const Term& term) {
  return count == 0 ? 0 : sum_of(count, term) / static_cast<double>(count);
}

void norm_rows(const NormArgs& args, const float* gain, const float* bias, float* amax, int64_t begin, int64_t end) {
  const int64_t columns = args.columns;
  std::vector<float> memory(columns);
  float* x = memory.data();
  uint32_t largest = 0;
  for (int64_t row = begin; row < end; ++row) {
    load(args.dtype, args.x, row * columns, columns, x);
    const float mean = args.mean != nullptr ? static_cast<float>(mean_of(columns, [=](int64_t i) { return x[i]; })) : 0;
    const double variance = mean_of(columns, [=](int64_t i) { return double{x[i] - mean} * (x[i] - mean); });
    const auto rstd = static_cast<float>(1 / std::sqrt(variance + args.eps));
    if (args.mean != nullptr) args.mean[row] = mean;
    args.rstd[row] = rstd;
    if (args.y == nullptr && amax == nullptr) continue;
    for_each(columns, [=](int64_t i) { x[i] = normalize(x[i], mean, rstd, gain[i], bias[i]); });
    if (args.y != nullptr) store(args.dtype, args.y, row * columns, columns, x);
    if (amax == nullptr) continue;
    round_to(args.dtype, columns, x);
    largest = largest_magnitude(x, columns, largest);
  }
  if (amax != nullptr) fold_amax(amax, largest);
}

void norm_part_backward(const NormBackwardArgs& args, const float* gain, int64_t part) {
  const int64_t columns = args.columns;
  std::vector<float> memory(5 * columns);
  float* n = memory.data();
  float* dy = n + columns;
  float* residual = dy + columns;
  float* gamma_sums = residual + columns;
  float* beta_sums = gamma_sums + columns;
  for (int64_t row = part; row < args.rows; row += args.parts) {
    const float mean = args.mean != nullptr ? args.mean[row] : 0;
    const float rstd = args.rstd[row];
    load(args.dtype, args.x, row * columns, columns, n);
    load(args.dtype, args.dy, row * columns, columns, dy);
    for_each(columns, [=](int64_t i) {
      n[i] = (n[i] - mean) * rstd;
      gamma_sums[i] += dy[i] * n[i];
      beta_sums[i] += dy[i];
    });
    if (args.dx == nullptr) continue;
    float* g = dy;
    for_each(columns, [=](int64_t i) { g[i] *= gain[i]; });
    const float shift =
        args.mean != nullptr ? static_cast<float>(mean_of(columns, [=](int64_t i) { return g[i]; })) : 0;
    const auto slope = static_cast<float>(mean_of(columns, [=](int64_t i) { return g[i] * n[i]; }));
    if (args.residual != nullptr) load(args.dtype, args.residual, row * columns, columns, residual);
    for_each(columns, [=](int64_t i) { g[i] = rstd * (g[i] - shift - n[i] * slope) + residual[i]; });
    store(args.dtype, args.dx, row * columns, columns, g);
  }
  if (args.gamma_parts != nullptr) store(DType::kFloat32, args.gamma_parts, part * columns, columns, gamma_sums);
  if (args.beta_parts != nullptr) store(DType::kFloat32, args.beta_parts, part * columns, columns, beta_sums);
}

}  // namespace
}  // namespace cpu

void run(Cpu /*cpu*/, const NormArgs& args) {
  const std::vector<float> gain = cpu::load_vector(args.dtype, args.gamma, args.columns, args.gamma_offset);
  const std::vector<float> bias = cpu::load_vector(args.dtype, args.beta, args.columns, 0);
  const int64_t step = ceil_div(cpu::kTaskElements, greater<int64_t>(args.columns, 1));
  parallel_for(ceil_div(args.rows, step), [&](int64_t task) {
    cpu::norm_rows(args, gain.data(), bias.data(), args.cast.amax, task * step, lesser((task + 1) * step, args.rows));
  });
}

void run(Cpu /*cpu*/, const NormBackwardArgs& args) {
  const std::vector<float> gain = cpu::load_vector(args.dtype, args.gamma, args.columns, args.gamma_offset);
  parallel_for(args.parts, [&](int64_t part) { cpu::norm_part_backward(args, gain.data(), part); });
}

}  // namespace octavo
