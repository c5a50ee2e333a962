// A 64-bit checksum of tensors' bytes, and a copy that depends on it.
//
//   checksum = sum over the 8-byte words of mix(word + place * odd constant)    (mod 2^64)
//
// The mix is a bijection, so a change within one word always shows. Any other is missed about once in 2^64 times. A sum
// of integers does not depend on their order, so all devices give the same bits.
#pragma once

#include "contracts/gate.h"
#include "runtime/device.h"

namespace octavo {

struct ChecksumArgs {
  static constexpr int kMostParts = 32;
  static constexpr uint64_t kFirstPlace = 1;  // from which the words of all parts are counted through

  // It starts at 16 bytes.
  struct Part {
    const uint8_t* bytes;
    int64_t size;
    uint64_t first_place;

    // SplitMix64's step and mix.
    [[nodiscard]] OCTAVO_PORTABLE uint64_t term(uint64_t word, int64_t index) const {
      uint64_t x = word + (first_place + index) * 0x9E3779B97F4A7C15U;
      x = (x ^ (x >> 30U)) * 0xBF58476D1CE4E5B9U;
      x = (x ^ (x >> 27U)) * 0x94D049BB133111EBU;
      return x ^ (x >> 31U);
    }

    // Read byte by byte, and filled with zeros past the end.
    [[nodiscard]] OCTAVO_PORTABLE uint64_t last_word(int64_t index) const {
      uint64_t word = 0;
      for (int64_t byte = lesser(8 * index + 8, size) - 1; byte >= 8 * index; --byte) word = word << 8U | bytes[byte];
      return word;
    }
  };

  int count;
  Part parts[kMostParts];
  uint64_t* sum;  // added to
  DType dtype;
  float* amax;  // of the parts as values of that dtype, folded into by max; or null
};

// The checksum goes last, so that whoever finds the new one finds the new copies too.
struct GatedCopyArgs {
  static constexpr int kMostParts = 6;

  // Both start at 16 bytes.
  struct Part {
    const uint8_t* from;
    uint8_t* to;
    int64_t size;
  };

  Gate gate;
  int count;
  Part parts[kMostParts];
  uint64_t* checksum;  // the gate's earlier one, which receives its present one
  unsigned* finished;  // starts at 0, and counts the thread blocks that are done
};

void run(Cpu, const ChecksumArgs& args);
void run(Cuda, const ChecksumArgs& args);
void run(Cpu, const GatedCopyArgs& args);
void run(Cuda, const GatedCopyArgs& args);

}  // namespace octavo
