// Compiles a loop once per instruction set, and picks one at run time.
#pragma once

#include <cstdint>

namespace octavo::cpu {

// The baseline is SSE2 on x86-64 and NEON on aarch64.
enum class InstructionSet : uint8_t { kBaseline, kAvx2, kAvx512 };

// The best that both the processor and the cap allow.
InstructionSet instruction_set();
// Lets tests reach the code that older processors run.
void cap_instruction_set(InstructionSet cap);

// The register file: floats per vector, and how many vectors.
template <int kLaneCount, int kRegisterCount>
struct Vectors {
  static constexpr int kLanes = kLaneCount;
  static constexpr int kRegisters = kRegisterCount;
};

// `flatten` inlines the body and all that it calls, so no wide instruction leaks into a function that other code
// shares.
#ifdef __x86_64__
template <class Body>
[[gnu::target("avx512f,avx512vl,avx512bw,avx512dq,avx2,fma"), gnu::flatten]] auto with_avx512(Body body) {
  return body(Vectors<16, 32>{});
}

template <class Body>
[[gnu::target("avx2,fma"), gnu::flatten]] auto with_avx2(Body body) {
  return body(Vectors<8, 16>{});
}

using BaselineVectors = Vectors<4, 16>;
#else
using BaselineVectors = Vectors<4, 32>;
#endif

template <class Body>
[[gnu::flatten]] auto with_baseline(Body body) {
  return body(BaselineVectors{});
}

// Calls body(Vectors<...>{}). Capture by value: a store might change what is captured by reference, for all the
// compiler knows, and the loop would stay scalar.
template <class Body>
auto vectorized(const Body& body) {
#ifdef __x86_64__
  const InstructionSet chosen = instruction_set();
  if (chosen == InstructionSet::kAvx512) return with_avx512(body);
  if (chosen == InstructionSet::kAvx2) return with_avx2(body);
#endif
  return with_baseline(body);
}

// Calls body(i) for each i below `count`, in a vectorized loop.
template <class Body>
void for_each(int64_t count, const Body& body) {
  vectorized([=](auto /*vectors*/) {
    for (int64_t i = 0; i < count; ++i) body(i);
  });
}

// The sum of term(i) over each i below `count`, in FP64 so that a long row loses nothing.
template <class Term>
double sum_of(int64_t count, const Term& term) {
  return vectorized([=](auto /*vectors*/) {
    double sum = 0;
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < count; ++i) sum += term(i);
    return sum;
  });
}

}  // namespace octavo::cpu
