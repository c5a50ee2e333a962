// Chooses each token's experts from the logits x * router.weight^T + router.bias, which are never quantized.
//
// The option router.precision says how exact they are. Its outputs are `aux_loss` with the option aux_loss_coeff, and
// always `counts`. All these names are within the block's.
#pragma once

#include <optional>

#include "blocks/call.h"
#include "ops/comm/collectives.h"
#include "ops/routing.h"

namespace octavo {

// From the options topk, score_function, pre_softmax, normalize, groups, group_topk, group_best and scaling_factor.
Routing read_routing(Options& options, const std::string& block, int64_t experts);
// The input `expert_bias` in FP32, or absent.
Tensor read_expert_bias(Call& call, const std::string& block, const Routing& routing, int64_t experts);

// What a router knows of other ranks.
struct RouterRanks {
  // Each of these has some of the tokens. All of them route all tokens, and each has its own tokens' gradients.
  Group of_tokens;
  int64_t holders = 1, chunks = 1;  // of the experts, for the order of sort_by_expert()
};

class Router {
 public:
  // `given` is an input that holds the logits, and takes the place of their product.
  Router(Call& call, std::string block, const Tensor& x, Tensor given = {}, const RouterRanks& ranks = {});

  [[nodiscard]] int64_t experts() const { return logits_.columns(); }
  [[nodiscard]] const Tensor& probs() const { return routes_.probs; }
  [[nodiscard]] const Sorted& sorted() const { return sorted_; }
  void add_outputs();
  // dx + residual. With given logits that is the residual, even an absent one.
  Tensor backward(const Tensor& d_probs, const Tensor& residual = {});

 private:
  Tensor product(const Tensor& x);
  // Of this rank's tokens.
  Tensor logits_gradient(const Routes& gradients, DType dtype);

  Call& call_;
  Builder& builder_;
  std::string block_;
  Group of_tokens_;
  Tensor given_, x_, weight_, logits_;
  Routing routing_{};
  Routes routes_;
  Sorted sorted_;
  std::optional<double> loss_factor_;
};

}  // namespace octavo
