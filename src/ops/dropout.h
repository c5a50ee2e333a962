// Where a dropout mask comes from.
#pragma once

#include <algorithm>

#include "formats/random.h"
#include "plan/builder.h"

namespace octavo {

struct DropoutSite {
  Tensor seed;  // int64 [2]; absent for no dropout
  uint32_t site = 0;
  double rate = 0;

  explicit operator bool() const { return static_cast<bool>(seed); }

  template <class Args>
  void bind(Kernel<Args>& kernel) const {
    Dropout& dropout = kernel->dropout;
    dropout.site = site;
    dropout.threshold = static_cast<uint32_t>(std::min(rate * 0x1p32, 0x1p32 - 1));
    dropout.gain = rate < 1 ? static_cast<float>(1 / (1 - rate)) : 0;
    kernel.read(dropout.seed, seed);
  }
};

}  // namespace octavo
