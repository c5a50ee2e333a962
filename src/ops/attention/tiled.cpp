#include "ops/attention/tiled.h"

namespace octavo {
namespace {

class TiledRecorder : public AttentionRecorder {
 public:
  explicit TiledRecorder(Builder& builder) : builder_(builder) {}

  [[nodiscard]] bool takes_huge_scores() const override { return true; }

  void record(const AttentionOperands& operands, octavo_pass pass, const StepLabel& label) override {
    if (pass == OCTAVO_FORWARD) {
      forward(operands, label);
    } else {
      backward(operands, label);
    }
  }

 private:
  void forward(const AttentionOperands& operands, const StepLabel& label) {
    Kernel<AttentionArgs> kernel;
    operands.bind(kernel);
    kernel.write(kernel->o, operands.output);
    kernel.write(kernel->lse, operands.lse);
    kernel.write(kernel->maxima, operands.maxima);
    kernel.write(kernel->corrections, operands.corrections);
    kernel.record(builder_, label.name, label.implementation, label.refusal);
  }

  void backward(const AttentionOperands& operands, const StepLabel& label) {
    Kernel<AttentionBackwardArgs> kernel;
    operands.bind(kernel);
    kernel.read(kernel->d_o, operands.output_gradient);
    kernel.read(kernel->lse, operands.lse);
    kernel.read(kernel->deltas, operands.deltas);
    kernel.write(kernel->dq, operands.gradients.q);
    kernel.write(kernel->dk, operands.gradients.k);
    kernel.write(kernel->dv, operands.gradients.v);
    kernel.record(builder_, label.name, label.implementation, label.refusal);
  }

  Builder& builder_;
};

}  // namespace

void record_tiled_bias_gradient(Builder& builder, const AttentionOperands& operands, const ScoreStrides& strides,
                                const Tensor& result) {
  Kernel<BiasGradientArgs> kernel;
  operands.bind(kernel);
  kernel->bias_batch = operands.spec.bias.shape[0];
  kernel->bias_heads = operands.spec.bias.shape[1];
  kernel->strides = strides;
  kernel.read(kernel->d_o, operands.output_gradient);
  kernel.read(kernel->lse, operands.lse);
  kernel.read(kernel->deltas, operands.deltas);
  kernel.write(kernel->d_bias, result);
  kernel.record(builder, "attention_bias_gradient");
}

std::unique_ptr<AttentionRecorder> tiled_recorder(Builder& builder, const AttentionFacts& /*facts*/) {
  return std::make_unique<TiledRecorder>(builder);
}

}  // namespace octavo
