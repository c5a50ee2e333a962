// The quantized copies of weights, for a caller who keeps them between calls.
//
// The input `checksum` receives that of the weight. If the copies come as inputs too, under their names as outputs, it
// must hold the one that they were made with. The op then rewrites them in place, and only if the weight has changed.
// With the input `scale`, which they were cast by, it does all else that a new cast would: see ScaleCheckArgs.
#include "blocks/experts.h"
#include "blocks/kept_copies.h"
#include "blocks/weight.h"
#include "catalog/catalog.h"
#include "ops/optim/update_weights.h"

namespace octavo {
namespace {

// `cast(quantization, amax)` gives the weight's operand.
template <class Cast>
void plan_copies(Call& call, const std::vector<Tensor>& parts, Quantization quantization, const Cast& cast,
                 const Tensor& scale = {}) {
  const bool rowwise = call.options().flag("rowwise", true), columnwise = call.options().flag("columnwise", true);
  const bool are_given = call.has("rowwise") || call.has("columnwise");
  const Builder::Scope scope(call.builder(), are_given ? "refresh" : "");
  const Checksum present = are_given || call.has("checksum") ? checksum(call.builder(), parts) : Checksum{};
  const GateSite gate = present.sum ? compare_checksums(call, "", present) : GateSite{};
  if (are_given) quantization.gate = gate;
  if (scale) {
    require(static_cast<bool>(present.amax), "input scale needs a weight whose parts have one dtype");
    check_scale(call.builder(), quantization, present.amax, scale);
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
  const bool takes_scale = !quantization.has_many_scales() && (call.has("rowwise") || call.has("columnwise"));
  auto cast = [&](const Quantization& gated, const Tensor& amax) { return cast_weight(builder, parts, gated, amax); };
  plan_copies(call, parts, quantization, cast, takes_scale ? call.state("scale", DType::kFloat32, {1}) : Tensor{});
}

void plan_grouped_quantize(Call& call) {
  call.set_dtype(first_part(call).dtype);
  ExpertWeights weights(call, "weight");
  require(!weights.is_stored(), "the weight must not be quantized already");
  const Quantization quantization = read_quantization(call, weights.stack().shape[0]);
  require(keeps_codes(*quantization.quantizer), "the scheme must be tensor, row or block");
  plan_copies(call, weights.parts(), quantization,
              [&](const Quantization& gated, const Tensor& /*amax*/) { return weights.load(gated); });
}

}  // namespace octavo
