#include "blocks/router.h"

#include "ops/copy.h"
#include "ops/gemm/gemm.h"

namespace octavo {
namespace {

// Of the factors and of the logits: the compute dtype and FP32, the compute dtype for both, or FP32 for both.
enum class Precision : uint8_t { kSummed, kRounded, kFloat32 };

}  // namespace

Routing read_routing(Options& options, const std::string& block, int64_t experts) {
  require(experts > 0 && experts <= int64_t{1} << 20, "there must be from 1 to 2^20 experts, got ", experts);
  Routing routing{};
  routing.scoring = options.choice<Scoring>(
      within(block, "score_function"),
      {{"softmax", Scoring::kSoftmax}, {"sigmoid", Scoring::kSigmoid}, {"sqrtsoftplus", Scoring::kSqrtSoftplus}},
      Scoring::kSoftmax);
  routing.pre_softmax = options.flag(within(block, "pre_softmax"));
  routing.topk = static_cast<int>(options.integer(within(block, "topk"), 1, experts));
  routing.factor = static_cast<float>(options.real(within(block, "scaling_factor"), -kLargestFloat, kLargestFloat, 1));
  routing.normalizes = routing.topk > 1;
  if (routing.scoring != Scoring::kSoftmax) {
    routing.normalizes = options.flag(within(block, "normalize"), routing.normalizes);
  }
  if (!options.has(within(block, "groups")) && !options.has(within(block, "group_topk"))) return routing;
  routing.groups = static_cast<int>(options.integer(within(block, "groups"), 1, experts));
  routing.group_topk =
      static_cast<int>(options.integer(within(block, "group_topk"), 1, lesser(routing.groups, routing.topk)));
  require(experts % routing.groups == 0, "option groups must divide the ", experts, " experts, got ", routing.groups);
  require(routing.topk <= experts / routing.groups * routing.group_topk, "option topk must be at most the ",
          experts / routing.groups * routing.group_topk, " experts of the chosen groups, got ", routing.topk);
  routing.group_best = static_cast<int>(
      options.integer(within(block, "group_best"), 1, experts / routing.groups, routing.topk / routing.group_topk));
  return routing;
}

Tensor read_expert_bias(Call& call, const std::string& block, const Routing& routing, int64_t experts) {
  if (!call.has(within(block, "expert_bias"))) return {};
  require(routing.scoring != Scoring::kSoftmax, "expert_bias needs the score function sigmoid or sqrtsoftplus");
  const Tensor bias = call.floats(within(block, "expert_bias"));
  require(bias.shape == Shape{experts}, "expert_bias must have shape ", Shape{experts}, ", got ", bias.shape);
  return dense(call.builder(), bias, DType::kFloat32);
}

Router::Router(Call& call, std::string block, const Tensor& x, Tensor given, const RouterRanks& ranks)
    : call_(call),
      builder_(call.builder()),
      block_(std::move(block)),
      of_tokens_(ranks.of_tokens),
      given_(std::move(given)) {
  const Builder::Scope scope(builder_, within(block_, "router"));
  require(!given_ || (given_.rank() > 0 && given_.rows() == x.rows()), within(block_, "router.logits"),
          " must have a row for each of the ", x.rows(), " tokens, got shape ", given_.shape);
  logits_ = given_ ? dense(builder_, given_, given_.dtype).reshape({x.rows(), given_.columns()}) : product(x);
  if (of_tokens_) logits_ = all_gather(builder_, of_tokens_, logits_).wait();
  routing_ = read_routing(call.options(), block_, experts());
  require(experts() % (ranks.holders * ranks.chunks) == 0, "the ", experts(), " experts must be a multiple of the ",
          ranks.holders, " ranks times their ", ranks.chunks, " chunks");
  require(logits_.rows() < (int64_t{1} << 31) / routing_.topk, "tokens times topk must be less than 2^31, got ",
          logits_.rows(), " times ", routing_.topk);
  routes_ = route(builder_, logits_, read_expert_bias(call, block_, routing_, experts()), routing_);
  sorted_ = sort_by_expert(builder_, routes_.experts, experts(), ranks.holders, ranks.chunks);
}

Tensor Router::product(const Tensor& x) {
  const auto precision = call_.options().choice<Precision>(
      within(block_, "router.precision"),
      {{"summed", Precision::kSummed}, {"rounded", Precision::kRounded}, {"float32", Precision::kFloat32}},
      Precision::kSummed);
  auto read = [&](const char* name) {
    return precision == Precision::kFloat32 ? call_.floats(within(block_, name)) : call_.operand(within(block_, name));
  };
  x_ = precision == Precision::kFloat32 ? dense(builder_, x, DType::kFloat32) : x;
  const Tensor weight = read("router.weight");
  require(weight.rank() == 2 && weight.columns() == x.columns(), within(block_, "router.weight"),
          " must have shape [experts, ", x.columns(), "], got ", weight.shape);
  weight_ = dense(builder_, weight, x_.dtype);
  const Tensor bias = call_.has(within(block_, "router.bias")) ? read("router.bias") : Tensor{};
  require(!bias || bias.shape == Shape{weight.rows()}, within(block_, "router.bias"), " must have shape ",
          Shape{weight.rows()}, ", got ", bias.shape);
  const DType dtype = precision == Precision::kRounded ? call_.dtype() : DType::kFloat32;
  return gemm(builder_, "fprop", over_columns(x_), over_columns(weight_), {dtype, dense(builder_, bias, dtype)});
}

void Router::add_outputs() {
  if (call_.options().has(within(block_, "aux_loss_coeff"))) {
    const auto tokens = static_cast<double>(greater<int64_t>(logits_.rows(), 1));
    loss_factor_ = call_.options().real(within(block_, "aux_loss_coeff"), 0, kLargestFloat) *
                   static_cast<double>(experts()) / (routing_.topk * tokens * tokens);
    call_.output(within(block_, "aux_loss"), balance_loss(builder_, routes_.scores, sorted_.counts, *loss_factor_), {});
  }
  call_.output(within(block_, "counts"), sorted_.counts, {experts()});
}

Tensor Router::logits_gradient(const Routes& gradients, DType dtype) {
  const Tensor all = route_backward(builder_, logits_, routing_, gradients, dtype);
  const int64_t own = all.rows() / of_tokens_.ranks;
  return dense(builder_, all.slice(0, of_tokens_.rank * own, own), dtype);
}

Tensor Router::backward(const Tensor& d_probs, const Tensor& residual) {
  const Builder::Scope scope(builder_, within(block_, "router"));
  Routes gradients{routes_.experts, d_probs};
  if (loss_factor_) {
    const Tensor d_loss = builder_.output_gradient(within(block_, "aux_loss"), DType::kFloat32, {});
    gradients.scores = balance_loss_backward(builder_, d_loss, sorted_.counts, *loss_factor_);
  }
  if (given_) {
    call_.gradient(given_, logits_gradient(gradients, given_.dtype));
    return residual;
  }
  const Operand d_logits{x_.rows(), experts(), logits_gradient(gradients, x_.dtype)};
  if (call_.has(within(block_, "router.bias"))) {
    const Tensor bias = call_.input(within(block_, "router.bias"));
    call_.gradient(bias, sum_rows(builder_, produce(builder_, Source::of(d_logits.plain)).tile_sums, bias.dtype));
  }
  const Tensor weight = call_.input(within(block_, "router.weight"));
  call_.gradient(weight, gemm(builder_, "wgrad", over_rows(d_logits), over_rows(x_), {weight.dtype}));
  const Tensor dx = gemm(builder_, "dgrad", over_columns(d_logits), over_rows(weight_),
                         {.dtype = x_.dtype, .residual = dense(builder_, residual, x_.dtype)});
  return dense(builder_, dx, call_.dtype());
}

}  // namespace octavo
