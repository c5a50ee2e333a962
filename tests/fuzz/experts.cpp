// Requests for grouped layers, routing and permutations.
#include "generator.h"

namespace octavo::fuzz {

void Generator::expert_weights(const std::string& prefix, int64_t experts, int64_t out, int64_t in) {
  operand(prefix + "weight", {experts, out, in});
  for (int64_t part = rarely() && experts < 4 ? experts : 0; part > 0; --part) {
    add(prefix + "weight." + std::to_string(part - 1), dtype_, {out, in});
  }
  if (rarely()) request_.inputs[prefix + "main_grad"] = {pick({kFloat32, dtype_}), {experts, out, in}, {}, true};
  if (maybe()) operand(prefix + "bias", {experts, out});
  if (delayed_) add(prefix + "scaling", kFloat32, {2, times(experts, 3)});
}

void Generator::routing(int64_t experts) {
  option("topk", pick({1, 2, 3}));
  option("score_function", {"softmax", "sigmoid", "sqrtsoftplus"});
  flags("", {"pre_softmax", "scores", "normalize"});
  if (rarely()) option("groups", few()), option("group_topk", few());
  if (rarely()) option("group_best", few());
  if (rarely()) add("expert_bias", kFloat32, {experts});
  if (maybe()) option("aux_loss_coeff", {"0.01", "3e38"});
}

void Generator::grouped() {
  const std::string& op = request_.op;
  const int64_t experts = few(), width = size(), hidden = size();
  recipe();
  if (op == "grouped_quantize") quantizer("", scheme());
  const Sizes rows = tokens();
  if (op != "grouped_quantize") operand("x", joined(rows, {width}));
  add("counts", pick({kInt32, kInt64}), {experts});
  if (op == "grouped_quantize" || op == "grouped_linear") return expert_weights("", experts, hidden, width);
  const std::string prefix = op == "moe" ? "experts." : "";
  const bool routes = op != "grouped_mlp", has_logits = op == "moe" && rarely();
  if (has_logits) operand("router.logits", joined(rows, {experts}));
  if (routes && !has_logits) operand("router.weight", {experts, width});
  if (routes) routing(experts);
  if (routes && !has_logits && rarely()) {
    operand("router.bias", {experts});
    option("router.precision", {"summed", "rounded", "float32"});
  }
  if (op == "router" && maybe()) group_of_ranks("expert_parallel"), option("chunks", few());
  if (op == "router") return;
  if (rarely()) {
    group_of_ranks("tensor_parallel");
    option("split_experts", 1);
    if (op == "moe") flags("", {"sequence_parallel"});
  }
  if (op == "moe" && rarely()) mlp_weights(width);
  expert_weights(prefix + "fc1.", experts, times(hidden, activation()), width);
  expert_weights(prefix + "fc2.", experts, width, hidden);
}

void Generator::route() {
  const int64_t experts = size();
  operand(request_.op == "route" ? "logits" : "scores", joined(tokens(), {experts}));
  if (request_.op == "route") return routing(experts);
  add("counts", pick({kInt32, kInt64, dtype_}), {experts});
  option("factor", {"1", "3e38"});
}

void Generator::permute() {
  const int64_t count = size(), slots = few(), rows = size(), width = size();
  operand("x", {request_.op == "permute" ? count : rows, width});
  add("positions", kInt32, {count, slots});
  if (request_.op == "permute") return option("rows", rows);
  if (maybe()) operand("probs", {count, slots});
  if (rarely()) operand("residual", {count, width});
}

void Generator::group_of_ranks(const std::string& name) {
  option(name + ".group", 0);
  option(name + ".ranks", few());
  option(name + ".rank", maybe() ? 1 : 0);
}

void Generator::remote_copies(const std::string& prefix, int64_t count, int64_t slots) {
  group_of_ranks(prefix + "expert_parallel");
  add(prefix + "positions", kInt32, {count, slots});
  add(prefix + "arrivals", kInt32, {few(), size()});
  flags(prefix, {"fp8_dispatch"});
}

void Generator::dispatch() {
  const int64_t count = size(), slots = few(), rows = size(), width = size();
  operand("x", {request_.op == "dispatch" ? count : rows, width});
  remote_copies("", count, slots);
  option("experts", few());
  if (request_.op == "dispatch") return option("rows", rows);
  if (maybe()) operand("probs", {count, slots});
  if (rarely()) operand("residual", {count, width});
}

}  // namespace octavo::fuzz
