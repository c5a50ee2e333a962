#include "blocks/router.h"

#include "ops/copy.h"
#include "ops/gemm.h"

namespace octavo {

Routing read_routing(Options& options, int64_t experts) {
  require(experts > 0 && experts <= int64_t{1} << 20, "there must be from 1 to 2^20 experts, got ", experts);
  Routing routing{};
  routing.scoring = options.choice<Scoring>(
      "score_function",
      {{"softmax", Scoring::kSoftmax}, {"sigmoid", Scoring::kSigmoid}, {"sqrtsoftplus", Scoring::kSqrtSoftplus}},
      Scoring::kSoftmax);
  routing.pre_softmax = options.flag("pre_softmax");
  routing.topk = static_cast<int>(options.integer("topk", 1, experts));
  routing.factor = static_cast<float>(options.real("scaling_factor", -kLargestFloat, kLargestFloat, 1));
  if (!options.has("groups") && !options.has("group_topk")) return routing;
  routing.groups = static_cast<int>(options.integer("groups", 1, experts));
  routing.group_topk = static_cast<int>(options.integer("group_topk", 1, lesser(routing.groups, routing.topk)));
  require(experts % routing.groups == 0, "option groups must divide the ", experts, " experts, got ", routing.groups);
  require(routing.topk <= experts / routing.groups * routing.group_topk, "option topk must be at most the ",
          experts / routing.groups * routing.group_topk, " experts of the chosen groups, got ", routing.topk);
  return routing;
}

Tensor read_expert_bias(Call& call, const Routing& routing, int64_t experts) {
  if (!call.has("expert_bias")) return {};
  require(routing.scoring != Scoring::kSoftmax, "expert_bias needs the score function sigmoid or sqrtsoftplus");
  const Tensor bias = call.floats("expert_bias");
  require(bias.shape == Shape{experts}, "expert_bias must have shape ", Shape{experts}, ", got ", bias.shape);
  return dense(call.builder(), bias, DType::kFloat32);
}

Router::Router(Call& call, const Tensor& x) : call_(call), builder_(call.builder()), x_(x) {
  const Builder::Scope scope(builder_, "router");
  const Tensor weight = call.operand("router.weight");
  require(weight.rank() == 2 && weight.columns() == x.columns(), "router.weight must have shape [experts, ",
          x.columns(), "], got ", weight.shape);
  weight_ = call.matrix(weight);
  routing_ = read_routing(call.options(), experts());
  require(x.rows() < (int64_t{1} << 31) / routing_.topk, "tokens times topk must be less than 2^31, got ", x.rows(),
          " times ", routing_.topk);
  logits_ = gemm(builder_, "fprop", {x, {}, x.rows()}, {weight_, {}, experts()}, {DType::kFloat32});
  routes_ = route(builder_, logits_, read_expert_bias(call, routing_, experts()), routing_);
  sorted_ = sort_by_expert(builder_, routes_.experts, experts());
}

void Router::add_outputs() {
  if (call_.options().has("aux_loss_coeff")) {
    const auto tokens = static_cast<double>(greater<int64_t>(x_.rows(), 1));
    loss_factor_ = call_.options().real("aux_loss_coeff", 0, kLargestFloat) * static_cast<double>(experts()) /
                   (routing_.topk * tokens * tokens);
    call_.output("aux_loss", balance_loss(builder_, routes_.scores, sorted_.counts, *loss_factor_), {});
  }
  call_.output("counts", sorted_.counts, {experts()});
}

Tensor Router::backward(const Tensor& d_probs, const Tensor& residual) {
  const Builder::Scope scope(builder_, "router");
  Routes gradients{routes_.experts, d_probs};
  if (loss_factor_) {
    const Tensor d_loss = builder_.output_gradient("aux_loss", DType::kFloat32, {});
    gradients.scores = balance_loss_backward(builder_, d_loss, sorted_.counts, *loss_factor_);
  }
  const Operand d_logits{x_.rows(), experts(), route_backward(builder_, logits_, routing_, gradients, call_.dtype())};
  const Tensor weight = call_.input("router.weight");
  call_.gradient(
      weight, gemm(builder_, "wgrad", over_rows(d_logits), over_rows({x_.rows(), x_.columns(), x_}), {weight.dtype}));
  return gemm(builder_, "dgrad", over_columns(d_logits), over_rows({experts(), x_.columns(), weight_}),
              {.dtype = call_.dtype(), .residual = residual});
}

}  // namespace octavo
