#include "contracts/checksum.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <span>

#include "cpu/rows.h"
#include "runtime/threads.h"

namespace octavo {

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
    total += part.rest(words);
  }
  *args.sum = total;
}

void run(Cpu /*cpu*/, const GatedCopyArgs& args) {
  if (args.gate.is_shut()) return;
  for (const auto& [from, to, size] : std::span(args.parts, args.count)) std::copy_n(from, size, to);
  *args.checksum = *args.gate.present;
}

}  // namespace octavo
