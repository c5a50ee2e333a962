// One linear layer's share of tensor parallelism, on the group of the options `tensor_parallel.*`.
//
// With <name>.split=column a rank has some rows of the weight, and so some features of y; the ranks' dx are summed.
// With <name>.split=row it has some columns, and so some features of x; their y are summed.
// With the option sequence_parallel, a rank holds only its own tokens outside such a pair: each sum is scattered, and
// the operand that would be the same on all ranks, x or dy, is gathered.
// The options ring.gather, ring.scatter and ring.scatter_dgrad cut the GEMM beside such a collective into chunks.
#pragma once

#include <functional>

#include "blocks/recipe.h"
#include "ops/comm/collectives.h"
#include "ops/gemm/gemm.h"

namespace octavo {

class TensorParallel {
 public:
  // Records the wait for an operand, and what follows it.
  using Arrival = std::function<Operand()>;

  TensorParallel(Call& call, const std::string& name);

  [[nodiscard]] bool is_column() const { return split_ == Split::kColumn; }
  [[nodiscard]] bool is_row() const { return split_ == Split::kRow; }
  // The producer of such an operand leaves it plain, since the ranks must agree on a scale first.
  [[nodiscard]] bool gathers(Slot slot) const {
    return scatters_ && (slot == Slot::kInput ? is_column() : slot == Slot::kGradient && is_row());
  }

  // The shape of x with as many tokens as y has on this rank.
  [[nodiscard]] Shape tokens_of_result(Shape shape) const;

  // The operand with the tokens of all ranks, or `own` itself if the layer does not gather it. Tile sums stay its own.
  [[nodiscard]] Arrival gather(Slot slot, const Operand& own, const Quantization& quantization) const;
  // The same input once more, for the weight's gradient.
  [[nodiscard]] Arrival gather_again(const Operand& own, const Quantization& quantization, Backward backward) const;
  // The sum of the ranks' a * b^T. The result records the wait for it.
  [[nodiscard]] std::function<Tensor()> multiply_and_reduce(const std::string& name, const Factor& a, const Factor& b,
                                                            const GemmSpec& spec) const;

  struct RingProduct {
    Tensor result;
    Operand whole;  // as gather() gives it; that of an input serves only for again()
  };
  [[nodiscard]] bool gathers_in_ring(Slot slot, const Operand& own, const Quantization& quantization) const;
  // If so, this replaces gather() and the product of its result with b^T.
  [[nodiscard]] RingProduct gather_and_multiply(const std::string& name, Slot slot, const Operand& own,
                                                const Quantization& quantization, const Factor& b,
                                                const GemmSpec& spec) const;

 private:
  enum class Split : uint8_t { kNone, kColumn, kRow };

  [[nodiscard]] Pending reduce(const Tensor& partial) const;
  [[nodiscard]] Operand whole_of_codes(const Operand& own, const Operand& cast, const Tensor& codes) const;
  [[nodiscard]] Operand cast_alike(const Tensor& own, Quantization quantization) const;
  [[nodiscard]] Arrival gather_plain(const Operand& own, const Quantization& quantization, bool could_be_codes) const;
  [[nodiscard]] Arrival gather_tensor_scaled(const Operand& own, const Quantization& quantization) const;
  [[nodiscard]] Arrival gather_block_scaled(const Operand& own, const Quantization& quantization,
                                            bool columnwise) const;
  [[nodiscard]] Arrival gather_as_fits(const Operand& own, const Quantization& quantization, bool rowwise,
                                       bool columnwise) const;
  [[nodiscard]] Tensor side_by_side(const Tensor& gathered, const Shape& shape, int64_t lines) const;

  Builder& builder_;
  Split split_;
  Group group_;
  bool scatters_ = false, ring_gather_ = false, ring_scatter_ = false;
};

}  // namespace octavo
