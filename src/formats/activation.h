// The activation functions and their derivatives.
#pragma once

#include "formats/portable.h"

namespace octavo {

// GELU (tanh form), quick GELU and SiLU are all kSwish: x * sigmoid(x * (alpha + beta * x^2)).
enum class Curve : uint8_t { kSwish, kClampedSwish, kRelu, kSquaredRelu, kSigmoid };

// Ungated: f(a). Gated: f(a) * b, or for kClampedSwish f(min(a, limit)) * (clamp(b, -limit, limit) + offset).
struct Activation {
  Curve curve = Curve::kSwish;
  bool gated = false;
  float alpha = 1;
  float beta = 0;
  float limit = kInfinity;
  float offset = 0;
};

// An activation's value and its derivatives by a and by b.
struct Activated {
  float value, by_a, by_b;
};

OCTAVO_PORTABLE float sigmoid(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(1.0F + exponential(-x)));
  return result;
#else
  return 1.0F / (1.0F + exponential(-x));
#endif
}

// Comparisons are written so that NaN passes through every clamp.
template <Curve kCurve>
OCTAVO_PORTABLE Activated activate(const Activation& f, float x) {
  if constexpr (kCurve == Curve::kSwish || kCurve == Curve::kClampedSwish) {
    const float square = lesser(x * x, 1e8F);  // bounded, or the slope of a huge x would be 0 * Inf
    // Left to the compiler, this is fused in some kernels only, and a recomputed value differs in its last bit.
    const float s = sigmoid(x * fmaf(f.beta, square, f.alpha));
    return {x * s, s + x * (s - s * s) * fmaf(3 * f.beta, square, f.alpha), 0};
  } else if constexpr (kCurve == Curve::kRelu) {
    return {x < 0 ? 0 : x, x > 0 ? 1.0F : 0.0F, 0};
  } else if constexpr (kCurve == Curve::kSquaredRelu) {
    const float positive = x < 0 ? 0 : x;
    return {positive * positive, 2 * positive, 0};
  } else {
    const float s = sigmoid(x);
    return {s, s - s * s, 0};
  }
}

template <Curve kCurve>
OCTAVO_PORTABLE Activated activate(const Activation& f, float a, float b) {
  if constexpr (kCurve != Curve::kClampedSwish) {
    const Activated gate = activate<kCurve>(f, a);
    return {gate.value * b, gate.by_a * b, gate.value};
  }
  const Activated gate = activate<kCurve>(f, lesser(a, f.limit));
  const float linear = greater(lesser(b, f.limit), -f.limit) + f.offset;
  return {gate.value * linear, a > f.limit ? 0 : gate.by_a * linear, fabsf(b) > f.limit ? 0 : gate.value};
}

// Calls body.operator()<curve>(), so that a loop inside it has no switch.
template <class Body>
OCTAVO_PORTABLE void with_curve(Curve curve, Body&& body) {
  switch (curve) {
    case Curve::kSwish:
      return body.template operator()<Curve::kSwish>();
    case Curve::kClampedSwish:
      return body.template operator()<Curve::kClampedSwish>();
    case Curve::kRelu:
      return body.template operator()<Curve::kRelu>();
    case Curve::kSquaredRelu:
      return body.template operator()<Curve::kSquaredRelu>();
    case Curve::kSigmoid:
      return body.template operator()<Curve::kSigmoid>();
  }
}

}  // namespace octavo
