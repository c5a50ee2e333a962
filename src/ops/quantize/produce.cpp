#include "ops/quantize/produce.h"

#include <algorithm>
#include <array>

#include "ops/copy.h"
#include "ops/quantize/block_scaled.h"
#include "ops/quantize/side_cast.h"
#include "ops/quantize/sink.h"

namespace octavo {
namespace {

using Produce = Kernel<ProduceArgs>;

// The source is computed twice rather than stored in between, which never moves more bytes.
Tensor measure(Builder& builder, const Source& source, const Quantization& quantization) {
  const bool only_records = !quantization.quantizer && quantization.amax;
  if (!only_records && (!quantization.quantizer || quantization.repeated)) return {};
  if (!only_records && source.measured) return source.measured;
  if (!only_records && source.producer == Producer::kCopy && source.later.empty()) {
    if (Tensor noted = builder.noted_amax(source.x)) return noted;
  }
  Tensor amax = only_records ? quantization.amax : builder.zeros(DType::kFloat32, {1});
  Produce kernel;
  source.bind(kernel);
  quantization.gate.bind(kernel);
  kernel->measure = true;
  kernel.read(kernel->sinks[0].source.known, quantization.scale);
  kernel.write(kernel->sinks[0].amax, amax);
  kernel.record(builder, "measure");
  return amax;
}

Operand cast_by_guess(Builder& builder, const Source& source, const Quantization& quantization) {
  const Tensor amax = builder.zeros(DType::kFloat32, {1}), notes = builder.zeros(DType::kInt32, {2});
  Produce first, second;
  source.bind(first);
  source.bind(second);
  Operand result =
      bind_sink(builder, second, *second, second->sinks[0], second->columns, quantization, source.plain, amax);
  Sink& sink = first->sinks[0] = second->sinks[0];
  first.read(sink.source.known, quantization.guess);
  first.write(sink.amax, amax);
  first.offer(sink.rowwise, result.rowwise);
  first.offer(sink.columnwise, result.columnwise);
  first.write(first->guess.notes, notes);
  first.record(builder, "guess");
  if (auto side = side_cast(builder, source, quantization, result)) {
    side->read((*side)->source.known, quantization.guess);
    side->write((*side)->amax, amax);
    side->write((*side)->notes, notes);
    offer_side_cast(builder, *side);
  }
  second.read(second->guess.noted, notes);
  second.update(second->guess.kept, quantization.guess);
  second.record(builder, name_of(source.producer));
  return result;
}

}  // namespace

const char* name_of(Producer producer) {
  constexpr std::array kNames{"quantize",       "combine", "normalize", "activation", "activation_backward",
                              "close_attention"};
  return kNames.at(static_cast<size_t>(producer));
}

Source Source::of(const Tensor& x) { return {.x = x, .plain = x}; }

Source Source::joined(Builder& builder, const std::vector<Tensor>& parts, DType dtype) {
  auto fits = [](const Tensor& part) { return part.elements() > 0 && part.shape[0] % kPartRows == 0; };
  if (parts.size() == 1 || parts.size() > 1 + kLaterParts || !std::ranges::all_of(parts, fits)) {
    return of(concatenate(builder, parts, dtype));
  }
  Source source{.x = dense(builder, parts[0], dtype)};
  for (size_t index = 1; index < parts.size(); ++index) source.later.push_back(dense(builder, parts[index], dtype));
  return source;
}

Source Source::combination(const Tensor& x, const Tensor& bias, const DropoutSite& dropout, const Tensor& residual) {
  if (!bias && !dropout && !residual) return of(x);
  return {.producer = Producer::kCombine, .x = x, .other = residual, .bias = bias, .dropout = dropout};
}

Source Source::activated(const Tensor& x, const Activation& activation) {
  return {.producer = Producer::kActivation, .x = x, .activation = activation};
}

void Source::prepare_early_cast(Builder& builder, RowCast& cast, const Quantization& quantization) {
  if (!quantization.quantizer) return;
  const Quantizer& quantizer = *quantization.quantizer;
  if (quantizer.scheme == Scheme::kTensor) measured = builder.zeros(DType::kFloat32, {1});
  const bool by_blocks = quantizer.scheme == Scheme::kBlock && !quantizer.square;
  if (!builder.target().is_cuda() || quantizer.format != DType::kE4M3 || columns() % 128 != 0 || x.shape[0] == 0)
    return;
  if (!by_blocks && !quantization.scale) return;
  const CopyShapes shapes = copy_shapes(quantizer, x.shape[0], columns(), false);
  codes = builder.temporary(quantizer.format, shapes.codes);
  if (shapes.block_scales) block_scales = builder.temporary(DType::kFloat32, *shapes.block_scales);
  cast.rule = quantizer.rule;
  cast.overflow_scale = overflow_scale(x.dtype);
}

Operand produce(Builder& builder, const Source& source, const Quantization& quantization) {
  if (quantization.has_many_scales()) {
    Operand result = produce(builder, source);
    const bool fused = fuses_with_blocks(builder.target(), source, quantization);
    quantize_blocks(builder, fused ? source : Source::of(result.plain), {&result, 1}, {&quantization, 1});
    if (source.codes)
      std::tie(result.rowwise, result.rowwise_scales.blocks) = std::tie(source.codes, source.block_scales);
    return result;
  }
  if (quantization.guess) return cast_by_guess(builder, source, quantization);
  const Tensor measured = measure(builder, source, quantization);
  Produce kernel;
  source.bind(kernel);
  quantization.gate.bind(kernel);
  kernel->cast_early = static_cast<bool>(source.codes);
  Operand result = bind_sink(builder, kernel, *kernel, kernel->sinks[0], kernel->columns, quantization, source.plain,
                             measured, source.codes);
  kernel.record(builder, name_of(source.producer));
  if (auto side = side_cast(builder, source, quantization, result)) {
    side->read((*side)->source.known, quantization.scale);
    side->read((*side)->source.measured, measured);
    side->update((*side)->amax, quantization.amax);
    side->offer((*side)->scale, result.scale);
    side->offer((*side)->scale_inv, result.scale_inv);
    offer_side_cast(builder, *side);
  }
  return result;
}

std::pair<Operand, Operand> activation_backward(Builder& builder, const Tensor& dy, const Tensor& x,
                                                const Activation& activation, const Quantization& gradient,
                                                const Quantization& value) {
  const Source source{.producer = Producer::kActivationGradient, .x = x, .other = dy, .activation = activation};
  if (gradient.has_many_scales() || value.has_many_scales()) {
    const auto [dx, y] = activation_backward(builder, dy, x, activation);
    if (!fuses_with_blocks(builder.target(), source, gradient) || !fuses_with_blocks(builder.target(), source, value)) {
      const Operand quantized_dx = gradient.quantizer ? produce(builder, Source::of(dx.plain), gradient) : dx;
      return {quantized_dx, produce(builder, Source::of(y.plain), value)};
    }
    std::array results{dx, y};
    quantize_blocks(builder, source, results, std::array{gradient, value});
    return {results[0], results[1]};
  }
  const Tensor measured = measure(builder, source, gradient);
  Produce kernel;
  source.bind(kernel);
  std::pair results{bind_sink(builder, kernel, *kernel, kernel->sinks[0], x.shape[1], gradient, {}, measured),
                    bind_sink(builder, kernel, *kernel, kernel->sinks[1], kernel->columns, value)};
  kernel.record(builder, name_of(source.producer));
  return results;
}

}  // namespace octavo
