#include "back_ends.h"

#include "cpu/simd.h"

namespace octavo::tests {

INSTANTIATE_TEST_SUITE_P(On, BackEnd, testing::Values("baseline", "avx2", "avx512", "cuda"),
                         [](const auto& test) { return test.param; });

double tolerance_of(const Format& format) { return std::max(4 * std::exp2(-format.mantissa_bits - 1), 1e-5); }

testing::AssertionResult is_close(const Array& actual, const Doubles& expected, double tolerance) {
  const Doubles values = actual.values();
  if (values.size() != expected.size()) {
    return testing::AssertionFailure() << "expected " << expected.size() << " elements, got " << values.size();
  }
  double largest = 0;
  for (const double value : expected) largest = std::max(largest, std::fabs(value));
  for (size_t i = 0; i < values.size(); ++i) {
    if (std::fabs(values[i] - expected[i]) <= tolerance * largest) continue;
    return testing::AssertionFailure() << "element " << i << " must be within " << tolerance * largest << " of "
                                       << expected[i] << ", got " << values[i];
  }
  return testing::AssertionSuccess();
}

void BackEnd::SetUp() {
  Array::restart_random();
  if (device() == kDLCUDA) {
    if (!has_gpu()) GTEST_SKIP() << "no GPU";
    return;
  }
  const std::map<std::string, cpu::InstructionSet> sets{{"baseline", cpu::InstructionSet::kBaseline},
                                                        {"avx2", cpu::InstructionSet::kAvx2},
                                                        {"avx512", cpu::InstructionSet::kAvx512}};
  cpu::cap_instruction_set(sets.at(GetParam()));
  if (cpu::instruction_set() != sets.at(GetParam())) GTEST_SKIP() << "the processor lacks " << GetParam();
}

void BackEnd::TearDown() { cpu::cap_instruction_set(cpu::InstructionSet::kAvx512); }

void BackEnd::expect_matches(const std::string& op, const std::string& options, const Arrays& inputs,
                             const Reference& reference, double depth) {
  Names differentiated;
  Variables variables;
  for (const auto& [name, array] : inputs) {
    if (name == "seed") continue;
    if (!name.ends_with("angles")) differentiated.insert(name);
    for (const double value : array.values()) variables[name].push_back(Real::variable(value));
  }
  Session session(device(), op, options, inputs, differentiated);
  const Array y = session.forward().at("y");
  const Array dy = Array::random(y.format(), y.shape);
  const Arrays gradients = session.backward(dy);
  SCOPED_TRACE(op + " " + options + " giving " + y.format().name + " " + testing::PrintToString(y.shape));
  const double tolerance = depth * tolerance_of(y.format());

  const Reals expected = reference(variables);
  const Doubles weights = dy.values();
  Real loss = Real::variable(0);
  Doubles values;
  for (size_t i = 0; i < expected.size(); ++i) {
    values.push_back(expected[i].value());
    loss.add_product(expected[i], weights.at(i));
  }
  loss.differentiate();
  EXPECT_TRUE(is_close(y, values, tolerance)) << "y";
  for (const std::string& name : differentiated) {
    values.clear();
    for (const Real& variable : variables[name]) values.push_back(variable.gradient());
    EXPECT_TRUE(is_close(gradients.at(name), values, tolerance)) << "the gradient of " << name;
  }
}

}  // namespace octavo::tests
