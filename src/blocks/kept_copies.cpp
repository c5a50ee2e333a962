#include "blocks/kept_copies.h"

#include "blocks/weight.h"
#include "ops/quantize/produce.h"

namespace octavo {
namespace {

void add_copy(NamedTensors& copies, const std::string& name, const Tensor& codes, const Scales& scales) {
  copies.emplace_back(name, codes);
  if (scales.scale_inv) copies.emplace_back(within(name, "scale_inv"), scales.scale_inv);
  if (scales.blocks) copies.emplace_back(within(name, "block_scales"), scales.blocks);
}

}  // namespace

NamedTensors name_copies(const Operand& weight, bool rowwise, bool columnwise) {
  auto scales = [&](const Scales& own) { return weight.scale_inv ? Scales{weight.scale_inv} : own; };
  NamedTensors copies;
  if (rowwise) add_copy(copies, "rowwise", weight.rowwise, scales(weight.rowwise_scales));
  if (columnwise) add_copy(copies, "columnwise", weight.columnwise, scales(weight.columnwise_scales));
  return copies;
}

NamedTensors name_copies(const GroupedOperand& weight, bool rowwise, bool columnwise) {
  NamedTensors copies;
  if (rowwise) add_copy(copies, "rowwise", weight.rowwise.data, {weight.rowwise.scale_inv});
  if (columnwise) add_copy(copies, "columnwise", weight.columnwise.data, {weight.columnwise.scale_inv});
  return copies;
}

GateSite compare_checksums(Call& call, const std::string& name, const Checksum& present) {
  return {present.sum, call.exact(within(name, "checksum"), DType::kInt64, {1})};
}

Operand cast_weight(Builder& builder, const std::vector<Tensor>& parts, const Quantization& quantization,
                    const Tensor& amax) {
  Source source = Source::joined(builder, parts, widest_dtype(parts));
  if (!quantization.has_many_scales()) source.measured = amax;
  return produce(builder, source, quantization);
}

void store_copies(Call& call, const std::string& name, const GateSite& gate, const NamedTensors& copies) {
  std::vector<std::pair<Tensor, Tensor>> pairs;
  for (const auto& [part, tensor] : copies) {
    pairs.emplace_back(tensor, call.exact(within(name, part), tensor.dtype, tensor.shape));
  }
  gated_copy(call.builder(), gate, pairs);
}

}  // namespace octavo
