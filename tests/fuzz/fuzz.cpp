// Plans a request through the C API, and runs both passes if its tensors are small.
//
// A finding is a sanitizer's report, a hang, a large allocation, or a status that blames Octavo instead of the request.
#include <algorithm>
#include <array>
#include <cstdlib>
#include <cstring>
#include <filesystem>
#include <iostream>
#include <random>
#include <sstream>

#include "planning.h"

namespace octavo::fuzz {
namespace {

constexpr double kMaxRunBytes = 1 << 20;

// Whether one file is being repeated. Its request is then printed first, since a hang never gets to say it.
bool& repeating() {
  static bool value = false;
  return value;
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
  if (bytes_of(passes[0]) + bytes_of(passes[1]) > kMaxRunBytes) return false;
  std::minstd_rand random(seed);
  std::map<std::pair<int32_t, std::string>, std::vector<uint8_t>> buffers;
  for (const int32_t pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) {
    std::vector<DLTensor> tensors;
    for (const octavo_port& port : passes.at(pass)) {
      const auto size = static_cast<size_t>(span_of(port.tensor));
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
  plan_with_repairs(current(), {kDLCPU, 0});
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
  if (const Plan plan = plan_with_repairs(request, {kDLCPU, 0})) {
    ++counts.planned;
    if (repeating()) print_request();
    counts.run += run(plan, seed) ? 1 : 0;
  }
  return 0;
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)
