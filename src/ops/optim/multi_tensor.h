// Updates and norms of many tensors in few launches.
#pragma once

#include <array>
#include <vector>

#include "contracts/multi_tensor.h"
#include "plan/builder.h"

namespace octavo {

// The L2 norms of the rows of dense matrices, one after the other, in FP32.
Tensor row_norms(Builder& builder, const std::vector<Tensor>& matrices);

using PartTypes = std::array<DType, kParts>;

// What one parameter's update touches, by Part. Each is dense or absent.
struct UpdateTensors {
  std::array<Tensor, kParts> parts, scale_invs;
  Tensor missed;

  [[nodiscard]] PartTypes dtypes() const;

  // As the kernel's next entry, which it gives.
  template <class Args>
  typename Args::Entry& add_to(Kernel<Args>& kernel) const {
    Args& args = *kernel;
    typename Args::Entry& entry = args.entries[args.count++];
    entry.elements = parts[kGradient].elements();
    entry.first_chunk = std::exchange(args.chunks, args.chunks + ceil_div(entry.elements, UpdateArgs::kChunk));
    kernel.read(const_cast<const void*&>(entry.data[kGradient]), parts[kGradient]);
    kernel.read(entry.missed, missed);
    for (size_t part = kParam; part < kParts; ++part) {
      kernel.write(entry.data[part], parts.at(part));
      if (part >= kMaster) kernel.write(entry.scale_invs[part - kMaster], scale_invs.at(part));
    }
    return entry;
  }
};

// `settings` has all of the kernel's arguments but its entries and their dtypes.
void update(Builder& builder, const std::string& name, const Kernel<UpdateArgs>& settings,
            const std::vector<UpdateTensors>& tensors);

}  // namespace octavo
