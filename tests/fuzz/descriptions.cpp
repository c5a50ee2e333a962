// Requests for random descriptions of blocks.
#include <utility>

#include "generator.h"

namespace octavo::fuzz {

void Generator::sequential() {
  const int64_t length = size();
  int64_t width = size(), count = 0;
  layout();
  const Sizes lines = sequences(length);
  operand("x", joined(lines, {width}));
  recipe();
  const std::string description = blocks(lines, width, count, 0);
  request_.options["blocks"] = rarely() ? any_name() : description;
}

std::string Generator::blocks(const Sizes& lines, int64_t& width, int64_t& count, int depth) {
  std::string description;
  for (size_t left = below(5); left-- > 0;) {
    description += (description.empty() ? "" : ",") + block(lines, width, count, depth);
  }
  return description;
}

std::string Generator::branch(const Sizes& lines, int64_t width, int64_t& count, int depth) {
  int64_t inner = width;
  std::string description = blocks(lines, inner, count, depth + 1);
  if (inner == width) return description;
  const std::string name = "b" + std::to_string(count++);
  weights(name + ".", width, inner);
  return description + ",linear:" + name;
}

std::string Generator::block(const Sizes& lines, int64_t& width, int64_t& count, int depth) {
  const std::string name = "b" + std::to_string(count++), prefix = name + ".";
  switch (below(depth < 3 ? 13 : 10)) {
    case 0:
      norm(prefix, width);
      return "norm:" + name;
    case 1: {
      const int64_t in = std::exchange(width, size());
      weights(prefix, width, in);
      return "linear:" + name;
    }
    case 2:
      width /= activation(prefix);
      flags(prefix, {"save_hidden_in_fp8"});
      return "activation:" + name;
    case 3: {
      const int64_t heads = few(), head_size = size(), in = std::exchange(width, times(heads, head_size));
      weights(prefix + "qkv.", times(3, width), in);
      option(prefix + "heads", heads);
      option(prefix + "head_size", head_size);
      lengths(prefix, "_q", lines[0]);
      return "linear:" + prefix + "qkv,attention:" + name;
    }
    case 4:
      option(name, {"0.25", "1", "0"});
      return "dropout:" + name;
    case 5:
      rate(prefix + "drop_path");
      return "drop_path:" + name;
    case 6:
      operand(prefix + "bias", {width});
      return "bias:" + name;
    case 7:
      operand(prefix + "residual", joined(lines, {width}));
      return "add:" + name;
    case 8:
      return "output:" + name;
    case 9: {
      const int64_t experts = few(), hidden = size();
      int64_t rows = 1;
      for (const int64_t extent : lines) rows = times(rows, extent);
      const Sizes slots{rows, few()};
      const bool remote = maybe();
      remote ? remote_copies(prefix, rows, slots[1]) : add(prefix + "choices", kInt32, slots);
      operand(prefix + "probs", slots);
      flags(prefix + "experts.", {"interleaved", "fc1.recast"});
      expert_weights(prefix + "experts.fc1.", experts, times(hidden, activation(prefix)), width);
      expert_weights(prefix + "experts.fc2.", experts, width, hidden);
      if (!remote) return "experts:" + name;
      return "remote_experts:" + name + (depth < 3 && rarely() ? "(" + branch(lines, width, count, depth) + ")" : "");
    }
    case 10:
      return pick<std::string>({"residual(", "clear_padding("}) + branch(lines, width, count, depth) + ")";
    case 11: {
      const int64_t heads = few(), plain = pick({8, 0, 3}), turned = pick({16, 2, 1});
      const int64_t value = pick({8, 1, 5}), latent = pick({16, 0, 7});
      weights(prefix + "q.", times(heads, plain + turned), width);
      weights(prefix + "down.", latent + turned, width);
      weights(prefix + "up.", times(heads, plain + value), latent);
      option(prefix + "heads", heads);
      option(prefix + "head_size", plain + turned);
      option(prefix + "rope_size", turned);
      option(prefix + "value_size", value);
      lengths(prefix, "_q", lines[0]);
      width = times(heads, value);
      return "latent_attention:" + name + "(linear:" + prefix + "q|linear:" + prefix + "down|linear:" + prefix + "up)";
    }
    default: {
      const std::string first = branch(lines, width, count, depth);
      return "sum(" + first + "|" + branch(lines, width, count, depth) + ")";
    }
  }
}

}  // namespace octavo::fuzz
