// y = x * weight^T + bias. Inputs: <name>.weight, and optionally <name>.bias and <name>.scaling.
// With <name>.main_grad, the weight's gradient is added to that and given as its gradient, which may be the same
// memory; the option <name>.overwrite_main_grad leaves out the addition.
// The input <name>.input_tap receives x, and <name>.gradient_tap gets the gradient of y as its own.
//
// The block that produces x or dy quantizes it, as this one says.
#pragma once

#include "blocks/call.h"
#include "blocks/recipe.h"
#include "blocks/tensor_parallel.h"
#include "blocks/weight.h"
#include "ops/gemm.h"

namespace octavo {

class Linear {
 public:
  Linear(Call& call, std::string name, int64_t in_features);

  [[nodiscard]] int64_t out_features() const { return out_features_; }
  // Refuses a weight with another number of rows.
  void expect_out_features(int64_t expected) const;
  [[nodiscard]] Quantization quantization(Slot slot) const {
    return parallel_.gathers(slot) ? Quantization{} : quantization_of_whole(slot);
  }

  // residual + dropout(y).
  Tensor forward(const Operand& own, const Tensor& residual = {}, const DropoutSite& dropout = {});
  // y, and its activation quantized for the next layer.
  std::pair<Tensor, Operand> forward(const Operand& own, const Activation& activation, const Quantization& next);

  // The gradient of y, from that of forward()'s result.
  Operand output_gradient(const Tensor& gradient);
  // dx + residual.
  Tensor input_gradient(const Operand& dy, const Tensor& residual = {});
  void parameter_gradients(const Operand& dy, const Operand& x);
  // Both, and returns the first.
  Tensor backward(const Operand& dy, const Operand& x, const Tensor& residual);

 private:
  [[nodiscard]] Quantization quantization_of_whole(Slot slot) const {
    return recipe_.quantization(slot, scaling_, rounding_);
  }
  // The input with every rank's tokens, and the weight, which is cast while those travel.
  std::pair<Operand, Factor> factors(const Operand& own);
  GemmSpec forward_spec(const Tensor& residual);
  // The forward GEMM, if few tokens meet a stored weight and no gradient is wanted.
  Tensor try_thin(const Operand& x, const GemmSpec& spec, const Activation& activation = {});

  Call& call_;
  Builder& builder_;
  std::string name_;
  Recipe recipe_;
  TensorParallel parallel_{call_, name_};
  Quantization input_again_;
  Weight weight_;
  std::vector<Tensor> biases_;
  Tensor scaling_;
  RoundingSite rounding_;
  int64_t out_features_ = 0;
  DropoutSite dropout_;
};

}  // namespace octavo
