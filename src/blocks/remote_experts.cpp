#include "blocks/remote_experts.h"

#include "ops/copy.h"

namespace octavo {
namespace {

constexpr int64_t kMostRows = (int64_t{1} << 31) - 1;

}  // namespace

Tensor read_positions(Call& call, const std::string& block) {
  const std::string name = within(block, "positions");
  const Shape shape = call.input(name).shape;
  require(shape.size() == 2, name, " must have shape [tokens, slots], got ", shape);
  return call.state(name, DType::kInt32, shape);
}

Tensor read_arrivals(Call& call, const std::string& block) {
  const std::string name = within(block, "arrivals");
  const Tensor given = call.input(name);
  require(given.rank() == 2 && given.elements() > 0 && given.elements() <= kMostRows &&
              given.rows() <= Dispatch::kMostChunks,
          name, " must have shape [chunks, capacity], with neither 0, at most ", Dispatch::kMostChunks,
          " chunks and fewer than 2^31 values, got ", given.shape);
  return call.state(name, DType::kInt32, given.shape);
}

Dispatch read_dispatch(Call& call, const std::string& block, const Tensor& positions) {
  const std::string name = within(block, "expert_parallel");
  const Group group = Group::read(call.options(), name);
  require(static_cast<bool>(group), "option ", name, ".group is required");
  require(positions.elements() <= kMostRows, within(block, "positions"),
          " must have fewer than 2^31 values, got shape ", positions.shape);
  const Tensor arrivals = read_arrivals(call, block);
  return {call.builder(), group, positions, arrivals.rows(), arrivals.columns()};
}

RemoteExpertsBlock::RemoteExpertsBlock(Call& call, const Description& description, const Shape& shape)
    : Block(call, description.name, shape),
      mlp_(call, scoped("experts"), name_, shape.back()),
      positions_(read_positions(call, name_)),
      arrivals_(read_arrivals(call, name_)),
      dispatch_(read_dispatch(call, name_, positions_)) {
  require(mlp_.experts() % arrivals_.rows() == 0, "the ", arrivals_.rows(), " chunks of ", scoped("arrivals"),
          " must divide this rank's ", mlp_.experts(), " experts");
  if (description.branches.empty()) return;
  expect_branch_shape(shared_expert_.emplace(call, description.branches.front(), shape), shape);
}

Tensor RemoteExpertsBlock::plus_shared(const LazyMatrix& term, const Tensor& residual) {
  return term.compute ? term.compute({.residual = residual}).plain : residual;
}

LazyMatrix RemoteExpertsBlock::forward(const LazyMatrix& x) {
  const Tensor tokens = x.plain(), probs = call_.floats(scoped("probs"));
  require(positions_.rows() == tokens.rows() && probs.shape == positions_.shape, scoped("positions"), " and ",
          scoped("probs"), " must have one shape, with a row for each of the ", tokens.rows(), " tokens, got ",
          positions_.shape, " and ", probs.shape);
  probs_ = dense(builder_, probs, DType::kFloat32);
  dispatch_.send(tokens, {}, call_.options().flag(scoped("fp8_dispatch")));

  const int64_t experts = mlp_.experts(), each = experts / arrivals_.rows(), capacity = arrivals_.columns();
  mlp_.load(Groups::of(builder_, sort_by_expert(builder_, arrivals_, experts).counts, arrivals_.elements()));
  const LazyMatrix shared = shared_expert_ ? shared_expert_->forward(LazyMatrix::of(builder_, tokens)) : LazyMatrix{};
  for (int64_t chunk = 0; chunk < arrivals_.rows(); ++chunk) {
    const Sorted& sorted =
        chunks_.emplace_back(sort_by_expert(builder_, arrivals_.slice(0, chunk, 1).reshape({capacity, 1}), experts));
    const Groups groups = Groups::of(builder_, sorted.counts.slice(0, chunk * each, each), capacity);
    const Tensor rows = mlp_.forward(groups, Source::of(dispatch_.receive(chunk)), {sorted.entries});
    dispatch_.send_back(chunk, merge(builder_, rows, sorted.positions, {}));
  }
  return LazyMatrix::adding(builder_, [this, shared](const Tensor& residual) {
    const Tensor rest = plus_shared(shared, residual);
    results_ = dispatch_.receive_back();
    return merge(builder_, results_, positions_, probs_, rest);
  });
}

void RemoteExpertsBlock::add_outputs() {
  if (shared_expert_) shared_expert_->add_outputs();
}

LazyMatrix RemoteExpertsBlock::backward(const LazyMatrix& dy) {
  const Tensor gradient = dy.plain();
  dispatch_.send(gradient, probs_, false);
  call_.gradient(call_.input(scoped("probs")), probs_gradient(builder_, gradient, results_, positions_));
  const LazyMatrix shared =
      shared_expert_ ? shared_expert_->backward(LazyMatrix::of(builder_, gradient)) : LazyMatrix{};
  for (int64_t chunk = 0; chunk < arrivals_.rows(); ++chunk) {
    const Sorted& sorted = chunks_.at(chunk);
    mlp_.backward(Source::of(dispatch_.receive(chunk)), {sorted.entries}, [&](const Tensor& d_rows) {
      dispatch_.send_back(chunk, merge(builder_, d_rows, sorted.positions, {}));
    });
  }
  return LazyMatrix::adding(builder_, [this, shared](const Tensor& residual) {
    const Tensor rest = plus_shared(shared, residual);
    return merge(builder_, dispatch_.receive_back(), positions_, {}, rest);
  });
}

}  // namespace octavo
