// The quantized copies of a weight that a caller keeps between calls.
//
// They come as the inputs <name>.rowwise and <name>.columnwise, with their scales. <name>.checksum holds the checksum
// of the weight that they were made from. All are rewritten in place if the device finds that the weight has changed.
#pragma once

#include "blocks/call.h"
#include "ops/gemm/groups.h"
#include "runtime/error.h"

namespace octavo {

// The codes and scales of the copies, each with its name.
using NamedTensors = std::vector<std::pair<std::string, Tensor>>;
NamedTensors name_copies(const Operand& weight, bool rowwise, bool columnwise);
NamedTensors name_copies(const GroupedOperand& weight, bool rowwise, bool columnwise);

// The gate is shut while the checksum agrees with <name>.checksum.
GateSite compare_checksums(Call& call, const std::string& name, const Checksum& present);
// Of a dense layer's weight. `amax` may be absent.
Operand cast_weight(Builder& builder, const std::vector<Tensor>& parts, const Quantization& quantization,
                    const Tensor& amax);
// Stores copies that were cast behind that gate, and then the new checksum.
void store_copies(Call& call, const std::string& name, const GateSite& gate, const NamedTensors& copies);

// Both steps for a layer, around `cast(quantization, amax)`, if the call has the checksum.
template <class Cast>
void refresh_copies(Call& call, const std::string& name, const std::vector<Tensor>& parts, Quantization quantization,
                    const Cast& cast) {
  if (!call.has(within(name, "checksum"))) return;
  require(quantization.quantizer && call.has(within(name, "rowwise")), name, ".checksum needs ", name,
          ".rowwise and a recipe that quantizes the weight");
  require(!call.options().flag(within(name, "quantized_only")), name, ".checksum needs the weight's own values");
  const Builder::Scope scope(call.builder(), "refresh");
  const Checksum present = checksum(call.builder(), parts);
  quantization.gate = compare_checksums(call, name, present);
  const bool columnwise = call.has(within(name, "columnwise"));
  store_copies(call, name, quantization.gate, name_copies(cast(quantization, present.amax), true, columnwise));
}

}  // namespace octavo
