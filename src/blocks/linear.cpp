#include "blocks/linear.h"

#include "ops/copy.h"
#include "ops/gemm.h"

namespace octavo {
namespace {

int64_t count_rows(const std::vector<Tensor>& parts) {
  int64_t rows = 0;
  for (const Tensor& part : parts) rows += part.shape[0];
  return rows;
}

// A parameter's own dtype, so that FP32 master weights are neither read nor written through a rounded copy.
DType widest_dtype(const std::vector<Tensor>& parts) {
  for (const Tensor& part : parts) {
    if (part.dtype != parts[0].dtype) return DType::kFloat32;
  }
  return parts[0].dtype;
}

}  // namespace

Linear::Linear(Call& call, std::string name, int64_t in_features)
    : call_(call),
      builder_(call.builder()),
      name_(std::move(name)),
      recipe_(call.options(), name_),
      weights_(call.parts(within(name_, "weight"), {in_features})),
      biases_(call.parts(within(name_, "bias"), {})),
      out_features_(count_rows(weights_)) {
  require(!weights_.empty(), "input ", within(name_, "weight"), " is required");
  require(biases_.empty() || count_rows(biases_) == out_features_, within(name_, "bias"), " must have ", out_features_,
          " elements, got ", count_rows(biases_));
  if (recipe_.quantizes()) scaling_ = call.state(within(name_, "scaling"), DType::kFloat32, {2, kSlots});
  if (recipe_.rounds_stochastically()) rounding_ = call.rounding();
}

void Linear::expect_out_features(int64_t expected) const {
  require(out_features_ == expected, within(name_, "weight"), " must have ", expected, " rows, got ", out_features_);
}

Operand Linear::load_weight(const Quantization& quantization) {
  const Builder::Scope scope(builder_, "weight");
  const DType dtype = recipe_.quantizes() ? widest_dtype(weights_) : call_.dtype();
  return produce(builder_, Source::of(concatenate(builder_, weights_, dtype)), quantization);
}

Tensor Linear::forward(const Operand& x, const Tensor& residual, const DropoutSite& dropout) {
  const Builder::Scope scope(builder_, name_);
  dropout_ = dropout;
  weight_ = load_weight(quantization(Slot::kWeight));
  const GemmSpec spec{.dtype = call_.dtype(),
                      .bias = biases_.empty() ? Tensor{} : concatenate(builder_, biases_, call_.dtype()),
                      .residual = dropout ? Tensor{} : residual,
                      .fast_accumulation = recipe_.fast_fprop};
  const Tensor y = gemm(builder_, "fprop", over_columns(x), over_columns(weight_), spec);
  return dropout ? produce(builder_, Source::combination(y, {}, dropout, residual)).plain : y;
}

Operand Linear::output_gradient(const Tensor& gradient) {
  const Builder::Scope scope(builder_, within(name_, "gradient"));
  return produce(builder_, Source::combination(gradient, {}, dropout_, {}), quantization(Slot::kGradient));
}

Tensor Linear::input_gradient(const Operand& dy, const Tensor& residual) {
  const Builder::Scope scope(builder_, name_);
  const Operand weight = recipe_.quantizes() ? load_weight(weight_.again()) : weight_;
  return gemm(builder_, "dgrad", over_columns(dy), recipe_.backward_factor(builder_, weight, call_.dtype()),
              {.dtype = call_.dtype(), .residual = residual, .fast_accumulation = recipe_.fast_dgrad});
}

void Linear::parameter_gradients(const Operand& dy, const Operand& x) {
  const Builder::Scope scope(builder_, name_);
  GemmSpec spec{.dtype = widest_dtype(weights_), .fast_accumulation = recipe_.fast_wgrad};
  std::vector<Tensor> receivers = weights_;
  if (const std::string name = within(name_, "main_grad"); call_.has(name)) {
    const Tensor main_grad = call_.floats(name);
    const Shape shape{out_features_, x.columns};
    require(main_grad.shape == shape && main_grad.is_dense(), name, " must be contiguous and of shape ", shape,
            ", got ", main_grad.shape, " with strides ", main_grad.strides);
    spec.dtype = main_grad.dtype;
    if (!call_.options().flag(within(name_, "overwrite_main_grad"))) spec.residual = main_grad;
    receivers = {main_grad};
  }
  const Factor input = recipe_.backward_factor(builder_, x, call_.dtype());
  call_.gradient(receivers, gemm(builder_, "wgrad", over_rows(dy), input, spec));
  if (!biases_.empty()) call_.gradient(biases_, sum_rows(builder_, dy.tile_sums, widest_dtype(biases_)));
}

}  // namespace octavo
