#include "ops/optim/update_weights.h"

#include <algorithm>
#include <map>

#include "ops/quantize/block_scaled.h"

namespace octavo {
namespace {

using Pass = Kernel<UpdateWeightsArgs>;

// Experts have their matrices' codes stacked, and all their scales in one vector.
WrittenCopies make_copies(Builder& builder, const Quantizer& quantizer, int64_t experts, int64_t rows,
                          int64_t columns) {
  WrittenCopies copies;
  const std::array shapes{copy_shapes(quantizer, rows, columns, false), copy_shapes(quantizer, columns, rows, true)};
  for (size_t copy = 0; copy < 2; ++copy) {
    Shape codes = shapes.at(copy).codes, scales = shapes.at(copy).block_scales.value_or(Shape{1});
    if (experts > 0) {
      codes.insert(codes.begin(), experts);
      scales = Shape{experts * count_elements(scales)};
    }
    copies.codes.at(copy) = builder.temporary(quantizer.format, codes);
    copies.scales.at(copy) = builder.temporary(DType::kFloat32, scales);
  }
  copies.checksum = builder.temporary(DType::kInt64, {1});
  if (quantizer.has_blocks()) return copies;
  const Shape& each = copies.scales[0].shape;
  copies.used = {builder.temporary(DType::kFloat32, each), builder.temporary(DType::kFloat32, each)};
  return copies;
}

// The launches, each for entries of one set of dtypes.
class Passes {
 public:
  explicit Passes(Pass settings) : settings_(std::move(settings)) {}

  Pass& with_room_for(const PartTypes& dtypes) {
    std::vector<Pass>& alike = passes_[dtypes];
    if (alike.empty() || alike.back()->count == UpdateWeightsArgs::kEntries) {
      Pass& pass = alike.emplace_back(settings_);
      std::ranges::copy(dtypes, pass->dtypes);
      pass->overflow_scale = overflow_scale(dtypes[kParam]);
    }
    return alike.back();
  }

  // A weight's parts may be in several launches, so none closes before all have updated.
  void record(Builder& builder) {
    for (const bool closes : {false, true}) {
      for (auto& [dtypes, alike] : passes_) {
        for (Pass& pass : alike) {
          pass->closes = closes;
          pass.record(builder, closes ? "close" : "update");
        }
      }
    }
  }

 private:
  Pass settings_;
  std::map<PartTypes, std::vector<Pass>> passes_;
};

WrittenCopies add_weight(Builder& builder, Passes& passes, const Quantizer& quantizer, const UpdatedWeight& weight) {
  const int64_t columns = weight.parts.at(0).parts[kParam].columns();
  int64_t rows = 0, first_row = 0;
  for (const UpdateTensors& part : weight.parts) rows += part.parts[kParam].rows();
  rows /= greater<int64_t>(weight.experts, 1);
  WrittenCopies copies = make_copies(builder, quantizer, weight.experts, rows, columns);
  const Tensor sum = builder.zeros(DType::kInt64, {1});
  const Tensor measured = quantizer.has_blocks() ? Tensor{} : builder.zeros(DType::kFloat32, copies.used.amax.shape);
  for (const UpdateTensors& part : weight.parts) {
    Pass& pass = passes.with_room_for(part.dtypes());
    UpdateWeightsArgs::Entry& entry = part.add_to(pass);
    entry.first_row = std::exchange(first_row, first_row + part.parts[kParam].rows());
    entry.rows = rows;
    entry.columns = columns;
    entry.is_delayed = weight.is_delayed;
    for (size_t copy = 0; copy < 2; ++copy) {
      pass.write(entry.codes[copy], copies.codes.at(copy));
      pass.write(entry.scales[copy], copies.scales.at(copy));
    }
    pass.read(entry.expected, weight.expected);
    pass.update(entry.sum, sum);
    pass.update(entry.measured, measured);
    pass.write(entry.scale, copies.used.scale);
    pass.write(entry.amax, copies.used.amax);
    pass.write(entry.checksum, copies.checksum);
  }
  return copies;
}

}  // namespace

std::vector<WrittenCopies> update_weights(Builder& builder, Pass settings, const Quantizer& quantizer,
                                          const std::vector<UpdatedWeight>& weights) {
  settings->by_tiles = quantizer.has_blocks();
  settings->scale_rule = quantizer.rule;
  Passes passes(std::move(settings));
  std::vector<WrittenCopies> results;
  results.reserve(weights.size());
  for (const UpdatedWeight& weight : weights) results.push_back(add_weight(builder, passes, quantizer, weight));
  passes.record(builder);
  return results;
}

void check_scales(Builder& builder, const Quantization& gated, const UsedScales& used) {
  Kernel<ScaleCheckArgs> kernel;
  kernel->matrices = used.scale.elements();
  kernel->rule = gated.quantizer.value_or(Quantizer{}).rule;
  kernel.read(kernel->used, used.scale);
  kernel.read(kernel->amaxes, used.amax);
  kernel.read(kernel->known, gated.scale);
  kernel.update(kernel->recorded, gated.amax);
  kernel.read(kernel->present, gated.gate.present);
  kernel.write(kernel->earlier, gated.gate.earlier);
  kernel.record(builder, "check_scales");
}

}  // namespace octavo
