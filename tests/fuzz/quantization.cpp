// Requests for casts and GEMMs, and the recipes of layers.
#include "generator.h"

namespace octavo::fuzz {

void Generator::quantizer(const std::string& prefix, const std::string& scheme) {
  request_.options[prefix + "format"] = scheme == "nv" ? "e2m1" : pick({"e4m3", "e5m2"});
  if (scheme == "row" && maybe()) request_.options[prefix + "format"] = "int8";
  request_.options[prefix + "scheme"] = scheme;
  flags(prefix, {"power_of_two", "square", "row_scaled"});
  if (rarely()) option(prefix + "margin", {"1", "24", "-24"});
  if (rarely()) option(prefix + "amax_epsilon", {"1e-3", "3e38"});
}

void Generator::recipe() {
  if (request_.op != "update_scales" && !chance(190)) return;
  const std::string shared = scheme();
  for (const char* prefix : {"input.", "weight.", "gradient."}) quantizer(prefix, chance(10) ? scheme() : shared);
  if (request_.options["input.format"] == "int8" && !rarely()) {
    request_.options["weight.format"] = request_.options["gradient.format"] = "int8";
  }
  delayed_ = shared == "tensor" && maybe();
  if (maybe()) request_.options["input.hadamard"] = request_.options["gradient.hadamard"] = "1";
  flags("", {"gradient.stochastic", "fprop.fast_accumulation", "record_amax"});
  if (delayed_ && rarely()) option("calibrate", 1);
  if (rarely()) option("backward", {"high_precision", "dequantized"});
}

void Generator::elementwise() {
  const int64_t width = size();
  const Sizes shape = joined(tokens(), {width});
  operand("x", shape);
  if (request_.op == "norm") norm("", width);
  if (request_.op == "activation") activation();
  if (request_.op == "combine") {
    if (maybe()) operand("bias", {width});
    if (maybe()) operand("residual", shape);
    rate("dropout");
  }
  if (request_.op != "quantize" && maybe()) return;
  quantizer("", scheme());
  flags("", {"rowwise", "columnwise", "hadamard", "stochastic"});
  if (rarely()) add("scale", kFloat32, {1});
  for (const char* amax : {"amax", "rowwise.amax", "columnwise.amax"}) {
    if (rarely()) add(amax, kFloat32, {1});
  }
}

void Generator::quantize_weight() {
  const int64_t width = size();
  if (maybe()) {
    add("weight", dtype_, {size(), width});
  } else {
    for (const char* part : {"weight.0", "weight.1"}) add(part, dtype_, {size(), width});
  }
  const std::string kind = scheme();
  quantizer("", kind);
  flags("", {"rowwise", "columnwise"});
  if (maybe()) add("checksum", kInt64, {1});
  if (rarely()) add("scaling", kFloat32, {2, 3});
  if (maybe()) return;
  option("columnwise", 0);
  add("rowwise", kind == "nv" ? kUInt8 : kE4M3, {16, 16});
  add(kind == "tensor" || kind == "row" ? "rowwise.scale_inv" : "rowwise.block_scales", kFloat32, {1});
  if (kind == "tensor" && maybe()) add("scale", kFloat32, {1}), add("amax", kFloat32, {1});
}

void Generator::codes(const std::string& name, const std::string& scheme, int64_t depth) {
  const int64_t rows = times(few(), pick({128, 32, 16}));
  add(name, scheme == "nv" ? kUInt8 : pick({kE4M3, kE5M2}), {rows, depth});
  add(name + ".scale_inv", kFloat32, {1});
  add(name + ".block_scales", kFloat32, {1});
  request_.options[name + ".scheme"] = scheme;
  flags(name + ".", {"square", "row_scaled", "power_of_two"});
  if (maybe()) option(name + ".rows", size());
  option("dtype", {"float32", "bfloat16"});
}

void Generator::dequantize() {
  codes("x", scheme(), times(few(), pick({128, 32, 16})));
  if (maybe()) option("x.columns", size());
}

void Generator::gemm() {
  if (maybe()) {
    const std::string shared = scheme();
    const int64_t depth = times(few(), pick({128, 32, 16}));
    codes("a", shared, depth);
    codes("b", rarely() ? scheme() : shared, depth);
  } else {
    const int64_t depth = size();
    add("a", dtype_, {size(), depth});
    add("b", dtype_, {size(), depth});
  }
  if (maybe()) add("bias", dtype_, {1});
  if (maybe()) add("residual", dtype_, {1});
}

void Generator::update_scales() {
  const int64_t history = size();
  recipe();
  option("history", history);
  flags("", {"most_recent"});
  for (size_t state = pick({1, 2, 5}); state-- > 0;) {
    add("state." + std::to_string(state), kFloat32, {plus(history, 1), 3});
  }
}

}  // namespace octavo::fuzz
