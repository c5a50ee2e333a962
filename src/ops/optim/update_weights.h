// An update of weights that also gives their quantized copies. See contracts/update_weights.h.
#pragma once

#include "contracts/update_weights.h"
#include "ops/optim/multi_tensor.h"
#include "ops/quantize/quantization.h"

namespace octavo {

struct UpdatedWeight {
  std::vector<UpdateTensors> parts;  // its row ranges, whose parameters have one dtype
  int64_t experts = 0;               // among whom its rows are divided; 0 for a dense layer's
  Tensor expected;                   // a scale for each matrix, which may be absent
  bool is_delayed = false;
};

// For each matrix that has one scale.
struct UsedScales {
  Tensor scale, amax;
};

// The row-wise copy comes first.
struct WrittenCopies {
  std::array<Tensor, 2> codes, scales;
  Tensor checksum;
  UsedScales used;
};

// `settings` has the rule and its settings. The quantizer is for E4M3, with one scale or with square blocks.
std::vector<WrittenCopies> update_weights(Builder& builder, Kernel<UpdateWeightsArgs> settings,
                                          const Quantizer& quantizer, const std::vector<UpdatedWeight>& weights);

// Records a ScaleCheckArgs, before the gated cast.
void check_scales(Builder& builder, const Quantization& gated, const UsedScales& used);

}  // namespace octavo
