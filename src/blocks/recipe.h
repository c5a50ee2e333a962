// A recipe says how each operand of a linear layer's three GEMMs is quantized. Blocks never ask for its name.
#pragma once

#include <array>
#include <optional>

#include "blocks/call.h"
#include "ops/quantization.h"

namespace octavo {

// From the options `<operand>.format`, `.margin`, `.amax_epsilon` and `.power_of_two`. Empty without a format.
std::optional<Quantizer> read_quantizer(Options& options, const std::string& operand);

struct Recipe {
  explicit Recipe(Options& options);

  // `scaling` is the first two rows of a delayed-scaling state, or absent for current scaling.
  [[nodiscard]] Quantization quantization(Slot slot, const Tensor& scaling) const;
  [[nodiscard]] bool quantizes() const { return quantizers[0].has_value(); }

  std::array<std::optional<Quantizer>, kSlots> quantizers;  // all three or none
  bool fast_fprop = false, fast_dgrad = false, fast_wgrad = false;
  bool record_amax = true;
};

}  // namespace octavo
