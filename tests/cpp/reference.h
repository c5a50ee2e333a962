// What each op means, as plain FP64 loops over row-major values.
#pragma once

#include <string>

#include "array.h"
#include "real.h"

namespace octavo::tests::reference {

// `b` repeats as often as needed, and may be empty.
Reals add(const Reals& a, const Reals& b);
// x * weight^T + bias.
Reals linear(const Reals& x, const Reals& weight, const Reals& bias, int64_t in_features);
Reals norm(const Reals& x, const Reals& gamma, const Reals& beta, bool centered);
Reals activation(const Reals& x, int64_t columns, const std::string& name);
// x is [batch, sequence, heads, size] and the angles are [sequence, width].
Reals rope(const Reals& x, const Sizes& shape, const Reals& angles, bool interleaved);

// Of tensors laid out as [batch, sequence, heads, size].
struct Attention {
  int64_t batch, queries, keys, heads, groups, qk_size, v_size;
  int64_t left = -1, right = -1;  // the window, or -1 for no bound
  bool bottom_right = false;
  Doubles factors;  // of dropout, as [batch, queries, heads, keys], or empty

  [[nodiscard]] bool sees(int64_t query, int64_t key) const;
  [[nodiscard]] Reals operator()(const Reals& q, const Reals& k, const Reals& v) const;
};

// The scale that takes the largest magnitude to the format's largest value.
float current_scale(const Doubles& values, const Format& format);
uint32_t cast(double value, float scale, const Format& format);
// What the values become when they are cast and decoded again.
Doubles quantized(const Doubles& values, const Format& format, float scale);

}  // namespace octavo::tests::reference
