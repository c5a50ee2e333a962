// The single ops as the C API offers them.
#include "blocks/activation.h"
#include "blocks/norm.h"
#include "blocks/recipe.h"
#include "catalog/catalog.h"
#include "ops/copy.h"
#include "ops/gemm/gemm.h"
#include "ops/quantize/block_scaled.h"
#include "ops/quantize/dequantize.h"
#include "ops/quantize/scaling.h"

namespace octavo {
namespace {

// From the option `format` and its fellows, and the inputs `scale`, `amax` and `seed` where they have a use.
Quantization read_quantization(Call& call) {
  Quantization quantization{read_quantizer(call.options(), "")};
  if (!quantization.quantizer) return quantization;
  if (quantization.quantizer->stochastic) quantization.rounding = call.rounding();
  if (quantization.has_many_scales()) return quantization;
  quantization.scale = call.state("scale", DType::kFloat32, {1});
  quantization.amax = call.state("amax", DType::kFloat32, {1});
  return quantization;
}

Tensor read_copy_amax(Call& call, const Quantizer& quantizer, const Tensor& x, bool columnwise) {
  const std::string copy = columnwise ? "columnwise" : "rowwise";
  const auto shape =
      copy_shapes(quantizer, x.shape[columnwise ? 1 : 0], x.shape[columnwise ? 0 : 1], columnwise).scale_inv;
  return shape && call.options().flag(copy, true) ? call.state(copy + ".amax", DType::kFloat32, *shape) : Tensor{};
}

void output_copy(Call& call, const std::string& name, const Tensor& codes, const Scales& scales) {
  if (!call.options().flag(name, true)) return;
  call.output(name, codes, codes.shape);
  if (scales.scale_inv) call.output(name + ".scale_inv", scales.scale_inv, scales.scale_inv.shape);
  if (scales.blocks) call.output(name + ".block_scales", scales.blocks, scales.blocks.shape);
}

// Outputs `y`, or if it is quantized `rowwise` and `columnwise` with their scales. Returns the gradient of y.
Tensor finish_forward(Call& call, const Operand& y, Shape shape) {
  shape.back() = y.columns;
  if (y.quantizer) {
    output_copy(call, "rowwise", y.rowwise, y.rowwise_scales);
    output_copy(call, "columnwise", y.columnwise, y.columnwise_scales);
    if (y.scale_inv) call.output("scale_inv", y.scale_inv, {1});
  } else {
    call.output("y", y.plain, shape);
  }
  call.builder().begin_backward();
  return call.output_gradient("y", shape);
}

template <class Kind>
void plan_with_cast(Call& call) {
  Builder& builder = call.builder();
  const Tensor x = call.principal("x");
  Kind block(call, "", x.shape);
  const LazyMatrix y = block.forward(LazyMatrix::of(builder, call.matrix(x)));
  const Tensor dy = finish_forward(call, y.compute({.quantization = read_quantization(call)}), x.shape);
  call.gradient(x, block.backward(LazyMatrix::of(builder, dy)).plain());
}

Factor plain_factor(Call& call, const std::string& name, const Tensor& data) {
  require(data.rank() == 2, name, " must be a matrix, got shape ", data.shape);
  const bool transposed = data.dtype == call.dtype() && data.swap_axes(0, 1).is_dense();
  return {transposed ? data : dense(call.builder(), data, call.dtype()), {}, data.shape[0]};
}

}  // namespace

void plan_quantize(Call& call) {
  const Tensor x = call.principal("x");
  Quantization quantization = read_quantization(call);
  require(quantization.quantizer.has_value(), "option format is required");
  const Tensor matrix = call.matrix(x);
  if (quantization.has_many_scales()) {
    quantization.rowwise_amax = read_copy_amax(call, *quantization.quantizer, matrix, false);
    quantization.columnwise_amax = read_copy_amax(call, *quantization.quantizer, matrix, true);
  }
  call.gradient(x, finish_forward(call, produce(call.builder(), Source::of(matrix), quantization), x.shape));
}

void plan_dequantize(Call& call) {
  call.set_dtype({});
  const Factor x = read_quantized_factor(call, "x");
  const int64_t columns = call.options().integer("x.columns", 0, x.depth(), x.depth());
  const Tensor padded = dequantize(call.builder(), x, call.dtype());
  call.output("y", padded.slice(0, 0, x.rows).slice(1, 0, columns), {x.rows, columns});
}

// Its gradients are products too, and `linear` plans all three.
void plan_gemm(Call& call) {
  const bool quantized = holds_codes(call.input("a").dtype);
  if (quantized) call.set_dtype({});
  const Factor a = quantized ? read_quantized_factor(call, "a") : plain_factor(call, "a", call.principal("a"));
  const Factor b = quantized ? read_quantized_factor(call, "b") : plain_factor(call, "b", call.operand("b"));
  require(a.quantizer.rotates() == b.quantizer.rotates(),
          "a and b must both be int8 or neither, or its rotation would not cancel; got ", a.data.dtype, " and ",
          b.data.dtype);
  const int64_t padding = quantized ? greater(a.quantizer.depth_padding(), b.quantizer.depth_padding()) : 1;
  require(round_up(a.depth(), padding) == round_up(b.depth(), padding), "b must have a's ", a.depth(),
          " columns, got shape ", b.data.shape);
  const GemmSpec spec{
      .dtype = call.dtype(),
      .bias = call.optional("bias", {b.rows}),
      .residual = call.optional("residual", {a.rows, b.rows}),
      .fast_accumulation = quantized && call.options().flag("fast_accumulation"),
      .preference = call.options().choice<Preference>(
          "prefer", {{"octavo", Preference::kOctavo}, {"cublaslt", Preference::kCublas}}, Preference::kFaster)};
  call.output("y", gemm(call.builder(), "gemm", a, b, spec), {a.rows, b.rows});
}

void plan_norm(Call& call) { plan_with_cast<NormBlock>(call); }

void plan_activation(Call& call) { plan_with_cast<ActivationBlock>(call); }

// y = residual + dropout(x + bias).
void plan_combine(Call& call) {
  Builder& builder = call.builder();
  const Tensor x = call.principal("x");
  const Tensor bias = call.optional("bias", {x.columns()});
  const Tensor residual = call.optional("residual", x.shape);
  const DropoutSite dropout = call.dropout("dropout");
  const Source source = Source::combination(call.matrix(x), bias, dropout, call.matrix(residual));
  const Tensor dy = finish_forward(call, produce(builder, source, read_quantization(call)), x.shape);
  const Operand dx = produce(builder, Source::combination(dy, {}, dropout, {}));
  call.gradient(x, dx.plain);
  if (bias) call.gradient(call.input("bias"), sum_rows(builder, dx.tile_sums, call.input("bias").dtype));
  if (residual) call.gradient(call.input("residual"), dy);
}

void plan_update_scales(Call& call) {
  const Recipe recipe(call.options());
  std::array<ScaleRule, kSlots> rules;
  for (size_t slot = 0; slot < rules.size(); ++slot) {
    const std::optional<Quantizer>& quantizer = recipe.quantizers.at(slot);
    if (!quantizer)
      fail(OCTAVO_INVALID_ARGUMENT, "options input.format, weight.format and gradient.format are required");
    require(quantizer->scheme == Scheme::kTensor, "a delayed-scaling state needs the scheme tensor for every operand");
    rules.at(slot) = quantizer->rule;
  }
  const Shape shape{1 + call.options().integer("history", 1, int64_t{1} << 24),
                    kSlots * call.options().integer("groups", 1, int64_t{1} << 20, 1)};
  std::vector<Tensor> states;
  while (const Tensor state = call.state(text("state.", states.size()), DType::kFloat32, shape))
    states.push_back(state);
  const Tensor previous = update_scales(call.builder(), states, rules, call.options().flag("most_recent"));
  call.output("previous", previous, previous.shape);
}

}  // namespace octavo
