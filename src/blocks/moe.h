// Blocks that send each token to some of the MLPs <name>.experts, and sum their results by weight.
#pragma once

#include <optional>

#include "blocks/containers.h"
#include "blocks/experts.h"
#include "blocks/router.h"

namespace octavo {

// The way of the tokens' copies through the experts. The experts' quantizer gathers the tokens, and weighs their
// gradients, so neither is ever stored in sorted order.
class RoutedExperts {
 public:
  RoutedExperts(Call& call, const std::string& block, int64_t hidden_size, bool adds_bias = true)
      : builder_(call.builder()), mlp_(call, within(block, "experts"), block, hidden_size, adds_bias) {}

  [[nodiscard]] int64_t count() const { return mlp_.experts(); }
  // `probs` is FP32 [tokens, slots].
  void forward(const Tensor& tokens, const Sorted& sorted, const Tensor& probs);
  // The weighted sum of the results, plus the residual if there is one.
  Tensor sum(const Tensor& residual);
  Tensor probs_gradient(const Tensor& dy);
  // dx + residual.
  Tensor backward(const Tensor& dy, const Tensor& residual, const EarlyUse& early = {});

 private:
  [[nodiscard]] int slots() const { return static_cast<int>(sorted_.positions.columns()); }

  Builder& builder_;
  GroupedMlp mlp_;
  Sorted sorted_;
  Tensor probs_;
  Tensor rows_;  // the experts' results, in sorted order
};

// That of the block of this name, from its weight or from the input router.logits. It must choose among `experts`.
Router read_router(Call& call, const std::string& block, const Tensor& x, int64_t experts,
                   const RouterRanks& ranks = {});

// The router <name>.router chooses. A branch, if there is one, is the shared expert, which sees every token.
class MoeBlock : public Block {
 public:
  MoeBlock(Call& call, const Description& description, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  void add_outputs() override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  RoutedExperts experts_;
  std::optional<SequentialBlock> shared_expert_;
  std::optional<Router> router_;
};

// The caller has chosen: the inputs <name>.choices and <name>.probs are [tokens, slots].
class ExpertsBlock : public Block {
 public:
  ExpertsBlock(Call& call, const std::string& name, const Shape& shape)
      : Block(call, name, shape), experts_(call, name, shape.back()) {}

  LazyMatrix forward(const LazyMatrix& x) override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  RoutedExperts experts_;
};

}  // namespace octavo
