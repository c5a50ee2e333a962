// What the C API says about a plan, and how it refuses a wrong call.
#include <gtest/gtest.h>

#include <algorithm>
#include <array>
#include <thread>

#include "session.h"

namespace octavo::tests {
namespace {

testing::AssertionResult fails(octavo_status status, octavo_status expected, const std::vector<std::string>& words) {
  if (status != expected) return testing::AssertionFailure() << "status " << status << ": " << octavo_last_error();
  const std::string message = octavo_last_error();
  for (const std::string& word : words) {
    if (message.find(word) == std::string::npos)
      return testing::AssertionFailure() << "no " << word << " in: " << message;
  }
  return testing::AssertionSuccess();
}

// A valid linear layer, which each test spoils in one way.
class CApi : public testing::Test {
 protected:
  static octavo_input describe(const char* name, Sizes& shape) {
    return {sizeof(octavo_input), name, {nullptr, {kDLCPU, 0}, 2, kFloat32.dlpack(), shape.data()}, 1};
  }

  octavo_status create(const char* op = "linear", const char* options = "") {
    octavo_plan* created = nullptr;
    const octavo_status status = octavo_plan_create(op, options, inputs_.data(), std::ssize(inputs_), &created);
    EXPECT_EQ(created != nullptr, status == OCTAVO_OK);
    plan_.reset(created, octavo_plan_destroy);
    return status;
  }

  std::vector<octavo_port> ports(octavo_pass pass) {
    std::vector<octavo_port> all(octavo_plan_port_count(plan_.get(), pass), {sizeof(octavo_port)});
    for (int64_t index = 0; index < std::ssize(all); ++index) {
      EXPECT_EQ(octavo_plan_port(plan_.get(), pass, index, &all[index]), OCTAVO_OK);
    }
    return all;
  }

  std::vector<std::string> steps(octavo_pass pass) {
    std::vector<std::string> names;
    for (int64_t index = 0; index < octavo_plan_step_count(plan_.get(), pass); ++index) {
      octavo_step step{sizeof step};
      EXPECT_EQ(octavo_plan_step(plan_.get(), pass, index, &step), OCTAVO_OK);
      names.emplace_back(step.name);
    }
    return names;
  }

  // Runs the forward pass on ones, after `spoil` has changed x, weight, y, saved or workspace.
  template <class Spoil>
  octavo_status run(const Spoil& spoil) {
    std::vector<DLTensor> tensors;
    for (const octavo_port& port : ports(OCTAVO_FORWARD)) {
      std::vector<float>& memory = memory_[port.name];
      memory.assign(4096, 1);
      tensors.emplace_back(port.tensor).data = memory.data();
    }
    spoil(tensors);
    const octavo_status status = octavo_run(plan_.get(), OCTAVO_FORWARD, tensors.data(), std::ssize(tensors), nullptr);
    EXPECT_FLOAT_EQ(memory_["y"][0], status == OCTAVO_OK ? 3 : 1) << "a refused call must write nothing";
    return status;
  }

