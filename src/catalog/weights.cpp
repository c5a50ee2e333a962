// The quantized copies of weights, for a caller who keeps them between calls.
//
// The input `checksum` receives that of the weight. If the copies come as inputs too, under their names as outputs, it
// must hold the one that they were made with. The op then rewrites them in place, and only if the weight has changed.
#include "blocks/experts.h"
#include "blocks/weight.h"
#include "catalog/catalog.h"
#include "ops/checksum.h"

namespace octavo {
namespace {

class Copies {
 public:
  Copies(Call& call, const std::vector<Tensor>& parts)
      : call_(call),
        builder_(call.builder()),
        are_given_(call.has("rowwise") || call.has("columnwise")),
        scope_(builder_, are_given_ ? "refresh" : "") {
    if (are_given_ || call.has("checksum")) {
      checksums_ = {checksum(builder_, parts), call.exact("checksum", DType::kInt64, {1})};
    }
  }

  [[nodiscard]] GateSite gate() const { return are_given_ ? checksums_ : GateSite{}; }

  void add(const std::string& name, const Tensor& codes, const Scales& scales) {
    if (!call_.options().flag(name, true)) return;
    add_part(name, codes);
    if (scales.scale_inv) add_part(within(name, "scale_inv"), scales.scale_inv);
    if (scales.blocks) add_part(within(name, "block_scales"), scales.blocks);
  }

  // The checksum goes last, so that whoever finds the new one finds the new copies too.
  void finish() {
    gated_copy(builder_, gate(), stores_);
    if (checksums_.present) gated_copy(builder_, {}, {{checksums_.present, checksums_.earlier}});
  }

 private:
  void add_part(const std::string& name, const Tensor& tensor) {
    if (!are_given_) return call_.output(name, tensor, tensor.shape);
    stores_.emplace_back(tensor, call_.exact(name, tensor.dtype, tensor.shape));
  }

  Call& call_;
  Builder& builder_;
  bool are_given_;
  Builder::Scope scope_;
  GateSite checksums_;
  std::vector<std::pair<Tensor, Tensor>> stores_;
};

Tensor first_part(Call& call) { return call.floats(call.has("weight.0") ? "weight.0" : "weight"); }

Quantization read_quantization(Call& call, int64_t matrices) {
  Quantization quantization{read_quantizer(call.options(), "")};
  require(quantization.quantizer.has_value(), "option format is required");
  if (!quantization.has_many_scales() && call.has("scaling")) {
    const Tensor scaling = call.state("scaling", DType::kFloat32, {2, matrices * kSlots});
    quantization.scale = scaling.slice(1, static_cast<int64_t>(Slot::kWeight), 1);
    if (call.options().flag("record_amax", true)) quantization.amax = quantization.scale.slice(0, 1, 1);
  }
  return quantization;
}

}  // namespace

void plan_quantize_weight(Call& call) {
  Builder& builder = call.builder();
  const Tensor first = first_part(call);
  require(first.rank() == 2, "weight must be a matrix, got shape ", first.shape);
  call.set_dtype(first.dtype);
  const std::vector<Tensor> parts = call.parts("weight", {first.columns()});
  Quantization quantization = read_quantization(call, 1);
  if (quantization.quantizer->stochastic) quantization.rounding = call.rounding();
  Copies copies(call, parts);
  quantization.gate = copies.gate();
  Operand weight = produce(builder, Source::joined(builder, parts, widest_dtype(parts)), quantization);
  if (weight.scale_inv) weight.rowwise_scales.scale_inv = weight.columnwise_scales.scale_inv = weight.scale_inv;
  copies.add("rowwise", weight.rowwise, weight.rowwise_scales);
  copies.add("columnwise", weight.columnwise, weight.columnwise_scales);
  copies.finish();
}

void plan_grouped_quantize(Call& call) {
  call.set_dtype(first_part(call).dtype);
  ExpertWeights weights(call, "weight");
  require(!weights.is_stored(), "the weight must not be quantized already");
  Quantization quantization = read_quantization(call, weights.stack().shape[0]);
  require(keeps_codes(*quantization.quantizer), "the scheme must be tensor, row or block");
  Copies copies(call, weights.parts());
  quantization.gate = copies.gate();
  const GroupedOperand operand = weights.load(quantization);
  copies.add("rowwise", operand.rowwise.data, {operand.rowwise.scale_inv});
  copies.add("columnwise", operand.columnwise.data, {operand.columnwise.scale_inv});
  copies.finish();
}

}  // namespace octavo
