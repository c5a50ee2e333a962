// Linear layers and MLPs with a weight for each expert, on rows that are grouped by expert.
#pragma once

#include "blocks/recipe.h"
#include "ops/gemm/groups.h"

namespace octavo {

// The input <name> is a stack, [experts, rows, columns]. With <name>.0, <name>.1 and so on, those hold the values, and
// the stack only gives the shape and dtype of their gradient. So it does with the option <name>.quantized_only, where
// <name>.rowwise holds all experts' rows as one quantized matrix; with <name>.transposed, those of their transposes.
class ExpertWeights {
 public:
  ExpertWeights(Call& call, const std::string& name);

  [[nodiscard]] const Tensor& stack() const { return stack_; }
  [[nodiscard]] const std::vector<Tensor>& parts() const { return parts_; }
  [[nodiscard]] bool is_stored() const { return stored_.has_value(); }
  GroupedOperand load(const Quantization& quantization, const Shortcuts& shortcuts = {});

 private:
  [[nodiscard]] std::optional<GroupedFactor> stored_codes() const;
  Tensor stored_values(const Quantization& quantization, const Groups* used);

  Call& call_;
  Tensor stack_;
  std::vector<Tensor> parts_;
  std::optional<Factor> stored_;
  bool stored_transposed_ = false;
};

// y = x * weight[expert]^T + bias[expert]. It takes the inputs of Linear, each with the experts as a first axis, except
// that <name>.scaling is [2, experts * 3] and that quantized copies come from the op `grouped_quantize`. With the
// option <name>.recast the backward pass casts the weight again, instead of keeping a byte for each of its values.
class GroupedLinear {
 public:
  GroupedLinear(Call& call, std::string name, int64_t in_features);

  [[nodiscard]] int64_t experts() const { return weights_.stack().shape[0]; }
  [[nodiscard]] int64_t out_features() const { return weights_.stack().shape[1]; }
  // Both leave the spare rows of their result unwritten.
  Tensor forward(const Groups& groups, const Source& x, const Gather& gather = {});
  Tensor backward(const Source& dy, const Gather& gather = {});

 private:
  [[nodiscard]] Quantization quantization(Slot slot) const;
  void take_copy(const std::string& name, GroupedFactor& copy);
  GroupedFactor backward_factor(Backward form, const GroupedOperand& operand, const Groups* groups);
  void parameter_gradients(const GroupedOperand& dy);

  Call& call_;
  Builder& builder_;
  std::string name_;
  Recipe recipe_;
  ExpertWeights weights_;
  bool recasts_;
  Tensor scaling_;
  RoundingSite rounding_;
  Groups groups_;
  GroupedOperand input_, weight_;
};

// fc2(activation(fc1(x))), with the inputs of <name>.fc1 and <name>.fc2, and the options of the block `activation`.
class GroupedMlp {
 public:
  GroupedMlp(Call& call, const std::string& name, const std::string& activation, int64_t hidden_size);

  [[nodiscard]] int64_t experts() const { return fc1_.experts(); }
  Tensor forward(const Groups& groups, const Source& x, const Gather& gather = {});
  Tensor backward(const Source& dy, const Gather& gather = {});

 private:
  Builder& builder_;
  Activation activation_;
  GroupedLinear fc1_, fc2_;
  bool interleaved_;  // fc1 gives a gate and its linear term in turn
  Tensor hidden_;
};

}  // namespace octavo
