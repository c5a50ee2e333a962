#include "runtime/device.h"

#include <mutex>
#include <utility>

#include "runtime/compatibility.h"
#include "runtime/error.h"
#include "runtime/sm_margins.h"

#if OCTAVO_WITH_CUDA
#include "runtime/driver.h"
#endif

namespace octavo {
namespace {

struct Limit {
  std::mutex mutex;
  int capability = INT32_MAX;
  bool in_use = false;  // so that cached plans never disagree with it
};

Limit& limit() {
  static Limit shared;
  return shared;
}

}  // namespace

void limit_capability(int capability) {
  require(capability >= kOldestCapability, "capability must be at least ", kOldestCapability,
          " (75 stands for 7.5), got ", capability);
  const std::lock_guard lock(limit().mutex);
  require(!limit().in_use || capability == limit().capability, "the limit must be set before the first use of a GPU");
  limit().capability = capability;
}

std::string name_of(DLDevice device) {
  if (device.device_type == kDLCPU) return "cpu";
  if (device.device_type == kDLCUDA) return text("cuda:", device.device_id);
  return text("DLPack device type ", static_cast<int>(device.device_type));
}

#if OCTAVO_WITH_CUDA
namespace {

struct Contexts {
  decltype(cuCtxGetCurrent)* get = driver_function<decltype(cuCtxGetCurrent)>("cuCtxGetCurrent");
  decltype(cuCtxSetCurrent)* set = driver_function<decltype(cuCtxSetCurrent)>("cuCtxSetCurrent");
};

const Contexts& contexts() {
  static const Contexts functions;
  return functions;
}

Target describe_cuda(DLDevice device) {
  static const std::string driver_problem = refuse_driver(driver_version(), OCTAVO_CUDA_MAJOR);
  if (!driver_problem.empty()) fail(OCTAVO_UNAVAILABLE, driver_problem);
  auto attribute = [&](cudaDeviceAttr which) {
    int value = 0;
    check_cuda(cudaDeviceGetAttribute(&value, which, device.device_id), name_of(device).c_str());
    return value;
  };
  const int capability =
      attribute(cudaDevAttrComputeCapabilityMajor) * 10 + attribute(cudaDevAttrComputeCapabilityMinor);
  const int usable = usable_capability(capability, this_build(), *driver_version());
  const int multiprocessors = std::max(attribute(cudaDevAttrMultiProcessorCount) - sm_margins().all, 1);
  const std::lock_guard lock(limit().mutex);
  limit().in_use = true;
  return {device, std::min(usable, limit().capability), multiprocessors};
}

}  // namespace

DeviceGuard::DeviceGuard(DLDevice device) {
  if (device.device_type != kDLCUDA) return;
  // A thread nearly always comes with the context that it had here the last time, and then nothing is to be set.
  thread_local std::pair<int, CUcontext> latest{-1, nullptr};
  CUcontext context = nullptr;
  contexts().get(&context);
  if (latest == std::pair(device.device_id, context)) return;
  check_cuda(cudaSetDevice(device.device_id), "cudaSetDevice");
  previous_ = context;
  if (contexts().get(&context) == CUDA_SUCCESS) latest = {device.device_id, context};
}

// NOLINTNEXTLINE(bugprone-exception-escape): the constructor has loaded the functions
DeviceGuard::~DeviceGuard() {
  if (previous_ != nullptr) contexts().set(static_cast<CUcontext>(previous_));
}
#else
namespace {

Target describe_cuda(DLDevice device) {
  fail(OCTAVO_UNAVAILABLE, "the inputs are on ", name_of(device), ". ", kBuiltWithoutCuda);
}

}  // namespace

DeviceGuard::DeviceGuard(DLDevice /*device*/) {}
DeviceGuard::~DeviceGuard() = default;
#endif

Target describe_target(DLDevice device) {
  if (device.device_type == kDLCUDA) return describe_cuda(device);
  require(device.device_type == kDLCPU, "the inputs must be on the CPU or a CUDA device, got ", name_of(device));
  return {};
}

}  // namespace octavo
