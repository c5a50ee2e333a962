// The way into a block: a norm, if the input <name>.gamma is given, and then a linear layer.
#pragma once

#include <optional>

#include "blocks/linear.h"
#include "blocks/norm.h"

namespace octavo {

// Gradients that reach a projection's input by other ways. Both may be absent.
struct Bypass {
  Tensor input;   // of x
  Tensor normed;  // of normed()
};

class Projection {
 public:
  Projection(Call& call, const std::string& name, int64_t in_features);

  Linear& linear() { return linear_; }
  // What the linear layer is to read.
  const Operand& prepare(const Tensor& x);
  Tensor forward(const Tensor& x) { return linear_.forward(prepare(x)); }
  // What the linear layer read: the norm's output, or x if there is no norm.
  [[nodiscard]] const Tensor& normed() const { return input_.plain; }
  Tensor backward(const Operand& dy, const Bypass& bypass = {});

 private:
  Builder& builder_;
  std::string name_;
  std::optional<Norm> norm_;
  Linear linear_;
  Operand input_;
};

}  // namespace octavo
