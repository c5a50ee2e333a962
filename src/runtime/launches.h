// Kernel launches that are yet to be made, each with a copy of its arguments.
#pragma once

#include <array>
#include <cstddef>
#include <span>
#include <vector>

struct CUstream_st;

namespace octavo {

// All of a launch but its arguments.
struct KernelLaunch {
  const char* name;  // for errors
  const void* function;
  std::array<unsigned, 3> grid, block;
  unsigned shared_bytes = 0;
  unsigned cluster_blocks = 0;  // along x; 0 for no clusters
  bool early = false;           // it may start while the kernel before it runs

  bool operator==(const KernelLaunch&) const = default;
};

using Argument = std::span<const std::byte>;

template <class T>
Argument bytes_of(const T& argument) {
  return {reinterpret_cast<const std::byte*>(&argument), sizeof argument};
}

class Launches {
 public:
  static constexpr size_t kMostArguments = 8;
  using Pointers = std::array<void*, kMostArguments>;

  void add(const KernelLaunch& launch, std::span<const Argument> arguments);
  void clear();

  [[nodiscard]] size_t size() const { return entries_.size(); }
  [[nodiscard]] const KernelLaunch& operator[](size_t index) const { return entries_[index].launch; }
  // To its arguments, as CUDA takes them.
  [[nodiscard]] Pointers pointers(size_t index) const;
  // Whether both lists have the same launch with the same arguments at this index.
  [[nodiscard]] bool agrees_with(const Launches& other, size_t index) const;

 private:
  struct Entry {
    KernelLaunch launch;
    std::array<size_t, kMostArguments + 1> starts;  // in `bytes_`; those past the last argument are its end
  };

  [[nodiscard]] Argument all_arguments(size_t index) const;

  std::vector<Entry> entries_;
  std::vector<std::byte> bytes_;
};

}  // namespace octavo
