// The ops of a mixture of experts as the C API offers them. docs/experts.md lists their inputs and options.
#include "blocks/experts.h"
#include "blocks/router.h"
#include "catalog/catalog.h"
#include "ops/copy.h"

namespace octavo {
namespace {

constexpr int64_t kMostRows = (int64_t{1} << 31) - 1;

template <class Layer>
void plan_grouped(Call& call, const Tensor& x, Layer layer) {
  Builder& builder = call.builder();
  const DType type = call.input("counts").dtype == DType::kInt64 ? DType::kInt64 : DType::kInt32;
  const Groups groups = Groups::of(builder, call.state("counts", type, {layer.experts()}), x.rows());
  const Tensor y = layer.forward(groups, Source::of(call.matrix(x)));
  clear_spare_rows(builder, groups, y);
  Shape shape = x.shape;
  shape.back() = y.columns();
  call.output("y", y, shape);

  builder.begin_backward();
  const Tensor dx = layer.backward(Source::of(call.output_gradient("y", shape)));
  clear_spare_rows(builder, groups, dx);
  call.gradient(x, dx);
}

Tensor read_positions(Call& call) {
  const Shape shape = call.input("positions").shape;
  require(shape.size() == 2, "positions must have shape [tokens, slots], got ", shape);
  return call.state("positions", DType::kInt32, shape);
}

}  // namespace

void plan_grouped_linear(Call& call) {
  const Tensor x = call.principal("x");
  plan_grouped(call, x, GroupedLinear(call, "", x.columns()));
}

void plan_grouped_mlp(Call& call) {
  const Tensor x = call.principal("x");
  plan_grouped(call, x, GroupedMlp(call, "", "", x.columns()));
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
  const Tensor positions = read_positions(call);
  require(positions.rows() == x.rows(), "positions must have a row for each of the ", x.rows(), " tokens, got shape ",
          positions.shape);
  const Shape shape{call.options().integer("rows", 0, kMostRows), x.columns()};
  call.output("y", spread(call.builder(), call.matrix(x), positions, {}, shape[0]), shape);
  call.builder().begin_backward();
  call.gradient(x, merge(call.builder(), call.output_gradient("y", shape), positions, {}));
}

void plan_unpermute(Call& call) {
  Builder& builder = call.builder();
  const Tensor x = call.principal("x");
  const Tensor rows = call.matrix(x), positions = read_positions(call);
  const Tensor given = call.has("probs") ? call.floats("probs") : Tensor{};
  require(!given || given.shape == positions.shape, "probs must have shape ", positions.shape, ", got ", given.shape);
  const Tensor probs = dense(builder, given, DType::kFloat32);
  const Shape shape{positions.rows(), x.columns()};
  call.output("y", merge(builder, rows, positions, probs, call.optional("residual", shape)), shape);

  builder.begin_backward();
  const Tensor dy = call.output_gradient("y", shape);
  call.gradient(x, spread(builder, dy, positions, probs, x.rows()));
  if (given) call.gradient(given, probs_gradient(builder, dy, rows, positions));
  if (call.has("residual")) call.gradient(call.input("residual"), dy);
}

void plan_router(Call& call) {
  const Tensor x = call.principal("x");
  Router router(call, "", call.matrix(x));
  const Shape shape = router.probs().shape;
  call.output("probs", router.probs(), shape);
  call.output("positions", router.sorted().positions, shape);
  router.add_outputs();
  call.builder().begin_backward();
  call.gradient(x, router.backward(call.builder().output_gradient("probs", DType::kFloat32, shape)));
}

}  // namespace octavo
