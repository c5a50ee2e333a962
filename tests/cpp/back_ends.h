// A test of the suite BackEnd runs on each of the CPU's instruction sets and on the GPU, and skips those not present.
#pragma once

#include <gtest/gtest.h>

#include <array>
#include <functional>

#include "reference.h"
#include "session.h"

namespace octavo::tests {

inline constexpr std::array kComputeFormats{kFloat32, kFloat16, kBFloat16};

// How far one op may be off, as a share of the largest expected magnitude: four roundings to a 16-bit format, or the
// error of FP32 sums of a few hundred terms.
double tolerance_of(const Format& format);
testing::AssertionResult is_close(const Array& actual, const Doubles& expected, double tolerance);

using Variables = std::map<std::string, Reals>;
using Reference = std::function<Reals(Variables&)>;

class BackEnd : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override;
  void TearDown() override;

  static DLDeviceType device() { return GetParam() == "cuda" ? kDLCUDA : kDLCPU; }
  static Arrays forward(const std::string& op, const std::string& options, const Arrays& inputs) {
    return Session(device(), op, options, inputs).forward();
  }
  // Checks y, and the gradient of every input but the angles and the seed. `depth` multiplies the tolerance.
  static void expect_matches(const std::string& op, const std::string& options, const Arrays& inputs,
                             const Reference& reference, double depth = 1);
};

}  // namespace octavo::tests
