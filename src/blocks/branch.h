// What attention and the MLP have in common: each is a branch that is added to a residual stream.
#pragma once

#include "blocks/projection.h"

namespace octavo {

// What a branch's result is added to.
struct Residual {
  Tensor tensor;        // or absent
  bool normed = false;  // take the branch's own normed input instead
  DropoutSite dropout;  // applied to the branch before the sum

  [[nodiscard]] const Tensor& of(const Projection& projection) const { return normed ? projection.normed() : tensor; }
};

}  // namespace octavo
