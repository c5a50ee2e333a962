#include "contracts/checksum.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <cstring>
#include <span>

#include "cpu/rows.h"
#include "runtime/threads.h"

namespace octavo {
namespace {

void take_amax(const ChecksumArgs& args, const ChecksumArgs::Part& part) {
  constexpr int64_t kRun = 1024;
  const int64_t elements = part.size / size_of(args.dtype);
  parallel_for(ceil_div(elements, cpu::kTaskElements), [&](int64_t task) {
    const int64_t end = lesser((task + 1) * cpu::kTaskElements, elements);
    std::array<float, kRun> values{};
    uint32_t bits = 0;
    for (int64_t first = task * cpu::kTaskElements; first < end; first += kRun) {
      const int64_t count = lesser(kRun, end - first);
      cpu::load(args.dtype, part.bytes, first, count, values.data());
      bits = cpu::largest_magnitude(values.data(), count, bits);
    }
    cpu::fold_amax(args.amax, bits);
  });
}

}  // namespace

void run(Cpu /*cpu*/, const ChecksumArgs& args) {
  std::atomic<uint64_t> total = *args.sum;
  for (const ChecksumArgs::Part& part : std::span(args.parts, args.count)) {
    const int64_t words = part.size / 8;
    parallel_for(ceil_div(words, cpu::kTaskElements), [&](int64_t task) {
      uint64_t sum = 0;
      for (int64_t index = task * cpu::kTaskElements; index < lesser((task + 1) * cpu::kTaskElements, words); ++index) {
        uint64_t word = 0;
        std::memcpy(&word, part.bytes + 8 * index, sizeof word);
        sum += part.term(word, index);
      }
      total += sum;
    });
    if (8 * words < part.size) total += part.term(part.last_word(words), words);
    if (args.amax != nullptr) take_amax(args, part);
  }
  *args.sum = total;
}

void run(Cpu /*cpu*/, const GatedCopyArgs& args) {
  if (args.gate.is_shut()) return;
  for (const auto& [from, to, size] : std::span(args.parts, args.count)) std::copy_n(from, size, to);
  *args.checksum = *args.gate.present;
}

}  // namespace octavo
