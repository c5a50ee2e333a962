#include "blocks/recipe.h"

#include <cmath>

#include "formats/microscaling.h"
#include "ops/copy.h"
#include "ops/gemm/gemm.h"
#include "ops/quantize/block_scaled.h"
#include "ops/quantize/dequantize.h"

namespace octavo {
namespace {

Tensor read_scales(Call& call, const std::string& name, DType dtype, const std::optional<Shape>& shape) {
  if (!shape) return {};
  require(call.has(name), "input ", name, " is required");
  return call.exact(name, dtype, *shape);
}

Factor factor_as(Backward form, Builder& builder, const Operand& operand, DType dtype) {
  if (form == Backward::kQuantized) return over_rows(operand);
  const Tensor plain =
      form == Backward::kHighPrecision ? operand.plain : dequantize(builder, over_columns(operand), dtype);
  const Tensor matrix = dense(builder, plain.slice(0, 0, operand.rows).slice(1, 0, operand.columns), dtype);
  return over_rows(matrix);
}

}  // namespace

Quantizer read_scheme(Options& options, const std::string& operand, DType format) {
  Quantizer quantizer{format};
  quantizer.scheme = options.choice<Scheme>(within(operand, "scheme"),
                                            {{"tensor", Scheme::kTensor},
                                             {"row", Scheme::kRow},
                                             {"block", Scheme::kBlock},
                                             {"mx", Scheme::kMx},
                                             {"nv", Scheme::kNv}},
                                            Scheme::kTensor);
  const bool nv = quantizer.scheme == Scheme::kNv;
  require(nv == (format == kE2M1Pairs), "option ", within(operand, "scheme"),
          " must be nv for E2M1 values, which come as uint8, and for no others; got values of ", format);
  require(!quantizer.rotates() || quantizer.scheme == Scheme::kRow, "option ", within(operand, "scheme"),
          " must be row for int8 values");
  quantizer.square = quantizer.has_blocks() && options.flag(within(operand, "square"));
  quantizer.row_scaled = nv && !quantizer.square && options.flag(within(operand, "row_scaled"));
  quantizer.rule.power_of_two = quantizer.scheme < Scheme::kMx && options.flag(within(operand, "power_of_two"));
  return quantizer;
}

std::optional<Quantizer> read_quantizer(Options& options, const std::string& operand) {
  if (!options.has(within(operand, "format"))) return {};
  const auto format = options.choice<DType>(
      within(operand, "format"),
      {{"e4m3", DType::kE4M3}, {"e5m2", DType::kE5M2}, {"e2m1", kE2M1Pairs}, {"int8", DType::kInt8}});
  Quantizer quantizer = read_scheme(options, operand, format);
  if (quantizer.scheme == Scheme::kNv) {
    const double largest_scale = options.real(within(operand, "largest_scale"), 1, 448, 448);
    quantizer.rule.target = static_cast<float>(largest_scale) * E2M1::kLargest;
    quantizer.hadamard = options.flag(within(operand, "hadamard"));
    quantizer.stochastic = options.flag(within(operand, "stochastic"));
    const std::string key = within(operand, "four_over_six");
    quantizer.four_over_six = options.choice<FourOverSix>(
        key, {{"MAE", FourOverSix::kAbsolute}, {"MSE", FourOverSix::kSquared}}, FourOverSix::kOff);
    require(quantizer.four_over_six == FourOverSix::kOff || (!quantizer.hadamard && !quantizer.stochastic), "option ",
            key, " cannot be combined with the Hadamard transform or stochastic rounding");
  } else if (quantizer.scheme != Scheme::kMx) {
    const double margin = quantizer.scheme == Scheme::kTensor ? options.real(within(operand, "margin"), -24, 24, 0) : 0;
    quantizer.rule.target = static_cast<float>(largest_value(format) / std::exp2(margin));
    quantizer.rule.amax_epsilon =
        static_cast<float>(options.real(within(operand, "amax_epsilon"), 0, kLargestFloat, 0));
  }
  return quantizer;
}

Factor read_quantized_factor(Call& call, const std::string& name) {
  const Tensor data = call.input(name);
  if (!holds_codes(data.dtype)) {
    fail(OCTAVO_INVALID_DTYPE, name, " must be quantized, as FP8, as int8 or as uint8 for pairs of E2M1, got ",
         data.dtype);
  }
  const Quantizer quantizer = read_scheme(call.options(), name, data.dtype);
  require(data.rank() == 2 && data.is_dense() && data.shape[0] % quantizer.padding() == 0 &&
              data.shape[1] * quantizer.values_per_byte() % quantizer.depth_padding() == 0,
          name, " must be a contiguous matrix padded to multiples of ", quantizer.padding(), " rows and ",
          quantizer.depth_padding(), " columns, got shape ", data.shape);
  const CopyShapes shapes = copy_shapes(quantizer, data.shape[0], data.shape[1] * quantizer.values_per_byte(), false);
  return {data, read_scales(call, name + ".scale_inv", DType::kFloat32, shapes.scale_inv),
          call.options().integer(name + ".rows", 0, data.shape[0], data.shape[0]),
          read_scales(call, name + ".block_scales", quantizer.block_scale_dtype(), shapes.block_scales), quantizer};
}

bool has_separable_rows(const Factor& factor) {
  return !factor.is_quantized() || (factor.quantizer.scheme < Scheme::kMx && !factor.quantizer.square);
}

// Block scales lie block by block, so those of some rows are gathered.
Factor some_rows(Builder& builder, Factor factor, int64_t first, int64_t rows) {
  factor.rows = rows;
  factor.data = factor.data.slice(0, first, rows);
  if (factor.block_scales) {
    factor.block_scales = dense(builder, factor.block_scales.slice(1, first, rows), DType::kFloat32);
  } else if (factor.is_quantized() && factor.quantizer.scheme == Scheme::kRow) {
    factor.scale_inv = factor.scale_inv.slice(0, first, rows);
  }
  return factor;
}

Recipe::Recipe(Options& options, const std::string& layer) {
  auto read = [&](const char* operand) {
    const std::string own = within(layer, operand);
    return read_quantizer(options, options.has(within(own, "format")) ? own : operand);
  };
  quantizers = {read("input"), read("weight"), read("gradient")};
  for (const auto& quantizer : quantizers) {
    require(quantizer.has_value() == quantizes(),
            "options input.format, weight.format and gradient.format go together");
  }
  if (!quantizes()) return;
  fast_fprop = options.flag("fprop.fast_accumulation");
  fast_dgrad = options.flag("dgrad.fast_accumulation");
  fast_wgrad = options.flag("wgrad.fast_accumulation");
  record_amax = options.flag("record_amax", true);
  calibrates = options.flag("calibrate");
  options.flag("fp8_dpa");  // attention reads it, and one recipe serves layers with and without that
  backward = options.choice<Backward>(
      "backward", {{"high_precision", Backward::kHighPrecision}, {"dequantized", Backward::kDequantized}}, backward);
  wgrad = options.flag("high_precision_wgrad") ? Backward::kHighPrecision : backward;
  // Calibration leaves the operands plain, so the backward pass takes them as they are.
  if (calibrates) backward = wgrad = Backward::kQuantized;
  auto& [input, weight, gradient] = quantizers;
  if (options.flag("square_wgrad_input")) {
    require(input->scheme == Scheme::kBlock, "option square_wgrad_input needs the scheme block for the input");
    input->square_columnwise = true;
  }
  require(input->hadamard == gradient->hadamard && !weight->hadamard,
          "the Hadamard transform must be on both the input and the gradient or on neither, and not on the weight, "
          "or it would not cancel");
  require(input->rotates() == weight->rotates() && input->rotates() == gradient->rotates(),
          "the format int8 must be that of all three operands or of none, or its rotation would not cancel");
  require(!input->stochastic && !weight->stochastic,
          "stochastic rounding must be on the gradient alone, since the backward pass casts the others again");
}

Quantization Recipe::quantization(Slot slot, const Tensor& scaling, const RoundingSite& rounding) const {
  if (slot == Slot::kGradient && (backward != Backward::kQuantized || calibrates)) return {};
  Quantization result{quantizers.at(static_cast<size_t>(slot))};
  if (slot == Slot::kGradient) result.rounding = rounding;
  require(scaling || !calibrates, "option calibrate needs a delayed-scaling state for each linear layer");
  // Static scales for inputs record nothing, and come beside weights that are stored with any scheme.
  if (!scaling || (slot == Slot::kWeight && !record_amax && result.has_many_scales())) return result;
  require(!result.has_many_scales(), "a delayed-scaling state needs the scheme tensor for every operand");
  const Tensor column = scaling.slice(1, static_cast<int64_t>(slot), 1);
  result.scale = column.slice(0, 0, 1);
  if (record_amax) result.amax = column.slice(0, 1, 1);
  return calibrates ? Quantization{.amax = result.amax} : result;
}

Factor Recipe::backward_factor(Builder& builder, const Operand& operand, DType dtype) const {
  return factor_as(backward, builder, operand, dtype);
}

Factor Recipe::wgrad_input(Builder& builder, const Operand& x, DType dtype) const {
  return factor_as(wgrad, builder, x, dtype);
}

Factor Recipe::wgrad_gradient(Builder& builder, const Operand& dy, DType dtype) const {
  return wgrad == backward ? over_rows(dy) : factor_as(wgrad, builder, dy, dtype);
}

}  // namespace octavo
