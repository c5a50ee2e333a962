// A recipe says how each operand of a linear layer's three GEMMs is quantized. Blocks never ask for its name.
#pragma once

#include <array>
#include <optional>

#include "blocks/call.h"
#include "ops/quantize/quantization.h"

namespace octavo {

// What decoding needs besides the format: the options `<operand>.scheme`, `.square`, `.row_scaled` and `.power_of_two`.
Quantizer read_scheme(Options& options, const std::string& operand, DType format);
// Those, `<operand>.format` and the options that only casting needs. Empty without a format.
std::optional<Quantizer> read_quantizer(Options& options, const std::string& operand);

inline bool holds_codes(DType dtype) { return is_8_bit_code(dtype) || dtype == kE2M1Pairs; }
// One copy as `quantize` gives it: the input `name`, its scales, and the options of read_scheme().
Factor read_quantized_factor(Call& call, const std::string& name);

// Whether some_rows() takes it.
bool has_separable_rows(const Factor& factor);
// Of a quantized factor, `first` and `rows` must be multiples of its padding.
Factor some_rows(Builder& builder, Factor factor, int64_t first, int64_t rows);

// What the backward pass multiplies. With the last two its gradients are not quantized.
enum class Backward : uint8_t { kQuantized, kHighPrecision, kDequantized };

struct Recipe {
  // Quantizers given for this layer, such as `fc1.input.format`, come before those for all layers.
  explicit Recipe(Options& options, const std::string& layer = "");

  // `scaling` is the first two rows of a delayed-scaling state, or absent for current scaling.
  [[nodiscard]] Quantization quantization(Slot slot, const Tensor& scaling, const RoundingSite& rounding = {}) const;
  [[nodiscard]] bool quantizes() const { return quantizers[0].has_value(); }
  [[nodiscard]] bool rounds_stochastically() const {
    return quantizers[2] && quantizers[2]->stochastic && backward == Backward::kQuantized;
  }
  // An input or a weight as a factor of the backward pass, which sums over its rows.
  [[nodiscard]] Factor backward_factor(Builder& builder, const Operand& operand, DType dtype) const;
  // The two factors of the weight's gradient.
  [[nodiscard]] Factor wgrad_input(Builder& builder, const Operand& x, DType dtype) const;
  [[nodiscard]] Factor wgrad_gradient(Builder& builder, const Operand& dy, DType dtype) const;

  std::array<std::optional<Quantizer>, kSlots> quantizers;  // all three or none
  bool fast_fprop = false, fast_dgrad = false, fast_wgrad = false;
  bool record_amax = true;
  bool calibrates = false;  // records the amaxes of inputs and weights, and quantizes nothing
  Backward backward = Backward::kQuantized;
  Backward wgrad = Backward::kQuantized;  // differs if only the input's gradient is a quantized product
};

}  // namespace octavo
