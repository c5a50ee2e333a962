// Devices, and the tags that pick a back end.
#pragma once

#include <octavo/octavo.h>

#include <string>

#include "runtime/stream.h"

namespace octavo {

inline constexpr bool kWithCuda = OCTAVO_WITH_CUDA;

// What a plan is made for.
struct Target {
  DLDevice device{kDLCPU, 0};
  int capability = 0;  // 90 for compute capability 9.0, which also promises that the kernels for sm_90a are there
  int multiprocessors = 0;

  [[nodiscard]] bool is_cuda() const { return device.device_type == kDLCUDA; }
};

// Throws if the device cannot be used, with the cause and its remedy.
Target describe_target(DLDevice device);
// Makes planning treat every newer GPU as one of this capability. Throws once a plan for a GPU has seen another limit.
void limit_capability(int capability);
std::string name_of(DLDevice device);

// Each kernel is a pair of overloads: run(Cpu, args) and run(Cuda, args).
struct Cpu {};
struct Cuda {
  Stream& stream;
  int multiprocessors;
};

// Makes a CUDA device current, and puts back the thread's context without creating one.
class DeviceGuard {
 public:
  explicit DeviceGuard(DLDevice device);
  ~DeviceGuard();
  DeviceGuard(const DeviceGuard&) = delete;
  DeviceGuard& operator=(const DeviceGuard&) = delete;

 private:
  [[maybe_unused]] void* previous_ = nullptr;
};

}  // namespace octavo
