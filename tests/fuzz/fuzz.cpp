// Plans a request through the C API, and runs both passes if its tensors are small.
//
// A finding is a sanitizer's report, a hang, a large allocation, or a status that blames Octavo instead of the request.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <memory>
#include <random>
#include <sstream>
#include <utility>

#include "requests.h"

namespace octavo::fuzz {
namespace {

constexpr int kMaxRepairs = 64;
constexpr double kMaxRunBytes = 1 << 20;

using Plan = std::unique_ptr<octavo_plan, decltype(&octavo_plan_destroy)>;

Request& current() {
  static Request request;
  return request;
}

std::string options_of(const Request& request) {
  std::string list;
  for (const auto& [key, value] : request.options) list.append(key).append("=").append(value).append(" ");
  return list;
}

// Whether one file is being repeated. Its request is then printed first, since a hang never gets to say it.
bool& repeating() {
  static bool value = false;
  return value;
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

Plan create(Request& request) {
  std::vector<octavo_input> inputs;
  for (auto& [name, input] : request.inputs) {
    const DLTensor tensor{.device = {kDLCPU, 0},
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

// The part of `message` between two others, or "".
std::string between(const std::string& message, const std::string& before, const std::string& after) {
  const size_t start = message.find(before);
  if (start == std::string::npos) return "";
  const size_t first = start + before.size();
  const size_t end = message.find(after, first);
  return end == std::string::npos ? "" : message.substr(first, end - first);
}

// Does what an error asks for, so that the generator need not know which options go together.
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

// What a tensor spans in memory, and what it would as a dense one.
std::pair<double, double> bytes_of(const DLTensor& tensor) {
  double span = 1;
  double count = 1;
  for (int32_t axis = 0; axis < tensor.ndim; ++axis) {
    expect(tensor.shape[axis] >= 0 && tensor.strides[axis] >= 0, "a port with a negative size or stride");
    span += static_cast<double>(tensor.shape[axis] - 1) * static_cast<double>(tensor.strides[axis]);
    count *= static_cast<double>(tensor.shape[axis]);
  }
  return {count == 0 ? 0 : span * tensor.dtype.bits / 8, count * tensor.dtype.bits / 8};
}

// Wild values are any bits at all. Tame floats are near 1, and tame integers rise slowly, as offsets and ids may.
void fill(std::vector<uint8_t>& bytes, DLDataType dtype, bool wild, std::minstd_rand& random) {
  const size_t size = dtype.bits / 8;
  int64_t integer = 0;
  for (size_t place = 0; place < bytes.size(); place += size) {
    for (size_t byte = 0; byte < size; ++byte) bytes[place + byte] = random() % (dtype.code == kDLBool ? 2 : 256);
    if (dtype.code == kDLInt && (!wild || random() % 2 == 0)) {
      std::memcpy(&bytes[place], &integer, size);
      integer += static_cast<int64_t>(wild ? random() % 64 : random() % 2) - (wild ? 24 : 0);
    } else if (!wild && size > 1) {
      bytes[place + size - 1] = (bytes[place + size - 1] & 0x80U) | 0x3EU;
    }
  }
}

// Each buffer has not a byte to spare, so that ASan sees a step outside it.
bool run(const Plan& plan, uint8_t seed) {
  const std::array passes{ports_of(plan, OCTAVO_FORWARD), ports_of(plan, OCTAVO_BACKWARD)};
  double total = 0;
  for (const auto& ports : passes) {
    for (const octavo_port& port : ports) total += std::max(bytes_of(port.tensor).first, bytes_of(port.tensor).second);
  }
  if (total > kMaxRunBytes) return false;
  std::minstd_rand random(seed);
  std::map<std::pair<int32_t, std::string>, std::vector<uint8_t>> buffers;
  for (const int32_t pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) {
    std::vector<DLTensor> tensors;
    for (const octavo_port& port : passes.at(pass)) {
      const auto size = static_cast<size_t>(bytes_of(port.tensor).first);
      const auto key =
          std::pair<int32_t, std::string>(port.role, port.role == OCTAVO_WORKSPACE ? std::to_string(pass) : port.name);
      const auto [buffer, is_new] = buffers.try_emplace(key, size, uint8_t{0xFF});
      if (is_new && (port.role == OCTAVO_INPUT || port.role == OCTAVO_OUTPUT_GRADIENT)) {
        fill(buffer->second, port.tensor.dtype, seed % 2 == 1, random);
      }
      tensors.emplace_back(port.tensor).data = buffer->second.data();
    }
    if (!succeeded(octavo_run(plan.get(), pass, tensors.data(), std::ssize(tensors), nullptr))) return false;
  }
  return true;
}

// Stands for the other ranks. It touches both tensors from end to end, so that ASan sees one that is too small.
int32_t echo(const octavo_exchange* exchange, void* /*context*/) {
  const auto* from = static_cast<const uint8_t*>(exchange->from);
  const std::vector<uint8_t> sent(from, from + exchange->from_bytes);
  for (size_t byte = 0; byte < static_cast<size_t>(exchange->to_bytes); ++byte) {
    static_cast<uint8_t*>(exchange->to)[byte] = sent.empty() ? 0 : sent[byte % sent.size()];
  }
  return 0;
}

// Printed at the end, since a fuzzer whose requests are all refused would find nothing either.
struct Tally {
  struct Counts {
    int64_t asked = 0, planned = 0, run = 0;
  };
  std::map<std::string, Counts> ops;

  ~Tally() {
    for (const auto& [op, counts] : ops) {
      std::cerr << op << ": " << counts.asked << " asked, " << counts.planned << " planned, " << counts.run << " run\n";
    }
  }
};

}  // namespace
}  // namespace octavo::fuzz

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): the names of Clang's runtime
// Its header is left out so that the linter needs no such runtime.
extern "C" void __sanitizer_set_death_callback(void (*callback)());

extern "C" int LLVMFuzzerInitialize(int* count, char*** arguments) {
  using namespace octavo::fuzz;
  repeating() = std::filesystem::is_regular_file((*arguments)[*count - 1]);
  octavo_set_threads(1);
  octavo_set_exchange(echo, nullptr);
  current() = {"?", {}, {{"x", {{kDLFloat, 32, 1}}}}};
  create(current());
  std::istringstream catalog(between(std::string(octavo_last_error()) + ",\n", "one of ", "\n"));
  for (std::string op; catalog >> op;) {
    op.pop_back();
    expect(std::ranges::count(known_ops(), op) == 1, "an op of the catalog that the generator lacks");
  }
  __sanitizer_set_death_callback(print_request);
  return 0;
}

extern "C" int LLVMFuzzerTestOneInput(const uint8_t* bytes, size_t size) {
  using namespace octavo::fuzz;
  static Tally tally;
  if (size == 0) return 0;
  const uint8_t seed = bytes[0];
  Request& request = current() = make_request({bytes + 1, size - 1});
  Tally::Counts& counts = tally.ops[request.op];
  ++counts.asked;
  for (int repairs = 0; repairs < kMaxRepairs; ++repairs) {
    if (const Plan plan = create(request)) {
      ++counts.planned;
      if (repeating()) print_request();
      counts.run += run(plan, seed) ? 1 : 0;
      break;
    }
    if (!repair(request, std::string(octavo_last_error()) + '\n')) break;
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