  Sizes x_shape_{2, 3}, weight_shape_{5, 3};
  std::vector<octavo_input> inputs_{describe("x", x_shape_), describe("weight", weight_shape_)};
  std::shared_ptr<octavo_plan> plan_;
  std::map<std::string, std::vector<float>> memory_;
};

using Tensors = std::vector<DLTensor>;

TEST_F(CApi, DescribesThePorts) {
  ASSERT_EQ(create(), OCTAVO_OK);
  std::vector<std::tuple<std::string, int32_t, int64_t>> described;
  for (const octavo_port& port : ports(OCTAVO_FORWARD)) described.emplace_back(port.name, port.role, port.index);
  const decltype(described) expected{{"x", OCTAVO_INPUT, 0},
                                     {"weight", OCTAVO_INPUT, 1},
                                     {"y", OCTAVO_OUTPUT, 0},
                                     {"saved", OCTAVO_SAVED, -1},
                                     {"workspace", OCTAVO_WORKSPACE, -1}};
  ASSERT_EQ(described, expected);
  const octavo_port y = ports(OCTAVO_FORWARD)[2];
  EXPECT_EQ(Sizes(y.tensor.shape, y.tensor.shape + y.tensor.ndim), (Sizes{2, 5}));
  EXPECT_EQ(y.written, 1);
  EXPECT_EQ(ports(OCTAVO_FORWARD)[0].written, 0);
}

TEST_F(CApi, PlansOnlyTheWantedGradients) {
  ASSERT_EQ(create(), OCTAVO_OK);
  EXPECT_EQ(steps(OCTAVO_BACKWARD).size(), 2U);
  inputs_[1].wants_gradient = 0;
  ASSERT_EQ(create(), OCTAVO_OK);
  EXPECT_EQ(steps(OCTAVO_BACKWARD), std::vector<std::string>{"dgrad"});
  inputs_[0].wants_gradient = 0;
  ASSERT_EQ(create(), OCTAVO_OK);
  EXPECT_TRUE(steps(OCTAVO_BACKWARD).empty());
}

TEST_F(CApi, RefusesUnknownOpsAndOptions) {
  EXPECT_TRUE(fails(create("liner"), OCTAVO_INVALID_ARGUMENT, {"liner", "transformer_layer"}));
  EXPECT_TRUE(fails(create("linear", "colour=red"), OCTAVO_INVALID_ARGUMENT, {"linear", "colour"}));
  EXPECT_TRUE(fails(create("linear", "dtype"), OCTAVO_INVALID_ARGUMENT, {"key=value", "dtype"}));
  EXPECT_TRUE(fails(create("linear", "dtype=int4"), OCTAVO_INVALID_ARGUMENT, {"dtype", "bfloat16", "int4"}));
  EXPECT_TRUE(fails(create("linear", "input.format=e4m3"), OCTAVO_INVALID_ARGUMENT, {"weight.format"}));
}

TEST_F(CApi, RefusesMissingAndUnknownInputs) {
  inputs_.push_back(describe("wieght", weight_shape_));
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_ARGUMENT, {"wieght", "unknown"}));
  inputs_.back().name = "x";
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_ARGUMENT, {"x", "twice"}));
  inputs_.resize(1);
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_ARGUMENT, {"weight", "required"}));
}

TEST_F(CApi, RefusesWrongShapes) {
  weight_shape_[1] = 4;
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_ARGUMENT, {"linear", "weight", "[5, 3]", "[5, 4]"}));
  weight_shape_[1] = 3;
  x_shape_[0] = -2;
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_ARGUMENT, {"-2"}));
  x_shape_[0] = INT64_MAX;
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_ARGUMENT, {"9223372036854775807"}));
}

TEST_F(CApi, RefusesWrongDtypes) {
  inputs_[1].tensor.dtype = kBFloat16.dlpack();
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_DTYPE, {"weight", "float32", "bfloat16"}));
  inputs_[1].tensor.dtype = {kDLFloat, 64, 1};
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_DTYPE, {"weight"}));
}

TEST_F(CApi, RefusesMixedAndMissingDevices) {
  inputs_[1].tensor.device = {kDLCUDA, 0};
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_ARGUMENT, {"weight", "cpu", "cuda:0"}));
  inputs_[0].tensor.device = {kDLCUDA, 0};
  EXPECT_EQ(create(), has_gpu() ? OCTAVO_OK : OCTAVO_UNAVAILABLE);
}

