// Whether this build can run on a driver and a GPU, and what to do if it cannot.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "runtime/search.h"

namespace octavo {

inline constexpr int kOldestCapability = 75;

inline constexpr const char* kBuiltWithoutCuda =
    "This Octavo was built without CUDA. In its source folder, run `pip install --force-reinstall --no-deps .`.";

struct Build {
  Version toolkit;
  std::vector<std::string> sass, ptx;  // architectures, such as "89" or "90a"
};

const Build& this_build();

// The newest CUDA release that the driver supports. Absent without a driver. It creates no context.
std::optional<Version> driver_version();

// Why a build with this CUDA release cannot use the driver, or "".
std::string refuse_driver(std::optional<Version> driver, int cuda_major);

// The capability to plan with for a GPU. Throws if the build has no kernels that it can run.
int usable_capability(int capability, const Build& build, Version driver);

}  // namespace octavo
