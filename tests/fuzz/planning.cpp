#include "planning.h"

#include <algorithm>
#include <cstdlib>
#include <iostream>
#include <sstream>
#include <utility>

namespace octavo::fuzz {
namespace {

constexpr int kMaxRepairs = 64;

std::string options_of(const Request& request) {
  std::string list;
  for (const auto& [key, value] : request.options) list.append(key).append("=").append(value).append(" ");
  return list;
}

Plan create(Request& request, DLDevice device) {
  std::vector<octavo_input> inputs;
  for (auto& [name, input] : request.inputs) {
    const DLTensor tensor{.device = device,
                          .ndim = static_cast<int32_t>(input.shape.size()),
                          .dtype = input.dtype,
                          .shape = input.shape.data(),
                          .strides = input.strides.empty() ? nullptr : input.strides.data()};
    inputs.push_back({sizeof(octavo_input), name.c_str(), tensor, input.wants_gradient ? 1 : 0});
  }
  octavo_plan* plan = nullptr;
  const bool planned = succeeded(
      octavo_plan_create(request.op.c_str(), options_of(request).c_str(), inputs.data(), std::ssize(inputs), &plan));
  expect(planned == (plan != nullptr), "a plan that disagrees with its status");
  return {plan, octavo_plan_destroy};
}

bool repair(Request& request, const std::string& error) {
  if (request.options.erase(between(error, "option ", " is unknown")) > 0) return true;
  if (request.inputs.erase(between(error, "input ", " is unknown")) > 0) return true;
  if (const auto input = request.inputs.find(between(error, "no gradient for ", "\n")); input != request.inputs.end()) {
    return std::exchange(input->second.wants_gradient, false);
  }
  const auto input = request.inputs.find(between(error, ": ", " must have "));
  if (input == request.inputs.end() || !(request.op == "gemm" || request.op == "dequantize")) return false;
  if (const std::string dtype = between(error, "must have dtype ", ","); dtype == "uint8" || dtype == "e4m3") {
    input->second.dtype = {dtype == "uint8" ? uint8_t{kDLUInt} : uint8_t{kDLFloat8_e4m3fn}, 8, 1};
    return true;
  }
  std::istringstream sizes(between(error, "must have shape [", "]"));
  Sizes shape;
  for (int64_t size = 0; sizes >> size; sizes.ignore()) shape.push_back(size);
  input->second.shape = shape;
  input->second.strides.clear();
  return !shape.empty();
}

}  // namespace

Request& current() {
  static Request request;
  return request;
}

void print_request() {
  std::cerr << "request: " << current().op << ' ' << options_of(current()) << '\n';
  for (const auto& [name, input] : current().inputs) {
    std::cerr << "  " << name << ": dtype " << int{input.dtype.code} << '/' << int{input.dtype.bits} << ", shape";
    for (const int64_t size : input.shape) std::cerr << ' ' << size;
    if (!input.strides.empty()) std::cerr << ", strides";
    for (const int64_t stride : input.strides) std::cerr << ' ' << stride;
    std::cerr << (input.wants_gradient ? ", wants a gradient\n" : "\n");
  }
}

void expect(bool condition, const char* what) {
  if (condition) return;
  std::cerr << "finding: " << what << "; the last error is: " << octavo_last_error() << '\n';
  print_request();
  std::abort();
}

bool succeeded(octavo_status status) {
  expect(status != OCTAVO_FAILED && status != OCTAVO_OUT_OF_MEMORY, "an internal error");
  return status == OCTAVO_OK;
}

std::string between(const std::string& message, const std::string& before, const std::string& after) {
  const size_t start = message.find(before);
  if (start == std::string::npos) return "";
  const size_t first = start + before.size();
  const size_t end = message.find(after, first);
  return end == std::string::npos ? "" : message.substr(first, end - first);
}

Plan plan_with_repairs(Request& request, DLDevice device) {
  Plan plan = create(request, device);
  for (int repairs = 0; !plan && repairs < kMaxRepairs; ++repairs) {
    if (!repair(request, std::string(octavo_last_error()) + '\n')) break;
    plan = create(request, device);
  }
  return plan;
}

std::vector<octavo_port> ports_of(const Plan& plan, int32_t pass) {
  std::vector<octavo_port> ports(octavo_plan_port_count(plan.get(), pass), {sizeof(octavo_port)});
  for (int64_t index = 0; index < std::ssize(ports); ++index) {
    expect(octavo_plan_port(plan.get(), pass, index, &ports[index]) == OCTAVO_OK, "a port that cannot be read");
  }
  for (int64_t index = 0; index < octavo_plan_step_count(plan.get(), pass); ++index) {
    octavo_step step{sizeof step};
    expect(octavo_plan_step(plan.get(), pass, index, &step) == OCTAVO_OK && *step.name != 0, "a step without a name");
  }
  return ports;
}

double span_of(const DLTensor& tensor) {
  double span = 1;
  for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
    expect(tensor.shape[axis] >= 0 && tensor.strides[axis] >= 0, "a port with a negative size or stride");
    if (tensor.shape[axis] == 0) return 0;
    span += static_cast<double>(tensor.shape[axis] - 1) * static_cast<double>(tensor.strides[axis]);
  }
  return span * tensor.dtype.bits / 8;
}

double bytes_of(const std::vector<octavo_port>& ports) {
  double total = 0;
  for (const octavo_port& port : ports) {
    double dense = port.tensor.dtype.bits / 8.0;
    for (int32_t axis = 0; axis < port.tensor.ndim; ++axis) dense *= static_cast<double>(port.tensor.shape[axis]);
    total += std::max(span_of(port.tensor), dense);
  }
  return total;
}

}  // namespace octavo::fuzz
