#include "reference.h"

#include <algorithm>
#include <map>
#include <numbers>

namespace octavo::tests::reference {
namespace {

Real dot(const Real* a, const Real* b, int64_t count, int64_t b_stride = 1) {
  Real sum = Real::variable(0);
  for (int64_t i = 0; i < count; ++i) sum.add_product(a[i], b[i * b_stride]);
  return sum;
}

Real logistic(Real x) { return 1 / (1 + exp(0 - x)); }

Real curve(const std::string& name, Real x) {
  if (name == "gelu") return x / 2 * (1 + tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x)));
  if (name == "qgelu") return x * logistic(1.702 * x);
  if (name == "silu") return x * logistic(x);
  if (name == "sigmoid") return logistic(x);
  const Real positive = x.value() > 0 ? x : 0;
  return name == "srelu" ? positive * positive : positive;
}

Real clamp(Real x, double least, double most) {
  if (x.value() < least) return least;
  return x.value() > most ? most : x;
}

}  // namespace

Reals add(const Reals& a, const Reals& b) {
  Reals sum = a;
  for (size_t i = 0; i < a.size() && !b.empty(); ++i) sum[i] = a[i] + b[i % b.size()];
  return sum;
}

Reals linear(const Reals& x, const Reals& weight, const Reals& bias, int64_t in_features) {
  Reals y;
  for (size_t row = 0; row < x.size(); row += in_features) {
    for (size_t out = 0; out < weight.size(); out += in_features) y.push_back(dot(&x[row], &weight[out], in_features));
  }
  return add(y, bias);
}

Reals norm(const Reals& x, const Reals& gamma, const Reals& beta, bool centered) {
  const size_t columns = gamma.size();
  Reals y;
  for (size_t row = 0; row < x.size(); row += columns) {
    Real mean = 0, variance = 0;
    for (size_t c = 0; c < columns && centered; ++c) mean = mean + x[row + c] / static_cast<double>(columns);
    for (size_t c = 0; c < columns; ++c) {
      variance = variance + (x[row + c] - mean) * (x[row + c] - mean) / static_cast<double>(columns);
    }
    for (size_t c = 0; c < columns; ++c) y.push_back((x[row + c] - mean) / sqrt(variance + 1e-5) * gamma[c]);
  }
  return add(y, beta);
}

Reals activation(const Reals& x, int64_t columns, const std::string& name) {
  const std::map<std::string, std::string> gates{{"geglu", "gelu"},          {"qgeglu", "qgelu"}, {"swiglu", "silu"},
                                                 {"reglu", "relu"},          {"sreglu", "srelu"}, {"glu", "sigmoid"},
                                                 {"clamped_swiglu", "qgelu"}};
  Reals y;
  for (int64_t i = 0; i < std::ssize(x); ++i) {
    if (!gates.contains(name)) {
      y.push_back(curve(name, x[i]));
    } else if (i % columns < columns / 2) {
      const Real a = x[i], b = x[i + columns / 2];
      const bool clamped = name == "clamped_swiglu";
      y.push_back(curve(gates.at(name), clamped ? clamp(a, -HUGE_VAL, 7) : a) * (clamped ? clamp(b, -7, 7) + 1 : b));
    }
  }
  return y;
}

Reals rope(const Reals& x, const Sizes& shape, const Reals& angles, bool interleaved) {
  const int64_t width = std::ssize(angles) / shape[1];
  Reals y = x;
  for (int64_t head = 0; head < shape[0] * shape[1] * shape[2]; ++head) {
    const Real* angle = &angles[head / shape[2] % shape[1] * width];
    const int64_t start = head * shape[3];
    for (int64_t pair = 0; pair < width / 2; ++pair) {
      const int64_t i = interleaved ? 2 * pair : pair;
      const int64_t j = interleaved ? i + 1 : i + width / 2;
      y[start + i] = x[start + i] * std::cos(angle[i].value()) - x[start + j] * std::sin(angle[i].value());
      y[start + j] = x[start + j] * std::cos(angle[j].value()) + x[start + i] * std::sin(angle[j].value());
    }
  }
  return y;
}

bool Attention::sees(int64_t query, int64_t key) const {
  const int64_t diagonal = bottom_right ? query + keys - queries : query;
  return (left < 0 || diagonal - key <= left) && (right < 0 || key - diagonal <= right);
}

Reals Attention::operator()(const Reals& q, const Reals& k, const Reals& v) const {
  Reals y;
  for (int64_t row = 0; row < batch * queries * heads; ++row) {
    const int64_t query = row / heads % queries;
    const int64_t first_key = row / heads / queries * keys * groups + row % heads * groups / heads;
    Reals weights(keys);
    Real total = 0;
    for (int64_t key = 0; key < keys; ++key) {
      if (!sees(query, key)) continue;
      const Real score = dot(&q[row * qk_size], &k[(first_key + key * groups) * qk_size], qk_size);
      const Real weight = exp(score / std::sqrt(static_cast<double>(qk_size)));
      total = total + weight;
      weights[key] = factors.empty() ? weight : weight * factors[row * keys + key];
    }
    for (int64_t c = 0; c < v_size; ++c) {
      y.push_back(total.value() == 0 ? 0
                                     : dot(weights.data(), &v[first_key * v_size + c], keys, groups * v_size) / total);
    }
  }
  return y;
}

float current_scale(const Doubles& values, const Format& format) {
  double amax = 0;
  for (const double value : values) amax = std::max(amax, std::fabs(value));
  return amax == 0 ? 1 : static_cast<float>(format.decode(format.largest)) / static_cast<float>(amax);
}

uint32_t cast(double value, float scale, const Format& format) {
  return format.nearest(static_cast<float>(value) * scale, true);
}

Doubles quantized(const Doubles& values, const Format& format, float scale) {
  Doubles result;
  for (const double value : values) result.push_back(format.decode(cast(value, scale, format)) / scale);
  return result;
}

}  // namespace octavo::tests::reference
