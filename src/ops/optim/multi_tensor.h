// Updates and norms of many tensors in few launches.
#pragma once

#include <array>
#include <vector>

#include "contracts/multi_tensor.h"
#include "plan/builder.h"

namespace octavo {

// The L2 norms of the rows of dense matrices, one after the other, in FP32.
Tensor row_norms(Builder& builder, const std::vector<Tensor>& matrices);

// What one parameter's update touches, by Part. Each is dense or absent.
struct UpdateTensors {
  std::array<Tensor, kParts> parts, scale_invs;
  Tensor missed;
};

// `settings` has all of the kernel's arguments but its entries and their dtypes.
void update(Builder& builder, const std::string& name, const Kernel<UpdateArgs>& settings,
            const std::vector<UpdateTensors>& tensors);

}  // namespace octavo
