// What passes between blocks, in both directions: a matrix that is not computed yet.
//
// Its consumer says in which form it wants it, and its producer does as much of that as it can in its own kernel. That
// is all there is to fusion here: a norm writes the FP8 codes that the next GEMM reads, and a GEMM adds the residual.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <utility>

#include "ops/gemm/gemm.h"

namespace octavo {

// What is wanted of a matrix x: the cast of residual + dropout(x). Each part may be absent.
struct Consumer {
  DropoutSite dropout;
  Tensor residual;
  Quantization quantization;
  std::string name;  // prefixes the steps that run only for this consumer

  [[nodiscard]] bool changes_values() const { return dropout || residual; }
};

// Does all that `consumer` wants of x + bias, in one elementwise kernel.
Operand finish(Builder& builder, const Tensor& x, const Consumer& consumer, const Tensor& bias = {});

// A consumer calls one of `compute`, `activate` and `differentiate`, once, and `compute` if the last gave nothing.
struct LazyMatrix {
  using Use = std::function<void(const Operand&)>;

  std::function<Operand(const Consumer&)> compute;

  // The rest is optional.
  // The matrix and its quantized activation, from one kernel.
  std::function<std::pair<Tensor, Operand>(const Activation&, const Quantization&)> activate;
  // If this is the gradient of an activation's result: what try_activation_backward_gemm() gives.
  std::function<std::optional<std::pair<Operand, Operand>>(const ActivationGradient&)> differentiate;
  // In the backward pass, repeats an earlier cast, whose result then need not be kept.
  std::function<Operand(const Quantization&)> recompute;
  // Likewise, but as a by-product of the producer's own gradient, which calls `Use` once it has that.
  std::function<void(Use)> recompute_with_gradient;
  // Nothing else reads the plain result, so the consumer may change it in place.
  bool disposable = false;

  static LazyMatrix of(Builder& builder, const Tensor& x);
  // From a producer whose kernel can add a residual, which may be absent.
  static LazyMatrix adding(Builder& builder, std::function<Tensor(const Tensor& residual)> producer);
  // From a producer whose kernel can cast.
  static LazyMatrix casting(Builder& builder, std::function<Operand(const Quantization&)> producer);

  [[nodiscard]] Tensor plain() const { return compute({}).plain; }
  // This matrix plus a term, which the producer adds if it can.
  [[nodiscard]] LazyMatrix plus(Builder& builder, const Tensor& term) const;
};

// Gives one matrix to several consumers. The first still gets its cast from the producer's kernel.
class SharedMatrix {
 public:
  SharedMatrix(Builder& builder, LazyMatrix source) : builder_(builder), source_(std::move(source)) {}

  // The result refers to this object.
  LazyMatrix share();
  const Tensor& plain();

 private:
  Builder& builder_;
  LazyMatrix source_;
  Tensor plain_;
};

}  // namespace octavo
