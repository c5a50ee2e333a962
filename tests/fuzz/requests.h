// Turns a fuzzer's bytes into a request: one that makes sense for some op, which is then damaged a little.
#pragma once

#include <octavo/octavo.h>

#include <map>
#include <span>
#include <string>
#include <vector>

namespace octavo::fuzz {

using Sizes = std::vector<int64_t>;

struct Input {
  DLDataType dtype;
  Sizes shape;
  Sizes strides;  // empty if dense
  bool wants_gradient;
};

// It may hold options and inputs that the op has no use for, or gradients that it lacks.
struct Request {
  std::string op;
  std::map<std::string, std::string> options;
  std::map<std::string, Input> inputs;
};

Request make_request(std::span<const uint8_t> bytes);
// The ops that make_request() can ask for.
std::vector<std::string> known_ops();

}  // namespace octavo::fuzz
