// Requests for dense layers and losses, and the parts that other layers share with them.
#include "generator.h"

namespace octavo::fuzz {

void Generator::norm(const std::string& prefix, int64_t width) {
  operand(prefix + "gamma", {width});
  if (maybe()) operand(prefix + "beta", {width});
  option(prefix + "normalization", {"LayerNorm", "RMSNorm", "LayerNorm", "RMSNorm", "L2Normalization"});
  if (rarely()) option(prefix + "eps", {"0", "3e38"});
  flags(prefix, {"zero_centered_gamma"});
}

int64_t Generator::activation(const std::string& prefix) {
  const bool gated = maybe();
  option(prefix + "activation",
         gated ? Words{"swiglu", "geglu", "clamped_swiglu", "glu"} : Words{"gelu", "relu", "srelu"});
  return gated ? 2 : 1;
}

void Generator::weights(const std::string& prefix, int64_t out, int64_t in, bool normed) {
  if (rarely()) {
    operand(prefix + "weight.0", {out / 3, in});
    operand(prefix + "weight.1", {out - out / 3, in});
  } else {
    operand(prefix + "weight", {out, in});
    if (rarely()) request_.inputs[prefix + "main_grad"] = {kFloat32, {out, in}, {}, true};
  }
  if (maybe()) operand(prefix + "bias", {out});
  for (int number = 0; number < 3 && rarely(); ++number) {
    const std::string adapter = prefix + "lora." + std::to_string(number) + ".";
    const int64_t rank = size(), first_row = maybe() ? out / 3 : 0;
    operand(adapter + "a", {rank, in});
    operand(adapter + "b", {maybe() ? out / 2 : out - first_row, rank});
    option(adapter + "first_row", first_row);
    option(adapter + "factor", {"2", "0", "-1e30"});
    rate(adapter + "dropout");
  }
  if (delayed_) add(prefix + "scaling", kFloat32, {2, 3});
  if (rarely()) add(prefix + "weight.last_scale", kFloat32, {1});
  if (normed) norm(prefix, in);
}

void Generator::loss() {
  const Sizes rows = tokens();
  const int64_t width = size();
  operand("x", joined(rows, {width}));
  add("target", pick({kInt64, kInt32}), rows);
  rate("label_smoothing");
  flags("", {"mean", "sum"});
  if (rarely()) option("softcap", {"30", "0", "1e-38", "1e30"});
  if (rarely()) option("ignore_index", absurd());
  if (request_.op == "cross_entropy") return;
  recipe();
  weights("", size(), width);
  if (maybe()) option("chunk_logits", size());
}

void Generator::linear() {
  const int64_t width = size();
  operand("x", joined(tokens(), {width}));
  recipe();
  weights("", size(), width, maybe());
  flags("", {"return_normed"});
}

void Generator::mlp_weights(int64_t width) {
  const int64_t hidden = size();
  weights("fc1.", times(hidden, activation()), width, maybe());
  weights("fc2.", width, hidden);
}

void Generator::mlp() {
  const int64_t width = size();
  operand("x", joined(tokens(), {width}));
  recipe();
  mlp_weights(width);
  flags("", {"return_normed"});
}

}  // namespace octavo::fuzz
