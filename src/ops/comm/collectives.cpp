#include "ops/comm/collectives.h"

#include <array>

namespace octavo {
namespace {

constexpr int64_t kMaxRanks = 1 << 16;

Tensor with_first_axis(Builder& builder, const Tensor& like, int64_t size) {
  Shape shape = like.shape;
  shape[0] = size;
  return builder.temporary(like.dtype, shape);
}

}  // namespace

Group Group::read(Options& options, const std::string& name) {
  if (!options.has(name + ".group")) return {};
  const int64_t ranks = options.integer(name + ".ranks", 1, kMaxRanks);
  return {options.integer(name + ".group", 0, kMaxElements), ranks, options.integer(name + ".rank", 0, ranks - 1)};
}

Pending::Pending(Builder& builder, const Group& group, octavo_collective collective, Tensor from, Tensor to,
                 int64_t distance, const std::string& refusal)
    : builder_(&builder), group_(group.number), distance_(distance), from_(std::move(from)), to_(std::move(to)) {
  require_exchange();
  if (!from_.is_dense()) fail(OCTAVO_FAILED, "a collective was recorded on a tensor with gaps");
  record(collective, refusal);
}

Tensor Pending::wait(const std::vector<Tensor>& outcomes) const {
  record(OCTAVO_WAIT, "", outcomes);
  return to_;
}

// The wait uses both tensors too, so the builder lends their memory to nothing else until then.
void Pending::record(octavo_collective collective, const std::string& refusal,
                     const std::vector<Tensor>& outcomes) const {
  constexpr std::array kNames{"wait",           "all_gather", "reduce_scatter", "all_reduce",
                              "all_reduce_max", "all_to_all", "shift"};
  const int64_t size = size_of(from_.dtype);
  const octavo_exchange planned{sizeof(octavo_exchange), collective,           group_, distance_, name_of(from_.dtype),
                                from_.elements() * size, to_.elements() * size};
  auto launch = [planned](const Frame& frame, const std::vector<Relocation>& relocations) {
    octavo_exchange exchange = planned;
    exchange.from = frame.ports[relocations[0].port] + relocations[0].offset;
    exchange.to = frame.ports[relocations[1].port] + relocations[1].offset;
    exchange.device = frame.target.device;
    exchange.stream = frame.stream.flush();
    call_exchange(exchange);
  };
  std::vector<Use> uses{{0, from_.buffer, from_.offset * size, Access::kRead},
                        {0, to_.buffer, to_.offset * size, Access::kWrite}};
  if (!outcomes.empty()) uses.push_back({0, to_.buffer, 0, Access::kRead});
  for (const Tensor& outcome : outcomes) uses.push_back({0, outcome.buffer, 0, Access::kWrite});
  builder_->record({{kNames.at(static_cast<size_t>(collective)), "framework", refusal, {}, launch}, uses});
}

Pending all_gather(Builder& builder, const Group& group, const Tensor& x, const std::string& refusal) {
  return {builder, group, OCTAVO_ALL_GATHER, x, with_first_axis(builder, x, x.shape[0] * group.ranks), 0, refusal};
}

Pending reduce_scatter(Builder& builder, const Group& group, const Tensor& x) {
  return {builder, group, OCTAVO_REDUCE_SCATTER, x, with_first_axis(builder, x, x.shape[0] / group.ranks)};
}

Pending all_sum(Builder& builder, const Group& group, const Tensor& x) {
  return {builder, group, OCTAVO_ALL_REDUCE_SUM, x, x};
}

Pending all_max(Builder& builder, const Group& group, const Tensor& x) {
  return {builder, group, OCTAVO_ALL_REDUCE_MAX, x, x};
}

Pending all_to_all(Builder& builder, const Group& group, const Tensor& x) {
  return {builder, group, OCTAVO_ALL_TO_ALL, x, builder.temporary(x.dtype, x.shape)};
}

Pending shift(Builder& builder, const Group& group, const Tensor& x, int64_t distance) {
  return {builder, group, OCTAVO_SHIFT, x, builder.temporary(x.dtype, x.shape), distance};
}

}  // namespace octavo
