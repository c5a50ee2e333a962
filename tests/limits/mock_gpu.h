// GPUs that run nothing, but refuse a launch as the real ones would. Device cuda:N is kArchitectures[N].
//
// cuBLASLt takes every product and launches nothing. cuDNN takes none, so attention falls to Octavo's own kernels.
#pragma once

#include <array>
#include <set>
#include <string>
#include <vector>

#include "runtime/launches.h"

namespace octavo::limits {

struct Architecture {
  int capability;
  int shared_kib;  // the most that a block can opt in to
  int multiprocessors;
};

// The technical specifications in NVIDIA's CUDA C++ Programming Guide, with a T4, A100, RTX 3090, RTX 4090, H100, B200
// and RTX 5090 for the numbers of multiprocessors.
inline constexpr std::array kArchitectures{
    Architecture{75, 64, 40},   Architecture{80, 163, 108},  Architecture{86, 99, 82},   Architecture{89, 99, 128},
    Architecture{90, 227, 132}, Architecture{100, 227, 148}, Architecture{120, 99, 170},
};

struct MockGpu {
  std::set<std::string> launched;     // the kernels' mangled names
  std::vector<std::string> refusals;  // of launches, each with its reason
};

MockGpu& mock_gpu(int device);

// The limit that a launch breaks, or "". The kernel must have opted in to its shared memory.
std::string broken_limit(const Architecture& architecture, const std::string& kernel, const KernelLaunch& launch);

}  // namespace octavo::limits
