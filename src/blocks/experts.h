// Linear layers and MLPs with a weight for each expert, on rows that are grouped by expert.
#pragma once

#include <deque>
#include <functional>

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
  [[nodiscard]] Tensor as_stored() const { return stored_transposed_ ? stack_.swap_axes(1, 2) : stack_; }
  // As a row-wise copy of the matrices as they are stored, if they can be read so.
  [[nodiscard]] std::optional<GroupedFactor> stored_codes() const;
  Tensor stored_values(const Quantization& quantization, const Groups* used);

  Call& call_;
  Tensor stack_;
  std::vector<Tensor> parts_;
  std::optional<Factor> stored_;
  bool stored_transposed_ = false;
};

// Is handed an input's gradient before the weight's is recorded, and may start a collective that runs beside that.
using EarlyUse = std::function<void(const Tensor&)>;

// y = x * weight[expert]^T + bias[expert]. It takes the inputs of Linear, each with the experts as a first axis, except
// that <name>.scaling is [2, experts * 3] and that quantized copies come from the op `grouped_quantize`. With the
// option <name>.recast the backward pass casts the weight again, instead of keeping a byte for each of its values.
//
// A chunk is a run of the experts. Each pass is called once for each chunk, in order, until all experts have had their
// rows. An expert's rows are all in one chunk, so its scales and results do not depend on the chunks.
class GroupedLinear {
 public:
  // Without `adds_bias` another rank adds it, and this one only gives its gradient.
  GroupedLinear(Call& call, std::string name, int64_t in_features, bool adds_bias = true);

  [[nodiscard]] int64_t experts() const { return weights_.stack().shape[0]; }
  [[nodiscard]] int64_t out_features() const { return weights_.stack().shape[1]; }
  // Casts the weights now, and not with the first chunk. `all` has the rows of every expert.
  void load(const Groups& all);
  // Both leave the spare rows of their result unwritten. `groups` has the chunk's experts.
  Tensor forward(const Groups& groups, const Source& x, const Gather& gather = {});
  Tensor backward(const Source& dy, const Gather& gather = {}, const EarlyUse& early = {});

 private:
  struct Chunk {
    int64_t first;  // its first expert
    Groups groups;
    RoundingSite rounding;
    GroupedOperand input;
  };

  [[nodiscard]] Quantization weight_quantization() const { return recipe_.quantization(Slot::kWeight, scaling_, {}); }
  [[nodiscard]] Quantization quantization(Slot slot, const Chunk& chunk) const;
  // The chunk's part of a tensor whose first axis goes by expert.
  [[nodiscard]] Tensor part_of(const Tensor& whole, const Chunk& chunk) const;
  GroupedFactor weights_of(GroupedFactor factor, const Chunk& chunk);
  void take_copy(const std::string& name, GroupedFactor& copy);
  GroupedFactor backward_factor(Backward form, const GroupedOperand& operand, const Groups* groups);
  void load_for_backward();
  // Joins the chunks' parts of a gradient in `whole`, and hands that over after the last.
  void join_gradient(const Tensor& input, Tensor& whole, const Tensor& part, const Chunk& chunk);
  void parameter_gradients(const GroupedOperand& dy, const Chunk& chunk);

  Call& call_;
  Builder& builder_;
  std::string name_;
  Recipe recipe_;
  ExpertWeights weights_;
  bool recasts_, adds_bias_;
  Tensor scaling_, bias_;
  RoundingSite rounding_;
  GroupedOperand weight_;
  GroupedFactor transposed_weight_;
  std::vector<Chunk> chunks_;
  size_t differentiated_ = 0;  // of the chunks
  Tensor weight_gradient_, bias_gradient_;
};

// fc2(activation(fc1(x))), with the inputs of <name>.fc1 and <name>.fc2, and the options of the block `activation`.
// It takes chunks as its linear layers do. `adds_bias` is that of fc2.
class GroupedMlp {
 public:
  GroupedMlp(Call& call, const std::string& name, const std::string& activation, int64_t hidden_size,
             bool adds_bias = true);

  [[nodiscard]] int64_t experts() const { return fc1_.experts(); }
  void load(const Groups& all);
  Tensor forward(const Groups& groups, const Source& x, const Gather& gather = {});
  Tensor backward(const Source& dy, const Gather& gather = {}, const EarlyUse& early = {});

 private:
  Builder& builder_;
  Activation activation_;
  GroupedLinear fc1_, fc2_;
  bool interleaved_;           // fc1 gives a gate and its linear term in turn
  std::deque<Tensor> hidden_;  // of the chunks that wait for their gradient
};

}  // namespace octavo
