// A linear layer's weight as a factor of its GEMMs.
//
// The input <name> holds its values. With <name>.rowwise, and optionally <name>.columnwise, as `quantize` gives them,
// it comes quantized already. If those are all there is, the option <name>.quantized_only says that <name> is never to
// be read: it then only gives the shape and dtype of the gradient. With <name>.checksum they are kept copies: see
// kept_copies.h.
//
// Under current scaling, the input <name>.last_scale is a float32 [1] that the caller keeps between calls. It may hold
// anything, and changes no result. The weight is read only once in a call that finds its scale there.
//
// With the option transposed_weights, <name> and its gradient are [in, out], as JAX keeps them.
#pragma once

#include "blocks/recipe.h"

namespace octavo {

// The rows of all parts together.
int64_t count_rows(const std::vector<Tensor>& parts);
// A parameter's own dtype, so that FP32 master weights are neither read nor written through a rounded copy.
DType widest_dtype(const std::vector<Tensor>& parts);

class Weight {
 public:
  Weight(Call& call, const std::string& name, int64_t columns);

  [[nodiscard]] const std::vector<Tensor>& parts() const { return parts_; }
  [[nodiscard]] int64_t rows() const { return count_rows(parts_); }
  [[nodiscard]] bool transposed() const { return transposed_; }

  // Brings kept copies up to date.
  void refresh(const Quantization& quantization);
  Factor forward(const Quantization& quantization);
  // The given copy, if forward() took that or decoded it.
  [[nodiscard]] std::optional<Factor> stored() const {
    return takes_copies_ || (quantized_only_ && !loaded_.quantizer) ? rowwise_ : std::nullopt;
  }
  Factor backward(const Recipe& recipe);

 private:
  [[nodiscard]] std::optional<Factor> read_copy(const std::string& name, int64_t rows, int64_t columns) const;
  Operand load(const Quantization& quantization);

  Call& call_;
  std::string name_;
  int64_t columns_;
  bool transposed_;
  std::vector<Tensor> parts_;  // [out, in], as a view if transposed
  Tensor last_scale_;
  std::optional<Factor> rowwise_, columnwise_;
  bool quantized_only_ = false;
  bool takes_copies_ = false;  // they are of the kind that the recipe asks for
  Operand loaded_;
};

}  // namespace octavo
