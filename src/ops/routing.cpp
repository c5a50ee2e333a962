#include "ops/routing.h"

#include "contracts/permute.h"
#include "ops/copy.h"
#include "ops/gemm/groups.h"
#include "ops/quantize/produce.h"

namespace octavo {
namespace {

// The sum before each place of a matrix's rows, and the sum of each.
std::pair<Tensor, Tensor> scan(Builder& builder, const Tensor& values) {
  std::pair results{builder.temporary(DType::kInt32, values.shape), builder.temporary(DType::kInt32, {values.rows()})};
  Kernel<ScanArgs> kernel;
  *kernel = {values.rows(), values.columns()};
  kernel.read(kernel->values, values);
  kernel.write(kernel->before, results.first);
  kernel.write(kernel->totals, results.second);
  kernel.record(builder, "scan");
  return results;
}

// The first row of each expert.
Tensor expert_starts(Builder& builder, const Tensor& counts, int64_t ranks, int64_t chunks) {
  if (chunks == 1) return scan(builder, counts).first;
  auto swapped = [&](const Tensor& values, int64_t outer, int64_t inner) {
    const Tensor runs = values.reshape({outer, inner, counts.elements() / (outer * inner)});
    return duplicate(builder, runs.swap_axes(0, 1), DType::kInt32).reshape(counts.shape);
  };
  return swapped(scan(builder, swapped(counts, ranks, chunks)).first, chunks, ranks);
}

Tensor weigh_counts(Builder& builder, const Tensor& values, const Tensor& counts, double factor, bool sums) {
  Tensor result = builder.temporary(DType::kFloat32, {sums ? 1 : counts.elements()});
  Kernel<WeighCountsArgs> kernel;
  *kernel = {.width = counts.elements(), .sums = sums, .factor = factor, .counts_dtype = counts.dtype};
  kernel.read(kernel->values, values);
  kernel.read(kernel->counts, counts);
  kernel.write(kernel->result, result);
  kernel.record(builder, "balance_loss");
  return result;
}

template <class Args>
Kernel<Args> placed(const Tensor& from, const Tensor& positions, const Tensor& probs, int64_t rows) {
  Kernel<Args> kernel;
  Placement& placement = *kernel;
  placement = {positions.rows(), positions.columns(), rows, from.columns(), from.dtype};
  kernel.read(kernel->positions, positions);
  kernel.read(kernel->probs, probs);
  kernel.read(kernel->from, from);
  return kernel;
}

}  // namespace

Routes route(Builder& builder, const Tensor& logits, const Tensor& bias, const Routing& routing) {
  const int64_t tokens = logits.rows(), width = logits.columns();
  Routes routes{builder.temporary(DType::kInt32, {tokens, routing.topk}),
                builder.temporary(DType::kFloat32, {tokens, routing.topk}),
                builder.temporary(logits.dtype, logits.shape), builder.temporary(DType::kBool, logits.shape),
                builder.temporary(DType::kFloat32, logits.shape)};
  Kernel<RouteArgs> kernel;
  *kernel = {tokens, routing, static_cast<int>(width), logits.dtype};
  kernel.read(kernel->logits, logits);
  kernel.read(kernel->bias, bias);
  kernel.update(kernel->ranks, builder.temporary(DType::kInt64, {tokens, width + routing.groups}));
  kernel.write(kernel->experts, routes.experts);
  kernel.offer(kernel->probs, routes.probs);
  kernel.offer(kernel->dense_probs, routes.dense_probs);
  kernel.offer(kernel->map, routes.map);
  kernel.offer(kernel->scores, routes.scores);
  kernel.record(builder, "route");
  return routes;
}

Tensor route_backward(Builder& builder, const Tensor& logits, const Routing& routing, const Routes& gradients,
                      DType dtype) {
  Tensor result = builder.temporary(dtype, logits.shape);
  Kernel<RouteBackwardArgs> kernel;
  *kernel = {logits.rows(), routing, static_cast<int>(logits.columns()), logits.dtype, dtype};
  kernel->d_scores_stride = gradients.scores.rank() > 1 ? logits.columns() : 0;
  kernel.read(kernel->logits, logits);
  kernel.read(kernel->experts, gradients.experts);
  kernel.read(kernel->d_probs, gradients.probs);
  kernel.read(kernel->d_dense_probs, gradients.dense_probs);
  kernel.read(kernel->d_scores, gradients.scores);
  kernel.write(kernel->d_logits, result);
  kernel.record(builder, "route_backward");
  return result;
}

Sorted sort_by_expert(Builder& builder, const Tensor& experts, int64_t width, int64_t ranks, int64_t chunks) {
  const int64_t entries = experts.elements(), runs = ceil_div(entries, TallyArgs::kChunk);
  const Tensor numbers = builder.temporary(DType::kInt32, {entries});
  const Tensor tallies = builder.temporary(DType::kInt32, {width, runs});
  Kernel<TallyArgs> tally;
  *tally = {width * runs, width, entries};
  tally.read(tally->experts, experts);
  tally.write(tally->numbers, numbers);
  tally.write(tally->tallies, tallies);
  tally.record(builder, "tally");

  const auto [chunk_starts, counts] = scan(builder, tallies);
  Sorted sorted{builder.temporary(DType::kInt32, experts.shape), builder.temporary(DType::kInt32, {entries}), counts};
  Kernel<PlaceEntriesArgs> place;
  *place = {entries, width};
  place.read(place->experts, experts);
  place.read(place->numbers, numbers);
  place.read(place->chunk_starts, chunk_starts);
  place.read(place->expert_starts, expert_starts(builder, counts, ranks, chunks));
  place.write(place->positions, sorted.positions);
  place.write(place->entries, sorted.entries);
  place.record(builder, "sort");
  return sorted;
}

Tensor balance_loss(Builder& builder, const Tensor& scores, const Tensor& counts, double factor) {
  const Tensor sums = sum_rows(builder, produce(builder, Source::of(scores)).tile_sums, DType::kFloat32);
  return weigh_counts(builder, sums, counts, factor, true);
}

Tensor balance_loss_backward(Builder& builder, const Tensor& d_loss, const Tensor& counts, double factor) {
  return weigh_counts(builder, d_loss, counts, factor, false);
}

Tensor spread(Builder& builder, const Tensor& tokens, const Tensor& positions, const Tensor& probs, int64_t rows) {
  Tensor result = builder.temporary(tokens.dtype, {rows, tokens.columns()});
  clear(builder, result);
  auto kernel = placed<SpreadArgs>(tokens, positions, probs, rows);
  kernel.write(kernel->to, result);
  const Tensor lost = builder.zeros(DType::kInt32, {1});
  kernel.write(kernel->lost, lost);
  kernel.record(builder, "spread");
  mark_invalid(builder, lost, result);
  return result;
}

Tensor merge(Builder& builder, const Tensor& rows, const Tensor& positions, const Tensor& probs,
             const Tensor& residual) {
  Tensor result = builder.temporary(rows.dtype, {positions.rows(), rows.columns()});
  auto kernel = placed<MergeArgs>(rows, positions, probs, rows.rows());
  kernel.read(kernel->residual, residual);
  kernel.write(kernel->to, result);
  kernel.record(builder, "merge");
  return result;
}

Tensor probs_gradient(Builder& builder, const Tensor& dy, const Tensor& rows, const Tensor& positions) {
  Tensor result = builder.temporary(DType::kFloat32, positions.shape);
  auto kernel = placed<SpreadArgs>(dy, positions, {}, rows.rows());
  kernel.read(kernel->other, rows);
  kernel.write(kernel->dots, result);
  kernel.record(builder, "probs_gradient");
  return result;
}

}  // namespace octavo
