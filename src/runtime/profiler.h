// Names host work for NVIDIA's profilers, in the NVTX domain "octavo". Without a profiler a range tests one pointer.
#pragma once

#include <string>

namespace octavo {

bool is_profiler_attached();

class ProfilerRange {
 public:
  explicit ProfilerRange(const std::string& name, const char* suffix = "");
  ~ProfilerRange();
  ProfilerRange(const ProfilerRange&) = delete;
  ProfilerRange& operator=(const ProfilerRange&) = delete;
};

}  // namespace octavo
