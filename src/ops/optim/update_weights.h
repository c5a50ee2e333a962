// An update of weights that also gives their quantized copies. See contracts/update_weights.h.
#pragma once

#include "contracts/update_weights.h"
#include "ops/optim/multi_tensor.h"
#include "ops/quantize/quantization.h"

namespace octavo {

struct UpdatedWeight {
  std::vector<UpdateTensors> parts;  // its row ranges, whose parameters have one dtype
  Tensor expected;                   // a scale, which may be absent
  bool is_delayed = false;
};

// The row-wise copy comes first.
struct WrittenCopies {
  std::array<Tensor, 2> codes, scales;
  Tensor checksum;
  Tensor scale;  // if the weight has only one
};

// `settings` has the rule and its settings. The quantizer is for E4M3, with one scale or with square blocks.
std::vector<WrittenCopies> update_weights(Builder& builder, Kernel<UpdateWeightsArgs> settings,
                                          const Quantizer& quantizer, const std::vector<UpdatedWeight>& weights);

// Records a ScaleCheckArgs for copies that were cast by `used`, before the gated cast of a weight with this amax.
void check_scale(Builder& builder, const Quantization& gated, const Tensor& amax, const Tensor& used);

}  // namespace octavo
