// Sequences of different lengths, and the small ops that need to know where each lies.
#pragma once

#include "contracts/sequences.h"
#include "ops/dropout.h"

namespace octavo {

// The planning-time form of a TokenMap.
struct Sequences {
  Tensor spans;  // absent if every sequence fills its line
  int64_t batch = 0, length = 0;
  bool packed = false;

  // `batch` sequences that fill their lines.
  static Sequences full(int64_t batch, int64_t length);
  [[nodiscard]] int64_t lines() const { return packed ? 1 : batch; }

  template <class Args>
  void bind(Kernel<Args>& kernel) const {
    kernel->map = {nullptr, batch, length, packed};
    kernel.read(kernel->map.spans, spans);
  }
};

// What a caller says of the lengths: running sums, perhaps with the starts of packed sequences, or a padding mask.
// With none of them, every sequence fills its line.
struct GivenLengths {
  const char* side;      // for errors: what follows "cu_seqlens" and "padding" in the inputs' names
  Tensor sums, offsets;  // dense int32 [batch + 1]
  Tensor padding;        // bool [batch, length]
  bool of_queries = false;
};

// Checks the lengths on the device. `lines` has the batch and length of a padded tensor, or the length of a packed one.
Sequences measure_sequences(Builder& builder, Sequences lines, const GivenLengths& given);

// residual + x, where each sequence of x is kept and scaled up, or dropped, as a whole. The residual may be absent.
Tensor drop_path(Builder& builder, const Sequences& sequences, bool sequence_first, const Tensor& x,
                 const DropoutSite& dropout, const Tensor& residual);

}  // namespace octavo
