#include "ops/optim/newton_schulz.h"

#include <algorithm>
#include <optional>

#include "contracts/newton_schulz.h"
#include "ops/copy.h"
#include "ops/gemm/batched_gemm.h"
#include "ops/optim/multi_tensor.h"
#include "runtime/error.h"

namespace octavo {
namespace {

// Every matrix is stored times this. A normalized matrix's elements would otherwise be subnormal in FP16.
constexpr double kGain = 256;
constexpr int64_t kPadding = 8;
// Up to this short side FP32 costs little, and FP16's rounding errors have too few elements to average out over.
constexpr int64_t kSmallSide = 32;
// A run multiplies the rounding errors of its first Gram matrix by the square of the product of its steps' a.
constexpr size_t kLongestRun = 3;
constexpr double kLargestRunSlope = 42;

// The largest singular value that the steps give if each one's input is too large by `error`. Infinite if a value on
// the way would leave FP16's range.
double reach(const std::vector<Polynomial>& steps, double error) {
  constexpr int kSamples = 2048;
  double largest = 0;
  for (int sample = 0; sample <= kSamples; ++sample) {
    double x = static_cast<double>(sample) / kSamples;
    for (const auto& [a, b, c] : steps) {
      x *= 1 + error;
      const double factor = a + (b + c * x * x) * x * x;
      x *= factor;
      if (!(std::abs(x) < 8 && std::abs(factor) < 64)) return kInfinity;
    }
    largest = std::max(largest, std::abs(x));
  }
  return largest;
}

bool survives_float16(const std::vector<Polynomial>& steps) { return reach(steps, 0x1p-9) < 1.05 * reach(steps, 0); }

// From the last step back, since the first ones are the steepest.
std::vector<std::vector<Polynomial>> gather(const std::vector<Polynomial>& steps, size_t longest) {
  std::vector<std::vector<Polynomial>> runs;
  double slope = 0;
  for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
    slope *= std::abs(step->a);
    if (runs.empty() || runs.front().size() == longest || slope > kLargestRunSlope) {
      runs.emplace(runs.begin());
      slope = std::abs(step->a);
    }
    runs.front().insert(runs.front().begin(), *step);
  }
  return runs;
}

Tensor transpose(const Tensor& matrices) { return matrices.swap_axes(1, 2); }

Tensor corner(const Tensor& matrices, const Shape& shape) {
  return matrices.slice(1, 0, shape[1]).slice(2, 0, shape[2]);
}

}  // namespace

// alpha * a * b^T + beta * c, of the values that the stored matrices stand for.
struct NewtonSchulz::Product {
  const char* name;
  Tensor a, b, c;
  double alpha = 1, beta = 0;
  bool symmetric = true;
  std::optional<DType> result;  // for the last product, which has no gain, the dtype that is wanted in the end
};

NewtonSchulz::NewtonSchulz(Builder& builder, const Iteration& iteration, const Shape& shape, bool tall, bool gathers)
    : builder_(builder),
      shape_(shape),
      padded_{shape[0], round_up(shape[1], kPadding), round_up(shape[2], kPadding)},
      tall_(tall),
      eps_(iteration.eps) {
  count_elements({shape[0], size(), size()});
  if (iteration.accurate || size() <= kSmallSide) {
    dtype_ = DType::kFloat32;
  } else if (!survives_float16(iteration.steps)) {
    dtype_ = DType::kFloat32;
    refusal_ = "FP16's rounding errors make these coefficients diverge; a safety factor such as 1.05 may prevent that";
  }
  runs_ = gather(iteration.steps, gathers && dtype_ == DType::kFloat16 ? kLongestRun : 1);
}

