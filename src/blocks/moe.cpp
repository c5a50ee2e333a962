#include "blocks/moe.h"

namespace octavo {

MoeBlock::MoeBlock(Call& call, const Description& description, const Shape& shape)
    : Block(call, description.name, shape), experts_(call, scoped("experts"), name_, shape.back()) {
  if (description.branches.empty()) return;
  expect_branch_shape(shared_expert_.emplace(call, description.branches.front(), shape), shape);
}

// The experts' quantizer gathers the tokens, and weighs their gradients, so neither is ever stored in sorted order.
LazyMatrix MoeBlock::forward(const LazyMatrix& x) {
  const Tensor tokens = x.plain();
  const Router& router = router_.emplace(call_, name_, tokens);
  require(experts_.experts() == router.experts(), scoped("router.weight"), " must have a row for each of the ",
          experts_.experts(), " experts, got ", router.experts());
  const auto& [positions, entries, counts] = router.sorted();
  const auto slots = static_cast<int>(positions.columns());
  rows_ = experts_.forward(Groups::of(builder_, counts, entries.elements()), Source::of(tokens), {entries, {}, slots});
  return LazyMatrix::adding(builder_, [this, tokens](Tensor residual) {
    if (shared_expert_) {
      residual = shared_expert_->forward(LazyMatrix::of(builder_, tokens)).compute({.residual = residual}).plain;
    }
    return merge(builder_, rows_, router_->sorted().positions, router_->probs(), residual);
  });
}

void MoeBlock::add_outputs() {
  router_->add_outputs();
  if (shared_expert_) shared_expert_->add_outputs();
}

LazyMatrix MoeBlock::backward(const LazyMatrix& dy) {
  return LazyMatrix::adding(builder_, [this, gradient = dy.plain()](const Tensor& residual) {
    const auto& [positions, entries, counts] = router_->sorted();
    Tensor dx = router_->backward(probs_gradient(builder_, gradient, rows_, positions), residual);
    if (shared_expert_) {
      dx = shared_expert_->backward(LazyMatrix::of(builder_, gradient)).compute({.residual = dx}).plain;
    }
    const auto slots = static_cast<int>(positions.columns());
    const Tensor d_rows = experts_.backward(Source::of(gradient), {entries, router_->probs(), slots});
    return merge(builder_, d_rows, positions, {}, dx);
  });
}

}  // namespace octavo
