#include "plan/builder.h"

#include <gtest/gtest.h>

#include <algorithm>
#include <random>

namespace octavo::tests {
namespace {

// A kernel that is recorded and never run.
struct ProbeArgs {
  const float* reads[3];
  float* written;
  float* offered;
  float* updated;
};

[[maybe_unused]] void run(Cuda /*cuda*/, const ProbeArgs& /*args*/) {}

class Planning : public testing::Test {
 protected:
  Tensor temporary(int64_t floats = 64) { return builder_.temporary(DType::kFloat32, {floats}); }

  Tensor step(const std::string& name, const std::vector<Tensor>& reads, Tensor written, const Tensor& offered = {},
              const Tensor& updated = {}) {
    Kernel<ProbeArgs> kernel;
    for (size_t index = 0; index < reads.size(); ++index) kernel.read(kernel->reads[index], reads[index]);
    kernel.write(kernel->written, written);
    kernel.offer(kernel->offered, offered);
    kernel.update(kernel->updated, updated);
    kernel.record(builder_, name);
    return written;
  }

  Builder builder_{Target{}};
  Tensor x_ = builder_.input("x", DType::kFloat32, {64}, {1});
};

using Names = std::vector<std::string>;

template <class Item>
Names names_of(const std::vector<Item>& items) {
  Names names;
  for (const Item& item : items) names.push_back(item.name);
  return names;
}

int64_t bytes_of(const Program& program, octavo_role role) {
  return std::ranges::find(program.ports, role, &Port::role)->shape[0];
}

// Null if the kernel gets a null pointer there.
const Relocation* pointer_of(const Step& step, size_t field) {
  const auto found = std::ranges::find(step.relocations, field, &Relocation::field);
  return found == step.relocations.end() ? nullptr : &*found;
}

TEST_F(Planning, DropsWhatNoOutputNeeds) {
  const Tensor wanted = step("wanted", {x_}, temporary());
  step("unread", {step("feeds_unread", {wanted}, temporary())}, temporary());
  step("only_updates", {wanted}, temporary(), {}, x_);
  builder_.output("y", step("last", {wanted}, temporary()));
  const Plan plan = builder_.finish("probe");
  EXPECT_EQ(names_of(plan.passes[0].steps), (Names{"wanted", "last"}));
  EXPECT_EQ(names_of(plan.passes[0].ports), (Names{"x", "y", "saved", "workspace"}));
  EXPECT_EQ(bytes_of(plan.passes[0], OCTAVO_WORKSPACE), 256);
  EXPECT_FALSE(plan.passes[0].ports[0].written);
}

TEST_F(Planning, WithholdsAnOfferThatNothingReads) {
  const Tensor taken = temporary();
  step("first", {x_}, temporary(), taken);
  builder_.output("y", step("second", {taken}, temporary(), temporary()));
  const std::vector<Step> steps = builder_.finish("probe").passes[0].steps;
  ASSERT_EQ(steps.size(), 2U);
  EXPECT_NE(pointer_of(steps[0], offsetof(ProbeArgs, offered)), nullptr);
  EXPECT_EQ(pointer_of(steps[1], offsetof(ProbeArgs, offered)), nullptr);
}

TEST_F(Planning, SavesExactlyWhatTheBackwardPassReads) {
  const Tensor kept = step("kept", {x_}, temporary(1024));
  const Tensor passing = step("passing", {kept}, temporary(4096));
  builder_.output("y", step("last", {passing}, temporary()));
  builder_.begin_backward();
  const Tensor dy = builder_.output_gradient("y", DType::kFloat32, {64});
  step("unwanted_gradient", {dy, passing}, temporary());
  builder_.input_gradient(x_, step("gradient", {kept, dy}, temporary()));
  const auto [forward, backward] = builder_.finish("probe").passes;
  EXPECT_EQ(bytes_of(forward, OCTAVO_SAVED), 4 * 1024);
  EXPECT_EQ(bytes_of(backward, OCTAVO_SAVED), 4 * 1024);
  EXPECT_EQ(bytes_of(forward, OCTAVO_WORKSPACE), 4 * 4096);
  EXPECT_EQ(bytes_of(backward, OCTAVO_WORKSPACE), 0);
  ASSERT_EQ(names_of(backward.steps), Names{"gradient"});
  EXPECT_EQ(backward.ports[pointer_of(backward.steps[0], offsetof(ProbeArgs, reads))->port].role, OCTAVO_SAVED);
  EXPECT_EQ(std::ranges::count(backward.ports, OCTAVO_INPUT, &Port::role), 0);
}

TEST_F(Planning, ClearsAllZerosInOneStep) {
  const Tensor first = builder_.zeros(DType::kFloat32, {1});
  const Tensor second = builder_.zeros(DType::kFloat32, {1});
  builder_.output("y", step("reads_zeros", {first, second}, temporary()));
  EXPECT_EQ(names_of(builder_.finish("probe").passes[0].steps), (Names{"clear", "reads_zeros"}));
}

TEST_F(Planning, ReusesTheMemoryOfAChain) {
  Tensor last = x_;
  for (int index = 0; index < 10; ++index) last = step("link", {last}, temporary(1024));
  builder_.output("y", last);
  EXPECT_EQ(bytes_of(builder_.finish("probe").passes[0], OCTAVO_WORKSPACE), 2 * 4 * 1024);
}

class RandomPlanning : public Planning, public testing::WithParamInterface<int> {};

TEST_P(RandomPlanning, NeverOverlapsLiveTemporaries) {
  constexpr size_t kSteps = 60;
  std::mt19937 random(GetParam());
  auto some_size = [&] { return static_cast<int64_t>(1 + random() % 3000); };
  std::vector<Tensor> results{step("first", {x_}, temporary(some_size()))};
  std::vector<size_t> last_read(kSteps);
  for (size_t index = 1; index < kSteps; ++index) {
    const size_t earlier = random() % index;
    last_read[earlier] = last_read[index - 1] = index;
    results.push_back(step("next", {results.back(), results[earlier]}, temporary(some_size())));
  }
  builder_.output("y", results.back());
  const Program program = builder_.finish("probe").passes[0];
  ASSERT_EQ(program.steps.size(), kSteps);

  auto begin = [&](size_t index) { return pointer_of(program.steps[index], offsetof(ProbeArgs, written))->offset; };
  auto end = [&](size_t index) { return begin(index) + 4 * results[index].elements(); };
  for (size_t first = 0; first + 1 < kSteps; ++first) {
    EXPECT_EQ(begin(first) % 256, 0);
    EXPECT_LE(end(first), bytes_of(program, OCTAVO_WORKSPACE));
    for (size_t second = first + 1; second <= last_read[first] && second + 1 < kSteps; ++second) {
      ASSERT_TRUE(end(first) <= begin(second) || end(second) <= begin(first)) << first << " and " << second;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Seed, RandomPlanning, testing::Range(0, 10));

}  // namespace
}  // namespace octavo::tests
