// The ops of a mixture of experts as the C API offers them. docs/experts.md lists their inputs and options.
#include "blocks/experts.h"
#include "blocks/remote_experts.h"
#include "blocks/router.h"
#include "blocks/split_moe.h"
#include "catalog/catalog.h"
#include "ops/copy.h"

namespace octavo {
namespace {

constexpr int64_t kMostRows = (int64_t{1} << 31) - 1;

// The ranks of `split`, if there is one, each give a term of y and of dx.
template <class Layer>
void plan_grouped(Call& call, const Tensor& x, Layer layer, const Group& split = {}) {
  Builder& builder = call.builder();
  const DType type = call.input("counts").dtype == DType::kInt64 ? DType::kInt64 : DType::kInt32;
  const Groups groups = Groups::of(builder, call.state("counts", type, {layer.experts()}), x.rows());
  const Tensor y = layer.forward(groups, Source::of(call.matrix(x)));
  clear_spare_rows(builder, groups, y);
  Shape shape = x.shape;
  shape.back() = y.columns();
  call.output("y", split ? all_sum(builder, split, y).wait() : y, shape);

  builder.begin_backward();
  const Tensor dx = layer.backward(Source::of(call.output_gradient("y", shape)));
  clear_spare_rows(builder, groups, dx);
  call.gradient(x, split ? all_sum(builder, split, dx).wait() : dx);
}

Tensor read_probs(Call& call, const Tensor& positions) {
  const Tensor given = call.has("probs") ? call.floats("probs") : Tensor{};
  require(!given || given.shape == positions.shape, "probs must have shape ", positions.shape, ", got ", given.shape);
  return dense(call.builder(), given, DType::kFloat32);
}

void require_tokens(const Tensor& positions, const Tensor& x) {
  require(positions.rows() == x.rows(), "positions must have a row for each of the ", x.rows(), " tokens, got shape ",
          positions.shape);
}

// The way between the tokens of all ranks and the rows of this rank's experts, for a caller that runs those itself.
class SortedDispatch {
 public:
  SortedDispatch(Call& call, const Tensor& positions)
      : builder_(call.builder()), arrivals_(read_arrivals(call, "")), dispatch_(read_dispatch(call, "", positions)) {
    const int64_t experts = call.options().integer("experts", 1, int64_t{1} << 20);
    places_ = sort_by_expert(builder_, arrivals_.reshape({arrivals_.elements(), 1}), experts).positions;
  }

  Tensor to_rows(const Tensor& tokens, const Tensor& probs, bool fp8, int64_t rows) {
    dispatch_.send(tokens, probs, fp8);
    std::vector<Tensor> chunks(arrivals_.rows());
    for (int64_t chunk = 0; chunk < arrivals_.rows(); ++chunk) chunks[chunk] = dispatch_.receive(chunk);
    return spread(builder_, concatenate(builder_, chunks, tokens.dtype), places_, {}, rows);
  }

  // This rank's copies, at their positions.
  Tensor to_copies(const Tensor& rows) {
    const int64_t capacity = arrivals_.columns();
    for (int64_t chunk = 0; chunk < arrivals_.rows(); ++chunk) {
      dispatch_.send_back(chunk, merge(builder_, rows, places_.slice(0, chunk * capacity, capacity), {}));
    }
    return dispatch_.receive_back();
  }