TEST_F(CApi, RefusesNullsAndUnsetSizes) {
  EXPECT_TRUE(fails(create(nullptr), OCTAVO_INVALID_ARGUMENT, {"op", "null"}));
  EXPECT_TRUE(fails(octavo_plan_create("linear", "", inputs_.data(), 2, nullptr), OCTAVO_INVALID_ARGUMENT, {"plan"}));
  EXPECT_TRUE(fails(octavo_run(nullptr, OCTAVO_FORWARD, nullptr, 0, nullptr), OCTAVO_INVALID_ARGUMENT, {"plan"}));
  EXPECT_TRUE(fails(octavo_set_threads(0), OCTAVO_INVALID_ARGUMENT, {"count", "got 0"}));
  EXPECT_EQ(octavo_plan_port_count(nullptr, OCTAVO_FORWARD), 0);

  ASSERT_EQ(create("linear", nullptr), OCTAVO_OK);
  octavo_port port{};
  EXPECT_TRUE(fails(octavo_plan_port(plan_.get(), OCTAVO_FORWARD, 0, &port), OCTAVO_INVALID_ARGUMENT, {"size"}));
  port.size = sizeof port;
  EXPECT_TRUE(
      fails(octavo_plan_port(plan_.get(), OCTAVO_FORWARD, 99, &port), OCTAVO_INVALID_ARGUMENT, {"index", "99"}));
  EXPECT_TRUE(fails(octavo_plan_port(plan_.get(), 2, 0, &port), OCTAVO_INVALID_ARGUMENT, {"pass", "2"}));
  inputs_[0].size = 0;
  EXPECT_TRUE(fails(create(), OCTAVO_INVALID_ARGUMENT, {"size"}));
}

TEST_F(CApi, TakesTheLongerStructsOfALaterHeader) {
  struct Longer {
    octavo_input known;
    int64_t added;
  };
  std::array<Longer, 2> longer{{{inputs_[0], -1}, {inputs_[1], -1}}};
  for (Longer& input : longer) input.known.size = sizeof(Longer);
  octavo_plan* plan = nullptr;
  EXPECT_EQ(octavo_plan_create("linear", "", &longer[0].known, 2, &plan), OCTAVO_OK) << octavo_last_error();
  octavo_plan_destroy(plan);
}

TEST_F(CApi, ChecksEveryTensorBeforeItRuns) {
  ASSERT_EQ(create("linear", "input.format=e4m3 weight.format=e4m3 gradient.format=e5m2"), OCTAVO_OK);
  Sizes other{1, 2};
  EXPECT_TRUE(fails(run([](Tensors& t) { t.pop_back(); }), OCTAVO_INVALID_ARGUMENT, {"linear", "5 tensors", "got 4"}));
  EXPECT_TRUE(
      fails(run([&](Tensors& t) { t[0].shape = other.data(); }), OCTAVO_INVALID_ARGUMENT, {"x", "[2, 3]", "[1, 2]"}));
  EXPECT_TRUE(fails(run([&](Tensors& t) { t[0].strides = other.data(); }), OCTAVO_INVALID_ARGUMENT, {"x", "strides"}));
  EXPECT_TRUE(
      fails(run([](Tensors& t) { t[1].dtype = kFloat16.dlpack(); }), OCTAVO_INVALID_DTYPE, {"weight", "float16"}));
  EXPECT_TRUE(
      fails(run([](Tensors& t) { t[1].device.device_type = kDLCUDA; }), OCTAVO_INVALID_ARGUMENT, {"weight", "cuda"}));
  EXPECT_TRUE(fails(run([](Tensors& t) { t[1].data = nullptr; }), OCTAVO_INVALID_ARGUMENT, {"weight", "no data"}));
  EXPECT_TRUE(fails(run([](Tensors& t) { t[2].byte_offset = 1; }), OCTAVO_MISALIGNED, {"y", "4 bytes"}));
  EXPECT_TRUE(fails(run([&](Tensors& t) { t[4].shape = other.data(); }), OCTAVO_INVALID_ARGUMENT, {"workspace"}));
  EXPECT_EQ(run([](Tensors& t) { t[0].byte_offset = 4; }), OCTAVO_OK);
}

TEST_F(CApi, KeepsOneMessagePerThread) {
  ASSERT_EQ(create("liner"), OCTAVO_INVALID_ARGUMENT);
  const std::string ours = octavo_last_error();
  std::thread([] { EXPECT_TRUE(fails(octavo_set_threads(-1), OCTAVO_INVALID_ARGUMENT, {"-1"})); }).join();
  EXPECT_EQ(octavo_last_error(), ours);
}

}  // namespace
}  // namespace octavo::tests
