// Requests for the ops of optimizers.
#include "generator.h"

namespace octavo::fuzz {

void Generator::orthogonalize() {
  const int64_t batch = few(), rows = size(), columns = size();
  add("x", dtype_, {batch, rows, columns});
  flags("", {"accurate"});
  if (maybe()) option("steps", {"1", "2", "7"});
  if (maybe()) option("coefficients", {"simple", "polar_express", "cans", "aol"});
  if (request_.op == "orthogonalize") return;
  option("split", {"columns"});
  const int stage = pick({0, 1, 2, 3});
  option("stage", stage);
  if (stage == 1) add("norms", kFloat32, {batch});
  if (stage < 2) return;
  const int64_t side = plus(rows, 7) / 8 * 8;
  add("state", side > 32 ? kFloat16 : kFloat32, {batch, side, plus(columns, 7) / 8 * 8});
  add("gram", kFloat32, {batch, times(side, plus(side, 1)) / 2});
}

void Generator::update() {
  const std::string rule = request_.options["rule"] = pick({"adam", "sgd", "momentum", "scale"});
  const bool adam = rule == "adam", descends = adam || rule == "sgd";
  if (descends) option("lr", {"0.1", "0"});
  if (descends) flags("", {"follow_param"});
  if (adam) add("step", kInt32, {1});
  if (!adam && rule != "scale") option("momentum", {"0.9"});
  for (size_t number = pick({1, 2, 5}); number-- > 0;) {
    const int64_t elements = size();
    auto part = [&](const std::string& kind, DLDataType dtype, bool scaled = false) {
      const std::string name = kind + "." + std::to_string(number);
      add(name, dtype, {elements});
      if (scaled) add(name + ".scale_inv", kFloat32, {plus(elements, 255) / 256});
    };
    part("gradient", dtype_), part("param", dtype_);
    if (descends && maybe()) part("master", pick({kFloat32, kBFloat16}));
    if (rule != "scale") part("first", pick({kFloat32, kBFloat16}));
    if (adam && rarely()) add("missed." + std::to_string(number), kInt32, {1});
    if (adam) part("second", pick({kFloat16, kUInt8}), true);
  }
}

void Generator::update_weights() {
  const bool adam = (request_.options["rule"] = pick({"adam", "sgd"})) == "adam", by_blocks = maybe();
  option("lr", {"0.1", "0"});
  option("format", {"e4m3"});
  flags("", {"follow_param", "power_of_two"});
  if (by_blocks) option("scheme", {"block"}), option("square", 1);
  if (adam) add("step", kInt32, {1});
  if (rarely()) add("found_inf", kFloat32, {1});
  const bool grouped = maybe();
  if (grouped) option("grouped", 1);
  auto side = [&] { return rarely() ? size() : times(128, few()); };
  const size_t weights = pick({1, 2});
  for (size_t weight = 0, number = 0; weight < weights; ++weight) {
    const std::string own = "." + std::to_string(weight);
    const int64_t parts = pick({1, 2, 3}), rows = side(), columns = side();
    option("parts" + own, parts);
    if (!by_blocks && maybe())
      maybe() ? add("scaling" + own, kFloat32, {2, 3}) : add("last_scale" + own, kFloat32, {1});
    for (int64_t left = parts; left > 0; --left) {
      const std::string suffix = "." + std::to_string(number++);
      const Sizes shape = grouped && parts == 1 ? Sizes{few(), rows, columns} : Sizes{grouped ? rows : side(), columns};
      add("gradient" + suffix, dtype_, shape), add("param" + suffix, dtype_, shape);
      if (rarely()) add("master" + suffix, kFloat32, shape);
      if (adam) add("first" + suffix, pick({kFloat32, kBFloat16}), shape), add("second" + suffix, kFloat32, shape);
    }
  }
}

void Generator::l2_norm() {
  for (size_t number = pick({1, 2, 5}); number-- > 0;) add("x." + std::to_string(number), dtype_, tokens());
}

}  // namespace octavo::fuzz
