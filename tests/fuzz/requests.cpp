#include "requests.h"

#include "generator.h"

namespace octavo::fuzz {

std::vector<Generator::Op> Generator::ops() {
  return {{"quantize", &Generator::elementwise},
          {"dequantize", &Generator::dequantize},
          {"quantize_weight", &Generator::quantize_weight},
          {"gemm", &Generator::gemm},
          {"norm", &Generator::elementwise},
          {"activation", &Generator::elementwise},
          {"combine", &Generator::elementwise},
          {"rope", &Generator::rope},
          {"attention", &Generator::attention},
          {"cached_attention", &Generator::cached_attention},
          {"update_scales", &Generator::update_scales},
          {"orthogonalize", &Generator::orthogonalize},
          {"orthogonalize_shard", &Generator::orthogonalize},
          {"update", &Generator::update},
          {"update_weights", &Generator::update_weights},
          {"l2_norm", &Generator::l2_norm},
          {"cross_entropy", &Generator::loss},
          {"linear_cross_entropy", &Generator::loss},
          {"grouped_quantize", &Generator::grouped},
          {"grouped_linear", &Generator::grouped},
          {"grouped_mlp", &Generator::grouped},
          {"route", &Generator::route},
          {"balance_loss", &Generator::route},
          {"permute", &Generator::permute},
          {"unpermute", &Generator::permute},
          {"router", &Generator::grouped},
          {"dispatch", &Generator::dispatch},
          {"collect", &Generator::dispatch},
          {"moe", &Generator::grouped},
          {"sequential", &Generator::sequential},
          {"linear", &Generator::linear},
          {"mlp", &Generator::mlp},
          {"multihead_attention", &Generator::layer},
          {"transformer_layer", &Generator::layer}};
}

Request Generator::make() {
  const std::vector<Op> all = ops();
  const Op op = all[below(all.size())];
  request_.op = op.name;
  dtype_ = pick({kFloat32, kBFloat16, kFloat16});
  regular_ = chance(80);
  hollow_ = chance(80);
  absurdity_ = hollow_ ? 128 : pick({0, 0, 32, 96});
  gradients_ = pick({256, 0, 128});
  const size_t damages = pick({0, 0, 0, 1, 2, 4});
  if (rarely()) option("dtype", {"bfloat16", "float16", "float32"});
  if (rarely()) option("wgrad", {"delayed", "alone"});
  add("seed", kInt64, {2});
  (this->*op.fill)();
  for (size_t count = 0; count < damages; ++count) damage();
  return request_;
}

void Generator::damage() {
  const auto entry = std::next(request_.inputs.begin(), static_cast<std::ptrdiff_t>(below(request_.inputs.size())));
  Input& input = entry->second;
  Sizes& shape = input.shape;
  switch (below(8)) {
    case 0:
      input.strides.resize(shape.size());
      for (int64_t& stride : input.strides) stride = rarely() ? absurd() : pick({1, 0, 2, 16, 131, 2200});
      return;
    case 1:
      if (!shape.empty()) shape[below(shape.size())] = maybe() ? absurd() : size();
      return;
    case 2:
      shape.resize(below(11), pick({1, 0, 2}));
      input.strides.clear();
      return;
    case 3:
      input.dtype = pick<DLDataType>({kFloat32,
                                      kFloat16,
                                      kBFloat16,
                                      kE4M3,
                                      kE5M2,
                                      kUInt8,
                                      kInt32,
                                      kInt64,
                                      kBool,
                                      {kDLFloat, 64, 1},
                                      {kDLFloat, 32, 4},
                                      {255, 0, 0}});
      return;
    case 4:
      input.wants_gradient = !input.wants_gradient;
      return;
    case 5:
      request_.inputs[any_name()] = input;
      return;
    case 6:
      if (request_.inputs.size() > 1) request_.inputs.erase(entry);
      return;
    default:
      if (request_.options.empty()) return;
      std::next(request_.options.begin(), static_cast<std::ptrdiff_t>(below(request_.options.size())))->second =
          maybe() ? std::to_string(absurd()) : pick({"", "nan", "inf", "1e999", "-0", "1 1", "=", "0x10"});
  }
}

Request make_request(std::span<const uint8_t> bytes) { return Generator(bytes).make(); }

std::vector<std::string> known_ops() {
  std::vector<std::string> names;
  for (const auto& op : Generator::ops()) names.emplace_back(op.name);
  return names;
}

}  // namespace octavo::fuzz