Tensor NewtonSchulz::normalize(const Tensor& x, const Tensor& norms) {
  Tensor whole = x;
  if (padded_ != shape_) {
    whole = builder_.temporary(x.dtype, padded_);
    clear(builder_, whole);
    copy(builder_, x, corner(whole, shape_));
  }
  Tensor state = builder_.temporary(dtype_, padded_);
  Kernel<NormalizeArgs> kernel;
  *kernel = {.x_dtype = x.dtype,
             .y_dtype = dtype_,
             .batch = padded_[0],
             .elements = padded_[1] * padded_[2],
             .gain = kGain,
             .eps = eps_};
  kernel.read(kernel->x, whole);
  kernel.read(kernel->norms, norms);
  kernel.write(kernel->y, state);
  kernel.record(builder_, "normalize", "octavo", refusal_);
  return state;
}

Tensor NewtonSchulz::gram(const Tensor& state) {
  const Tensor wide = tall_ ? transpose(state) : state;
  return multiply({"gram", wide, wide});
}

Tensor NewtonSchulz::advance(size_t run, const Tensor& state, Tensor gram, DType dtype) {
  const std::vector<Polynomial>& steps = runs_.at(run);
  Tensor q;
  // The factor of a step is z + a. Its a stays out of z and in the FP32 epilogue wherever that is possible.
  for (size_t step = 0; step < steps.size(); ++step) {
    const auto [a, b, c] = steps[step];
    const Tensor z = multiply({"polynomial", gram, gram, gram, c, b});
    if (step + 1 < steps.size()) {
      const Tensor half = multiply({"next_gram", z, gram, gram, 1, a});
      gram = multiply({"next_gram", half, z, half, 1, a});
    }
    q = step > 0 ? multiply({"gather", z, q, q, 1, a}) : (steps.size() > 1 ? shift(z, a) : z);
  }
  Product product{.name = "apply", .a = tall_ ? state : q, .b = tall_ ? q : transpose(state), .symmetric = false};
  if (steps.size() == 1) product.c = state, product.beta = steps[0].a;
  if (run + 1 < runs()) return multiply(product);
  product.result = dtype;
  return dense(builder_, corner(multiply(product), shape_), dtype);
}

Tensor NewtonSchulz::convert(const Tensor& from, const Tensor& to) {
  Kernel<TriangleArgs> kernel;
  *kernel = {.dtype = dtype_, .batch = shape_[0], .size = size(), .packs = to.rank() == 2};
  kernel.read(kernel->from, from);
  kernel.write(kernel->to, to);
  kernel.record(builder_, "triangle");
  return to;
}

Tensor NewtonSchulz::shift(const Tensor& squares, double by) {
  Kernel<ShiftArgs> kernel;
  *kernel = {.dtype = dtype_, .batch = shape_[0], .size = size(), .shift = static_cast<float>(by * kGain)};
  kernel.write(kernel->squares, squares);
  kernel.record(builder_, "shift");
  return squares;
}

Tensor NewtonSchulz::multiply(const Product& product) {
  const double gain = product.result ? 1 : kGain;
  return batched_gemm(builder_, {.name = product.name,
                                 .a = product.a,
                                 .b = product.b,
                                 .c = product.c,
                                 .alpha = static_cast<float>(product.alpha * gain / kGain / kGain),
                                 .beta = static_cast<float>(product.beta * gain / kGain),
                                 .symmetric = product.symmetric,
                                 .wanted = product.result.value_or(dtype_)});
}

Tensor orthogonalize(Builder& builder, const Tensor& x, const Iteration& iteration, DType dtype) {
  if (x.elements() == 0) return builder.temporary(dtype, x.shape);
  const int64_t rows = x.shape[1], columns = x.shape[2];
  // Five steps on n x rn cost (15r + 5) n^3 in the standard form and (6r + 14) n^3 in runs, which are less accurate.
  const bool gathers = 4 * std::max(rows, columns) > 5 * std::min(rows, columns);
  NewtonSchulz steps(builder, iteration, x.shape, rows > columns, gathers);
  Tensor state = steps.normalize(x, row_norms(builder, {x.reshape({x.shape[0], rows * columns})}));
  for (size_t run = 0; run < steps.runs(); ++run) state = steps.advance(run, state, steps.gram(state), dtype);
  return state;
}

}  // namespace octavo
