// Grouped-query attention: the best implementation of each pass, and the light kernels around it.
#pragma once

#include <array>

#include "ops/attention/implementation.h"

namespace octavo {

class Attention {
 public:
  struct Gradients {
    Tensor bias, sinks;  // in FP32; absent where the spec has no such input
    std::optional<DqSums> dq_sums;
  };

  Attention(Builder& builder, AttentionSpec spec, Heads inputs, Tensor output, Heads gradients);

  // Returns each head's largest score in FP32, if the spec asks for it.
  Tensor forward();
  // Has the backward pass read these in place of the same values that the forward pass was given, unless it has copies.
  void take_recomputed(const Heads& inputs) {
    if (operands_.inputs.q.buffer == given_queries_) operands_.inputs = inputs;
  }
  // `output_gradient` has the strides of the output.
  Gradients backward(Tensor output_gradient);
  // FP32 [lines, positions, heads, 1]: what forward() writes and backward() reads, besides the output.
  [[nodiscard]] const Tensor& lse() const { return operands_.lse; }

 private:
  // An implementation for this attention.
  struct Candidate {
    const AttentionImplementation* implementation = nullptr;
    std::shared_ptr<AttentionRecorder> recorder;

    [[nodiscard]] std::optional<Refusal> refusal(const AttentionFacts& facts, const AttentionOperands& operands,
                                                 const std::vector<octavo_pass>& passes) const;
  };
  struct Chosen : Candidate {
    std::string reasons;  // of the better ones
  };

  Tensor per_row();
  void zero_padding();
  void decode_inputs();
  void recompute_output();
  void split_by_mask();
  // The operands of an implementation that takes no mask, and of the tiled kernel that makes up for it.
  [[nodiscard]] AttentionOperands unmasked_part() const;
  [[nodiscard]] AttentionOperands masked_part() const;
  void choose_implementations();
  void record(octavo_pass pass);
  void find_huge_scores();
  void redo_huge_scores(octavo_pass pass);
  void add_sinks();
  Tensor per_head(const char* name, const Tensor& values, const Tensor& sinks);
  Tensor corrected(const Tensor& output_gradient);
  Tensor bias_gradient();

  Builder& builder_;
  int given_queries_;  // their buffer
  AttentionOperands operands_;
  AttentionFacts facts_;
  std::array<Chosen, 2> chosen_;
  // As SplitByMaskArgs writes them.
  Tensor plain_queries_, plain_keys_, masked_queries_, masked_keys_;
  bool trims_keys_ = false;
  Tensor huge_queries_, huge_keys_;  // as FindHugeScoresArgs writes them
};

}  // namespace octavo
