// Small kernels that are written once for both back ends, as independent tasks.
//
// A job is an argument struct with a number of `tasks`, and either perform(task), which one thread runs, or
// perform(task, team), which a team runs together. Each back end's tasks file lists the jobs.
#pragma once

#include <concepts>

#include "formats/portable.h"
#include "runtime/device.h"

namespace octavo {

// A warp on a GPU, and a single thread on a CPU.
struct Team {
#ifdef __CUDA_ARCH__
  static constexpr int kSize = 32;
#else
  static constexpr int kSize = 1;
#endif
  int lane = 0;

  // Combines the members' values, and gives each the result.
  template <class T, class Combine>
  [[nodiscard]] OCTAVO_PORTABLE T reduce(T value, [[maybe_unused]] const Combine& combine) const {
#ifdef __CUDA_ARCH__
    for (int distance = 16; distance > 0; distance /= 2) value = combine(value, __shfl_xor_sync(~0U, value, distance));
#endif
    return value;
  }

  template <class T>
  [[nodiscard]] OCTAVO_PORTABLE T sum(T value) const {
    return reduce(value, [](T a, T b) { return a + b; });
  }

  template <class T>
  [[nodiscard]] OCTAVO_PORTABLE T largest(T value) const {
    return reduce(value, [](T a, T b) { return greater(a, b); });
  }

  // Gives each member `total` plus the values of the members before it, and then adds all the values to `total`.
  OCTAVO_PORTABLE int64_t exclusive_scan(int64_t& total, int64_t value) const {
    int64_t inclusive = value;
#ifdef __CUDA_ARCH__
    for (int distance = 1; distance < kSize; distance *= 2) {
      const int64_t earlier = __shfl_up_sync(~0U, inclusive, distance);
      if (lane >= distance) inclusive += earlier;
    }
#endif
    const int64_t before = total + inclusive - value;
    total += sum(value);
    return before;
  }

  // Lets the members read what the others wrote.
  OCTAVO_PORTABLE void sync() const {
#ifdef __CUDA_ARCH__
    __syncwarp();
#endif
  }
};

template <class Args>
concept TeamJob = requires(const Args& args) { args.perform(args.tasks, Team{}); };
template <class Args>
concept Job = TeamJob<Args> || requires(const Args& args) { args.perform(args.tasks); };

template <Job Args>
void run(Cpu, const Args& args);
template <Job Args>
void run(Cuda, const Args& args);

}  // namespace octavo