 private:
  Builder& builder_;
  Tensor arrivals_;
  Dispatch dispatch_;
  Tensor places_;  // of each arrival among the sorted rows
};

}  // namespace

void plan_grouped_linear(Call& call) {
  const Tensor x = call.principal("x");
  plan_grouped(call, x, GroupedLinear(call, "", x.columns()));
}

void plan_grouped_mlp(Call& call) {
  const Tensor x = call.principal("x");
  const Group split = read_expert_split(call, "");
  plan_grouped(call, x, GroupedMlp(call, "", "", x.columns(), split.rank == 0), split);
}

void plan_route(Call& call) {
  Builder& builder = call.builder();
  const Tensor input = call.principal("logits");
  const Tensor logits = call.matrix(input);
  const Routing routing = read_routing(call.options(), "", logits.columns());
  const Routes routes = route(builder, logits, read_expert_bias(call, "", routing, logits.columns()), routing);
  const bool gives_scores = call.options().flag("scores");
  call.output("y", gives_scores ? routes.scores : routes.dense_probs, input.shape);
  call.output("map", routes.map, input.shape);

  builder.begin_backward();
  Routes gradients{routes.experts};
  (gives_scores ? gradients.scores : gradients.dense_probs) =
      builder.output_gradient("y", gives_scores ? DType::kFloat32 : call.dtype(), input.shape).reshape(logits.shape);
  call.gradient(input, route_backward(builder, logits, routing, gradients, call.dtype()));
}

void plan_balance_loss(Call& call) {
  Builder& builder = call.builder();
  const Tensor scores = call.principal("scores");
  const DType type = call.input("counts").dtype;
  if (!is_float(type) && type != DType::kInt32 && type != DType::kInt64) {
    fail(OCTAVO_INVALID_DTYPE, "counts must have dtype int32, int64, float32, float16 or bfloat16, got ", type);
  }
  const Tensor counts = call.state("counts", type, {scores.columns()});
  const double factor = call.options().real("factor", -kLargestFloat, kLargestFloat);
  call.output("y", balance_loss(builder, call.matrix(scores), counts, factor), {});

  builder.begin_backward();
  Tensor rows = balance_loss_backward(builder, builder.output_gradient("y", DType::kFloat32, {}), counts, factor);
  rows.shape = {scores.rows(), scores.columns()};
  rows.strides = {0, 1};
  call.gradient(scores, duplicate(builder, rows, scores.dtype));
}

void plan_permute(Call& call) {
  const Tensor x = call.principal("x");
  const Tensor positions = read_positions(call, "");
  require_tokens(positions, x);
  const Shape shape{call.options().integer("rows", 0, kMostRows), x.columns()};
  call.output("y", spread(call.builder(), call.matrix(x), positions, {}, shape[0]), shape);
  call.builder().begin_backward();
  call.gradient(x, merge(call.builder(), call.output_gradient("y", shape), positions, {}));
}

void plan_unpermute(Call& call) {
  Builder& builder = call.builder();
  const Tensor x = call.principal("x");
  const Tensor rows = call.matrix(x), positions = read_positions(call, ""), probs = read_probs(call, positions);
  const Shape shape{positions.rows(), x.columns()};
  call.output("y", merge(builder, rows, positions, probs, call.optional("residual", shape)), shape);

  builder.begin_backward();
  const Tensor dy = call.output_gradient("y", shape);
  call.gradient(x, spread(builder, dy, positions, probs, x.rows()));
  if (probs) call.gradient(call.input("probs"), probs_gradient(builder, dy, rows, positions));
  if (call.has("residual")) call.gradient(call.input("residual"), dy);
}

void plan_dispatch(Call& call) {
  const Tensor x = call.principal("x"), positions = read_positions(call, "");
  require_tokens(positions, x);
  SortedDispatch way(call, positions);
  const Shape shape{call.options().integer("rows", 0, kMostRows), x.columns()};
  call.output("y", way.to_rows(call.matrix(x), {}, call.options().flag("fp8_dispatch"), shape[0]), shape);
  call.builder().begin_backward();
  call.gradient(x, merge(call.builder(), way.to_copies(call.output_gradient("y", shape)), positions, {}));
}

void plan_collect(Call& call) {
  Builder& builder = call.builder();
  const Tensor x = call.principal("x"), positions = read_positions(call, ""), probs = read_probs(call, positions);
  SortedDispatch way(call, positions);
  const Tensor copies = way.to_copies(call.matrix(x));
  const Shape shape{positions.rows(), x.columns()};
  call.output("y", merge(builder, copies, positions, probs, call.optional("residual", shape)), shape);

  builder.begin_backward();
  const Tensor dy = call.output_gradient("y", shape);
  call.gradient(x, way.to_rows(dy, probs, false, x.rows()));
  if (probs) call.gradient(call.input("probs"), probs_gradient(builder, dy, copies, positions));
  if (call.has("residual")) call.gradient(call.input("residual"), dy);
}

void plan_router(Call& call) {
  const Tensor x = call.principal("x");
  const Group holders = Group::read(call.options(), "expert_parallel");
  const int64_t chunks = holders ? call.options().integer("chunks", 1, Dispatch::kMostChunks, 1) : 1;
  Router router(call, "", call.matrix(x), {}, {.holders = holders.ranks, .chunks = chunks});
  const Shape shape = router.probs().shape;
  call.output("probs", router.probs(), shape);
  call.output("positions", router.sorted().positions, shape);
  router.add_outputs();
  if (holders) {
    const Tensor outgoing = router.sorted().counts.reshape({holders.ranks, router.experts() / holders.ranks});
    call.output("incoming", all_to_all(call.builder(), holders, outgoing).wait(), outgoing.shape);
  }
  call.builder().begin_backward();
  call.gradient(x, router.backward(call.builder().output_gradient("probs", DType::kFloat32, shape)));
}

}  // namespace octavo
