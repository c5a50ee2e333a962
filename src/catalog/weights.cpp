// The quantized copies of weights, for a caller who keeps them between calls.
//
// The input `checksum` receives that of the weight. If the copies come as inputs too, under their names as outputs, it
// must hold the one that they were made with. The op then rewrites them in place, and only if the weight has changed.
// With the `scale` and `amax` that update_weights gave, it does all else that a new cast would: see ScaleCheckArgs.
#include "blocks/experts.h"
#include "blocks/kept_copies.h"
#include "blocks/weight.h"
#include "catalog/catalog.h"
#include "ops/optim/update_weights.h"

namespace octavo {
namespace {

// `cast(quantization, amax)` gives the weight's operand.
template <class Cast>
void plan_copies(Call& call, const std::vector<Tensor>& parts, int64_t matrices, Quantization quantization,
                 const Cast& cast) {
  const bool rowwise = call.options().flag("rowwise", true), columnwise = call.options().flag("columnwise", true);
  const bool are_given = call.has("rowwise") || call.has("columnwise");
  const Builder::Scope scope(call.builder(), are_given ? "refresh" : "");
  const Checksum present = are_given || call.has("checksum") ? checksum(call.builder(), parts) : Checksum{};
  const GateSite gate = present.sum ? compare_checksums(call, "", present) : GateSite{};
  if (are_given) quantization.gate = gate;
  if (are_given && !quantization.has_many_scales() && call.has("scale")) {
    check_scales(call.builder(), quantization,
                 {call.exact("scale", DType::kFloat32, {matrices}), call.exact("amax", DType::kFloat32, {matrices})});
  }
  const NamedTensors copies = name_copies(cast(quantization, present.amax), rowwise, columnwise);
  if (are_given) return store_copies(call, "", gate, copies);
  for (const auto& [name, tensor] : copies) call.output(name, tensor, tensor.shape);
  if (present.sum) store_copies(call, "", gate, {});
}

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
  plan_copies(call, parts, 1, quantization,
              [&](const Quantization& gated, const Tensor& amax) { return cast_weight(builder, parts, gated, amax); });
}

void plan_grouped_quantize(Call& call) {
  call.set_dtype(first_part(call).dtype);
  ExpertWeights weights(call, "weight");
  require(!weights.is_stored(), "the weight must not be quantized already");
  const Quantization quantization = read_quantization(call, weights.stack().shape[0]);
  require(keeps_codes(*quantization.quantizer), "the scheme must be tensor, row or block");
  plan_copies(call, weights.parts(), weights.stack().shape[0], quantization,
              [&](const Quantization& gated, const Tensor& /*amax*/) { return weights.load(gated); });
}

}  // namespace octavo
