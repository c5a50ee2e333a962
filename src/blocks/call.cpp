#include "blocks/call.h"

#include <algorithm>

#include "ops/copy.h"
#include "plan/delay.h"

namespace octavo {

std::string within(const std::string& block, const std::string& name) {
  return block.empty() ? name : block + '.' + name;
}

Call::Call(const Target& target, std::string_view options, std::span<const Input> inputs)
    : builder_(target), options_(options) {
  for (const auto& [name, dtype, shape, strides, wants_gradient] : inputs) {
    const Entry entry{builder_.input(name, dtype, shape, strides), wants_gradient};
    require(entries_.emplace(name, entry).second, "input ", name, " is given twice");
  }
}

Tensor Call::input(const std::string& name) {
  const auto entry = entries_.find(name);
  require(entry != entries_.end(), "input ", name, " is required");
  entry->second.used = true;
  return entry->second.tensor;
}

Tensor Call::floats(const std::string& name) {
  Tensor tensor = input(name);
  if (is_float(tensor.dtype)) return tensor;
  fail(OCTAVO_INVALID_DTYPE, name, " must have dtype float32, float16 or bfloat16, got ", tensor.dtype);
}

Tensor Call::exact(const std::string& name, DType dtype, const Shape& shape) {
  Tensor tensor = input(name);
  if (tensor.dtype != dtype) fail(OCTAVO_INVALID_DTYPE, name, " must have dtype ", dtype, ", got ", tensor.dtype);
  require(tensor.shape == shape, name, " must have shape ", shape, ", got ", tensor.shape);
  require(tensor.is_dense(), name, " must be contiguous, got strides ", tensor.strides);
  return tensor;
}

Tensor Call::state(const std::string& name, DType dtype, const Shape& shape) {
  if (!has(name)) return {};
  Tensor tensor = exact(name, dtype, shape);
  builder_.allow_any_address(tensor);
  return tensor;
}

Tensor Call::principal(const std::string& name) {
  Tensor tensor = floats(name);
  require(tensor.rank() > 0, name, " must have at least one axis, got a scalar");
  set_dtype(tensor.dtype);
  return tensor;
}

void Call::set_dtype(std::optional<DType> fallback) {
  dtype_ = options_.choice<DType>(
      "dtype", {{"float32", DType::kFloat32}, {"float16", DType::kFloat16}, {"bfloat16", DType::kBFloat16}}, fallback);
}

Tensor Call::matrix(const Tensor& operand) {
  return operand ? dense(builder_, operand, dtype_).reshape({operand.rows(), operand.columns()}) : operand;
}

Tensor Call::operand(const std::string& name) {
  Tensor tensor = floats(name);
  if (tensor.dtype != dtype_ && !options_.has("dtype")) {
    fail(OCTAVO_INVALID_DTYPE, name, " must have the input's dtype, ", dtype_, ", got ", tensor.dtype,
         "; convert one of them or use mixed precision");
  }
  return tensor;
}

Tensor Call::optional(const std::string& name, const Shape& shape) {
  if (!has(name)) return {};
  const Tensor tensor = operand(name);
  require(tensor.shape == shape, name, " must have shape ", shape, ", got ", tensor.shape);
  return dense(builder_, tensor, dtype_);
}

std::vector<Tensor> Call::parts(const std::string& name, const Shape& row_shape) {
  std::vector<Tensor> found;
  for (std::string next = has(name) ? name : name + ".0"; has(next); next = text(name, '.', found.size())) {
    const Shape& shape = found.emplace_back(operand(next)).shape;
    Shape expected = row_shape;
    expected.insert(expected.begin(), shape.empty() ? 1 : shape[0]);
    require(shape == expected, next, " must have shape ", expected, " to fit the input, got ", shape);
    if (next == name) break;
  }
  return found;
}

DropoutSite Call::dropout(const std::string& name) {
  const double rate = options_.real(name, 0, 1, 0);
  if (rate == 0) return {};
  require(has("seed"), "input seed is required, since ", name, " is not 0");
  const Tensor shared = state("seed", DType::kInt64, {2}), own = state(name + ".seed", DType::kInt64, {2});
  return {own ? own : shared, dropout_sites_++, rate};
}

RoundingSite Call::rounding() {
  require(has("seed"), "input seed is required for stochastic rounding");
  return {state("seed", DType::kInt64, {2}), rounding_sites_++};
}

bool Call::differentiable() const {
  return std::ranges::any_of(entries_, [](const auto& entry) { return entry.second.wants_gradient; });
}

void Call::output(const std::string& name, const Tensor& tensor, const Shape& shape) {
  require(outputs_.insert(name).second, "output ", name, " is given twice");
  builder_.output(name,
                  (builder_.can_export(tensor) ? tensor : duplicate(builder_, tensor, tensor.dtype)).reshape(shape));
}

Tensor Call::output_gradient(const std::string& name, const Shape& shape) {
  return matrix(builder_.output_gradient(name, dtype_, shape));
}

void Call::gradient(const Tensor& input, const Tensor& gradient) {
  for (auto& [name, entry] : entries_) {
    if (entry.tensor.buffer != input.buffer || !entry.wants_gradient) continue;
    require(!entry.has_gradient, "input ", name, " must serve one block only, since its gradient is wanted");
    const DType dtype = entry.tensor.dtype;
    const bool fits = gradient.dtype == dtype && builder_.can_export(gradient);
    builder_.input_gradient(input,
                            (fits ? gradient : duplicate(builder_, gradient, dtype)).reshape(entry.tensor.shape));
    entry.has_gradient = true;
  }
}

void Call::gradient(const std::vector<Tensor>& parts, const Tensor& gradient) {
  int64_t start = 0;
  for (const Tensor& part : parts) {
    this->gradient(part, gradient.slice(0, start, part.shape[0]));
    start += part.shape[0];
  }
}

Plan Call::finish(const std::string& op) {
  const Wgrad wgrad = read_wgrad(options_);
  options_.check_all_used();
  for (const auto& [name, entry] : entries_) {
    require(entry.used, "input ", name, " is unknown or has no effect here");
    if (entry.wants_gradient && !entry.has_gradient) fail(OCTAVO_UNSUPPORTED, "there is no gradient for ", name);
  }
  return finish_half(builder_, op, wgrad);
}

}  // namespace octavo
