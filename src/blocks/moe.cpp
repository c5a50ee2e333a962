#include "blocks/moe.h"

#include "ops/copy.h"

namespace octavo {

void RoutedExperts::forward(const Tensor& tokens, const Sorted& sorted, const Tensor& probs) {
  sorted_ = sorted;
  probs_ = probs;
  const Groups groups = Groups::of(builder_, sorted.counts, sorted.entries.elements());
  rows_ = mlp_.forward(groups, Source::of(tokens), {sorted.entries, {}, slots()});
}

Tensor RoutedExperts::sum(const Tensor& residual) {
  return merge(builder_, rows_, sorted_.positions, probs_, residual);
}

Tensor RoutedExperts::probs_gradient(const Tensor& dy) {
  return octavo::probs_gradient(builder_, dy, rows_, sorted_.positions);
}

Tensor RoutedExperts::backward(const Tensor& dy, const Tensor& residual, const EarlyUse& early) {
  const Gather gather{sorted_.entries, probs_, slots()};
  if (!early) return merge(builder_, mlp_.backward(Source::of(dy), gather), sorted_.positions, {}, residual);
  Tensor dx;
  mlp_.backward(Source::of(dy), gather, [&](const Tensor& d_rows) {
    dx = merge(builder_, d_rows, sorted_.positions, {}, residual);
    early(dx);
  });
  return dx;
}

Router read_router(Call& call, const std::string& block, const Tensor& x, int64_t experts, const RouterRanks& ranks) {
  const std::string name = within(block, "router.logits");
  const bool given = call.has(name);
  Router router(call, block, x, given ? call.floats(name) : Tensor{}, ranks);
  require(router.experts() == experts, given ? name : within(block, "router.weight"), " must have a ",
          given ? "column" : "row", " for each of the ", experts, " experts, got ", router.experts());
  return router;
}

MoeBlock::MoeBlock(Call& call, const Description& description, const Shape& shape)
    : Block(call, description.name, shape), experts_(call, name_, shape.back()) {
  if (description.branches.empty()) return;
  expect_branch_shape(shared_expert_.emplace(call, description.branches.front(), shape), shape);
}

LazyMatrix MoeBlock::forward(const LazyMatrix& x) {
  const Tensor tokens = x.plain();
  const Router& router = router_.emplace(read_router(call_, name_, tokens, experts_.count()));
  experts_.forward(tokens, router.sorted(), router.probs());
  return LazyMatrix::adding(builder_, [this, tokens](Tensor residual) {
    if (shared_expert_) {
      residual = shared_expert_->forward(LazyMatrix::of(builder_, tokens)).compute({.residual = residual}).plain;
    }
    return experts_.sum(residual);
  });
}

void MoeBlock::add_outputs() {
  router_->add_outputs();
  if (shared_expert_) shared_expert_->add_outputs();
}

LazyMatrix MoeBlock::backward(const LazyMatrix& dy) {
  return LazyMatrix::adding(builder_, [this, gradient = dy.plain()](const Tensor& residual) {
    Tensor dx = router_->backward(experts_.probs_gradient(gradient), residual);
    if (shared_expert_) {
      dx = shared_expert_->backward(LazyMatrix::of(builder_, gradient)).compute({.residual = dx}).plain;
    }
    return experts_.backward(gradient, dx);
  });
}

LazyMatrix ExpertsBlock::forward(const LazyMatrix& x) {
  const Tensor tokens = x.plain(), probs = call_.floats(scoped("probs"));
  require(probs.rank() == 2 && probs.rows() == tokens.rows() && probs.columns() > 0, scoped("probs"),
          " must have shape [", tokens.rows(), ", slots], got ", probs.shape);
  require(probs.elements() < int64_t{1} << 31 && probs.columns() < int64_t{1} << 31, scoped("probs"),
          " must have fewer than 2^31 values, got shape ", probs.shape);
  const Tensor choices = call_.exact(scoped("choices"), DType::kInt32, probs.shape);
  experts_.forward(tokens, sort_by_expert(builder_, choices, experts_.count()),
                   dense(builder_, probs, DType::kFloat32));
  return LazyMatrix::adding(builder_, [this](const Tensor& residual) { return experts_.sum(residual); });
}

LazyMatrix ExpertsBlock::backward(const LazyMatrix& dy) {
  const Tensor gradient = dy.plain();
  call_.gradient(call_.input(scoped("probs")), experts_.probs_gradient(gradient));
  return LazyMatrix::adding(builder_,
                            [this, gradient](const Tensor& residual) { return experts_.backward(gradient, residual); });
}

}  // namespace octavo
