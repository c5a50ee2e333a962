#include "blocks/recipe.h"

#include <cmath>

namespace octavo {

std::optional<Quantizer> read_quantizer(Options& options, const std::string& operand) {
  if (!options.has(within(operand, "format"))) return {};
  const auto format = options.choice<DType>(within(operand, "format"), {{"e4m3", DType::kE4M3}, {"e5m2", DType::kE5M2}});
  const double margin = options.real(within(operand, "margin"), -24, 24, 0);
  return Quantizer{format,
                   {.target = static_cast<float>(largest_value(format) / std::exp2(margin)),
                    .amax_epsilon = static_cast<float>(options.real(within(operand, "amax_epsilon"), 0, kLargestFloat, 0)),
                    .power_of_two = options.flag(within(operand, "power_of_two"))}};
}

Recipe::Recipe(Options& options)
    : quantizers{read_quantizer(options, "input"), read_quantizer(options, "weight"),
                 read_quantizer(options, "gradient")} {
  for (const auto& quantizer : quantizers) {
    require(quantizer.has_value() == quantizes(), "options input.format, weight.format and gradient.format go together");
  }
  if (!quantizes()) return;
  fast_fprop = options.flag("fprop.fast_accumulation");
  fast_dgrad = options.flag("dgrad.fast_accumulation");
  fast_wgrad = options.flag("wgrad.fast_accumulation");
  record_amax = options.flag("record_amax", true);
}

Quantization Recipe::quantization(Slot slot, const Tensor& scaling) const {
  Quantization result{quantizers.at(static_cast<size_t>(slot))};
  if (!scaling) return result;
  const Tensor column = scaling.slice(1, static_cast<int64_t>(slot), 1);
  result.scale = column.slice(0, 0, 1);
  if (record_amax) result.amax = column.slice(0, 1, 1);
  return result;
}

}  // namespace octavo
