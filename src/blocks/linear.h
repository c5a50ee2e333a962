// y = x * weight^T + bias. Inputs: <name>.weight, and optionally <name>.bias and <name>.scaling.
// With <name>.main_grad, the weight's gradient is added to that and given as its gradient, which may be the same
// memory; the option <name>.overwrite_main_grad leaves out the addition.
// The input <name>.input_tap receives x, and <name>.gradient_tap gets the gradient of y as its own.
// It may have the adapters of lora.h.
#pragma once

#include "blocks/block.h"
#include "blocks/lora.h"
#include "blocks/recipe.h"
#include "blocks/tensor_parallel.h"
#include "blocks/weight.h"
#include "ops/gemm/gemm.h"

namespace octavo {

class LinearBlock : public Block {
 public:
  LinearBlock(Call& call, const std::string& name, const Shape& shape);

  LazyMatrix forward(const LazyMatrix& x) override;
  LazyMatrix backward(const LazyMatrix& dy) override;

 private:
  [[nodiscard]] Quantization quantization_of_whole(Slot slot) const {
    return recipe_.quantization(slot, scaling_, rounding_);
  }
  // What the producer of this rank's operand is asked for.
  [[nodiscard]] Quantization quantization(Slot slot) const {
    return parallel_.gathers(slot) ? Quantization{} : quantization_of_whole(slot);
  }

  [[nodiscard]] bool multiplies_in_ring() const {
    return !call_.has(scoped("input_tap")) &&
           parallel_.gathers_in_ring(Slot::kInput, own_input_, quantization_of_whole(Slot::kInput));
  }

  // The input with every rank's tokens, and the weight, which is cast while those travel.
  std::pair<Operand, Factor> factors();
  GemmSpec forward_spec(const Tensor& residual);
  // The forward GEMM, if few tokens meet a stored weight and no gradient is wanted.
  Tensor try_thin(const Operand& x, const GemmSpec& spec, const Activation& activation = {});
  // y + residual.
  Tensor multiply(const Tensor& residual);
  // y, and its activation quantized for the next layer.
  std::pair<Tensor, Operand> multiply_and_activate(const Activation& activation, const Quantization& next);
  // In a row layer: the sum of the ranks' products, plus the bias.
  Operand multiply_and_reduce(const Consumer& consumer);

  // A GEMM adds one matrix. Adapters take that place: added to the residual first, their small term would be rounded
  // away.
  [[nodiscard]] LazyMatrix adding(std::function<Tensor(const Tensor& residual)> product) const;

  // x as it was cast, for the backward pass.
  [[nodiscard]] Operand input_again() const;
  [[nodiscard]] GemmSpec input_gradient_spec(const Tensor& residual = {}) const {
    return {.dtype = call_.dtype(), .residual = residual, .fast_accumulation = recipe_.fast_dgrad};
  }
  // dx + residual.
  Tensor input_gradient(const Operand& dy, const Tensor& residual = {});
  void parameter_gradients(const Operand& dy, const Operand& x);
  LazyMatrix column_backward(const Operand& dy);

  Recipe recipe_;
  TensorParallel parallel_{call_, name_};
  Weight weight_;
  Lora lora_;
  std::vector<Tensor> biases_;
  Tensor scaling_;
  RoundingSite rounding_;
  LazyMatrix x_;
  Operand own_input_;        // this rank's tokens
  Quantization whole_cast_;  // repeats the cast of all ranks' tokens
};

}  // namespace octavo
