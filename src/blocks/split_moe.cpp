#include "blocks/split_moe.h"

namespace octavo {
namespace {

// Anything else in a branch would be summed over the ranks as if it were a term.
void require_term(Call& call, const Descriptions& branch) {
  require(
      branch.size() == 3 && branch[0].kind == "linear" && branch[1].kind == "activation" && branch[2].kind == "linear",
      "with split_experts the shared expert must be a linear layer, an activation and a linear layer");
  for (const std::string& name : {within(branch[0].name, "split"), within(branch[2].name, "split")}) {
    require(!call.options().has(name), "option ", name, " cannot be combined with split_experts, which sums for it");
  }
  const std::string bias = within(branch[2].name, "bias");
  require(!call.has(bias) && !call.has(bias + ".0"), "with split_experts every rank would add ", bias,
          "; add it with a block of the kind bias after the mixture");
}

}  // namespace

Group read_expert_split(Call& call, const std::string& block) {
  const std::string name = within(block, "split_experts");
  if (!call.options().flag(name)) return {};
  const Group group = Group::read(call.options(), "tensor_parallel");
  require(static_cast<bool>(group), "option tensor_parallel.group is required with ", name);
  return group;
}

SplitMoeBlock::SplitMoeBlock(Call& call, const Description& description, const Shape& shape)
    : Block(call, description.name, shape),
      group_(read_expert_split(call, name_)),
      scatters_(call.options().flag("sequence_parallel")),
      experts_(call, name_, shape.back(), group_.rank == 0) {
  require(!scatters_ || shape.size() > 1, "sequence parallelism needs an input with an axis of tokens, got shape ",
          shape);
  if (description.branches.empty()) return;
  require_term(call, description.branches.front());
  Shape whole = shape;
  if (scatters_) whole[0] = count_elements({shape[0], group_.ranks});
  expect_branch_shape(shared_expert_.emplace(call, description.branches.front(), whole), whole);
}

std::function<Tensor()> SplitMoeBlock::gather(const Tensor& own) {
  if (!scatters_) return [own] { return own; };
  return [whole = all_gather(builder_, group_, own)] { return whole.wait(); };
}

Pending SplitMoeBlock::reduce(const Tensor& term) {
  return scatters_ ? reduce_scatter(builder_, group_, term) : all_sum(builder_, group_, term);
}

LazyMatrix SplitMoeBlock::forward(const LazyMatrix& x) {
  const Tensor own = x.plain();
  const auto arrival = gather(own);
  const Router& router =
      router_.emplace(read_router(call_, name_, own, experts_.count(), {scatters_ ? group_ : Group{}}));
  const Tensor tokens = arrival();
  experts_.forward(tokens, router.sorted(), router.probs());
  const Tensor shared = shared_expert_ ? shared_expert_->forward(LazyMatrix::of(builder_, tokens)).plain() : Tensor{};
  return LazyMatrix::of(builder_, reduce(experts_.sum(shared)).wait());
}

void SplitMoeBlock::add_outputs() { router_->add_outputs(); }

// The gradient of the probabilities travels beside the experts' products, and dx beside their last.
LazyMatrix SplitMoeBlock::backward(const LazyMatrix& dy) {
  const Tensor gradient = gather(dy.plain())();
  const Pending d_probs = all_sum(builder_, group_, experts_.probs_gradient(gradient));
  const Tensor shared =
      shared_expert_ ? shared_expert_->backward(LazyMatrix::of(builder_, gradient)).plain() : Tensor{};
  std::optional<Pending> dx;
  experts_.backward(gradient, shared, [&](const Tensor& term) { dx = reduce(term); });
  const Tensor of_experts = dx.value().wait();
  return LazyMatrix::of(builder_, router_->backward(d_probs.wait(), of_experts));
}

}  // namespace octavo
