// Chooses each token's experts from x * router.weight^T, which is never quantized and is summed into FP32.
//
// With the option aux_loss_coeff it also gives the output `aux_loss`. It always gives the output `counts`.
// All these names are within the block's.
#pragma once

#include <optional>

#include "blocks/call.h"
#include "ops/routing.h"

namespace octavo {

// From the options topk, score_function, pre_softmax, groups, group_topk and scaling_factor.
Routing read_routing(Options& options, const std::string& block, int64_t experts);
// The input `expert_bias` in FP32, or absent.
Tensor read_expert_bias(Call& call, const std::string& block, const Routing& routing, int64_t experts);

class Router {
 public:
  Router(Call& call, std::string block, const Tensor& x);

  [[nodiscard]] int64_t experts() const { return weight_.shape[0]; }
  [[nodiscard]] const Tensor& probs() const { return routes_.probs; }
  [[nodiscard]] const Sorted& sorted() const { return sorted_; }
  void add_outputs();
  // dx + residual.
  Tensor backward(const Tensor& d_probs, const Tensor& residual = {});

 private:
  Call& call_;
  Builder& builder_;
  std::string block_;
  Tensor x_, weight_, logits_;
  Routing routing_{};
  Routes routes_;
  Sorted sorted_;
  std::optional<double> loss_factor_;
};

}  // namespace octavo
