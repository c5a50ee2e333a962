#include "cpu/simd.h"

#include <algorithm>
#include <atomic>

namespace octavo::cpu {
namespace {

InstructionSet detect() noexcept {
#ifdef __x86_64__
  __builtin_cpu_init();
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return InstructionSet::kBaseline;
  const bool has_avx512 = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
                          __builtin_cpu_supports("avx512bw") && __builtin_cpu_supports("avx512dq");
  return has_avx512 ? InstructionSet::kAvx512 : InstructionSet::kAvx2;
#else
  return InstructionSet::kBaseline;
#endif
}

std::atomic<InstructionSet> chosen{detect()};

}  // namespace

InstructionSet instruction_set() { return chosen.load(std::memory_order_relaxed); }

void cap_instruction_set(InstructionSet cap) { chosen = std::min(cap, detect()); }

}  // namespace octavo::cpu
