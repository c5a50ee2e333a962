// Elementwise ops: quantize, bias, dropout, residual and the activations, each with plain or quantized output.
#pragma once

#include <utility>
#include <vector>

#include "contracts/produce.h"
#include "contracts/row_cast.h"
#include "ops/dropout.h"
#include "ops/quantize/quantization.h"

namespace octavo {

// The tensors of contracts/attention_gradient.h.
struct AttentionGradient {
  AttentionGradientShape shape;
  Tensor dq_sums, turns, places, query_angles, key_angles;

  template <class Args>
  void bind(Kernel<Args>& kernel, AttentionGradientSource& source) const {
    static_cast<AttentionGradientShape&>(source) = shape;
    kernel.read(source.dq_sums, dq_sums);
    kernel.read(source.turns, turns);
    kernel.read(source.places, places);
    kernel.read(source.query_angles, query_angles);
    kernel.read(source.key_angles, key_angles);
  }
};

// A matrix that is not computed yet. Matrices are 2-D with dense rows, and share one dtype.
struct Source {
  Producer producer = Producer::kCopy;
  Tensor x, other, gamma, bias, mean, rstd;
  float gamma_offset = 0;
  Activation activation;
  DropoutSite dropout;
  Tensor plain;                // the result, if it exists already
  Tensor measured;             // its amax, if an earlier kernel takes it
  Tensor codes, block_scales;  // its row-wise copy, if an earlier kernel writes that as RowCast says
  std::vector<Tensor> later;   // for a copy: the rows after those of x
  AttentionGradient attention{};

  static Source of(const Tensor& x);
  // Row ranges as one matrix of `dtype`. Where it can, the kernel reads them where they lie.
  static Source joined(Builder& builder, const std::vector<Tensor>& parts, DType dtype);
  // residual + dropout(x + bias); all but x may be absent.
  static Source combination(const Tensor& x, const Tensor& bias, const DropoutSite& dropout, const Tensor& residual);
  static Source activated(const Tensor& x, const Activation& activation);

  // Gives a kernel that computes these values anyway as much of their cast as it can do.
  template <class Args>
  void cast_early(Builder& builder, Kernel<Args>& kernel, const Quantization& quantization) {
    RowCast& cast = kernel->cast;
    prepare_early_cast(builder, cast, quantization);
    kernel.offer(cast.amax, measured);
    kernel.offer(cast.codes, codes);
    kernel.offer(cast.block_scales, block_scales);
    if (codes) kernel.read(cast.known, quantization.scale);
  }
  void prepare_early_cast(Builder& builder, RowCast& cast, const Quantization& quantization);

  [[nodiscard]] int64_t columns() const { return x.shape[1] / (activation.gated ? 2 : 1); }

  template <class Args>
  void bind(Kernel<Args>& kernel) const {
    SourceArgs& args = *kernel;
    args.producer = producer;
    args.dtype = x.dtype;
    args.rows = x.shape[0];
    for (size_t index = 0; index < later.size(); ++index) {
      args.later[index].first_row = std::exchange(args.rows, args.rows + later[index].shape[0]);
      kernel.read(args.later[index].x, later[index]);
    }
    args.columns = columns();
    args.x_stride = x.strides[0];
    args.other_stride = other ? other.strides[0] : 0;
    args.gamma_offset = gamma_offset;
    args.activation = activation;
    kernel.read(args.x, x);
    kernel.read(args.other, other);
    kernel.read(args.gamma, gamma);
    kernel.read(args.bias, bias);
    kernel.read(args.mean, mean);
    kernel.read(args.rstd, rstd);
    dropout.bind(kernel);
    attention.bind(kernel, args.attention);
  }
};

// The name of its step.
const char* name_of(Producer producer);

Operand produce(Builder& builder, const Source& source, const Quantization& quantization = {});

// The gradient of f(x) by x, and f(x) once more from the same read of x. `value` must repeat an earlier cast.
std::pair<Operand, Operand> activation_backward(Builder& builder, const Tensor& dy, const Tensor& x,
                                                const Activation& activation, const Quantization& gradient = {},
                                                const Quantization& value = {});

}  // namespace octavo
