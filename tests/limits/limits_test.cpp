// Runs the fuzzer's requests, from a fixed seed, on a mock GPU of each architecture.
#include <gtest/gtest.h>

#include <algorithm>
#include <random>

#include "mock_gpu.h"
#include "planning.h"
#include "resources.h"

namespace octavo::limits {
namespace {

constexpr int kRequests = 10000;
constexpr double kMostBytes = 256e9;  // more than any of these GPUs has

// The tensors' addresses are never read.
void run_passes(const fuzz::Plan& plan) {
  alignas(1024) static char memory;
  const std::array passes{fuzz::ports_of(plan, OCTAVO_FORWARD), fuzz::ports_of(plan, OCTAVO_BACKWARD)};
  if (std::max(fuzz::bytes_of(passes[0]), fuzz::bytes_of(passes[1])) > kMostBytes) return;
  for (const int32_t pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) {
    std::vector<DLTensor> tensors;
    for (const octavo_port& port : passes.at(pass)) tensors.emplace_back(port.tensor).data = &memory;
    fuzz::succeeded(octavo_run(plan.get(), pass, tensors.data(), std::ssize(tensors), nullptr));
  }
}

// What all instances of a kernel's template share, such as "norm_kernel".
std::string family_of(const std::string& mangled) {
  const size_t end = mangled.find("_kernel");
  const size_t start = mangled.find_last_of("0123456789", end) + 1;
  return mangled.substr(start, end - start) + "_kernel";
}

TEST(Limits, EveryLaunchFitsItsArchitecture) {
  std::minstd_rand random;  // NOLINT(bugprone-random-generator-seed): the same requests every time
  std::array<uint8_t, 512> bytes{};
  std::set<std::string> reported;
  for (int number = 0; number < kRequests; ++number) {
    std::ranges::generate(bytes, [&] { return static_cast<uint8_t>(random() >> 8U); });
    for (int device = 0; device < std::ssize(kArchitectures); ++device) {
      fuzz::current() = fuzz::make_request(bytes);
      if (const fuzz::Plan plan = fuzz::plan_with_repairs(fuzz::current(), {kDLCUDA, device})) run_passes(plan);
      for (const std::string& refusal : std::exchange(mock_gpu(device).refusals, {})) {
        if (!reported.insert(refusal.substr(refusal.rfind(' '))).second) continue;
        ADD_FAILURE() << "on compute capability " << kArchitectures.at(device).capability << ", " << refusal;
        fuzz::print_request();
      }
    }
  }
  // Only several ranks, cuDNN or stored codes lead to these. The first is for 9.0 alone, and the rest have small blocks
  // of one size and no dynamic shared memory.
  std::set<std::string> families{"thin_gemm_kernel", "check_scale_kernel", "huge_scores_kernel",
                                 "slots_kernel",     "split_kernel",       "transpose_codes_kernel"};
  for (int device = 0; device < std::ssize(kArchitectures); ++device) {
    for (const std::string& kernel : mock_gpu(device).launched) families.insert(family_of(kernel));
  }
  for (const auto& [kernel, resources] : all_resources()) {
    EXPECT_FALSE(families.insert(family_of(kernel)).second) << "no request launches " << kernel;
  }
}

// So that the test above can fail.
TEST(Limits, TheMockRefusesWhatAGpuWould) {
  const auto& kernels = all_resources();
  const auto named = [](const auto& entry) {
    return entry.first.find("16attention_kernelI6__half") != std::string::npos;
  };
  const std::string& kernel = std::ranges::find_if(kernels, named)->first;
  const Architecture &turing = kArchitectures[0], &ampere = kArchitectures[1];
  const KernelLaunch fits{.grid = {1, 65535, 1}, .block = {128, 1, 1}, .shared_bytes = 60 * 1024};
  EXPECT_EQ(broken_limit(turing, kernel, fits), "");
  KernelLaunch tall = fits, wide = fits, large = fits;
  tall.grid[1] += 1;
  wide.block[0] = 1024;
  large.shared_bytes = 96 * 1024;
  EXPECT_EQ(broken_limit(turing, kernel, tall), "65536 blocks on axis 1");
  EXPECT_TRUE(broken_limit(turing, kernel, wide).ends_with(" registers"));
  EXPECT_EQ(broken_limit(turing, kernel, large), "98304 bytes of shared memory");
  EXPECT_EQ(broken_limit(ampere, kernel, large), "");
}

TEST(Limits, Int8IsRefusedOnAGpu) {
  constexpr DLDataType kFloat32{kDLFloat, 32, 1};
  const std::map<std::string, std::string> cast{{"format", "int8"}, {"scheme", "row"}};
  const fuzz::Input matrix{kFloat32, {64, 64}}, stack{kFloat32, {2, 64, 64}};
  const fuzz::Input codes{{kDLInt, 8, 1}, {64, 64}}, scales{kFloat32, {64}};
  const std::vector<fuzz::Request> requests{
      {"quantize", cast, {{"x", matrix}}},
      {"grouped_quantize", cast, {{"weight", stack}}},
      {"dequantize", {{"x.scheme", "row"}, {"dtype", "float32"}}, {{"x", codes}, {"x.scale_inv", scales}}},
      {"gemm",
       {{"a.scheme", "row"}, {"b.scheme", "row"}, {"dtype", "float32"}},
       {{"a", codes}, {"a.scale_inv", scales}, {"b", codes}, {"b.scale_inv", scales}}}};
  for (fuzz::Request request : requests) {
    EXPECT_FALSE(fuzz::plan_with_repairs(request, {kDLCUDA, 0})) << request.op;
    EXPECT_NE(std::string(octavo_last_error()).find("for the CPU alone"), std::string::npos) << octavo_last_error();
  }
}

}  // namespace
}  // namespace octavo::limits
