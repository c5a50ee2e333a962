#include "ops/attention.h"

#include <algorithm>
#include <cmath>

#include "runtime/error.h"

namespace octavo {
namespace {

HeadStrides strides_of(const Tensor& heads) { return {heads.strides[0], heads.strides[1], heads.strides[2]}; }

// A bound that hides no key is dropped, which lets more calls take cuDNN's plain kernels.
Band band_of(const AttentionSpec& spec, int64_t queries, int64_t keys) {
  Band band{.shift = spec.bottom_right ? keys - queries : 0};
  if (spec.left >= 0 && queries - 1 + band.shift - spec.left > 0) band.left = spec.left;
  if (spec.right >= 0 && band.shift + spec.right < keys - 1) band.right = spec.right;
  return band;
}

// What is known without asking cuDNN: cases it lacks, and cases it accepts but gets wrong.
std::string cudnn_refusal(const Target& target, const AttentionProblem& problem, bool aligned) {
  if (target.capability < 80) return "cuDNN's attention needs compute capability 8.0";
  if (problem.dtype == DType::kFloat32) return "cuDNN's attention needs float16 or bfloat16";
  if (problem.batch == 0 || problem.queries == 0 || problem.keys == 0) return "the input is empty";
  if (problem.qk_size % 8 != 0 || problem.v_size % 8 != 0 || std::max(problem.qk_size, problem.v_size) > 256) {
    return "cuDNN needs head sizes that are multiples of 8, up to 256";
  }
  if (!aligned) return "cuDNN needs heads that do not overlap and start at multiples of 16 bytes";
  if (problem.band.last_key(0) < 0 || problem.band.first_key(problem.queries - 1) >= problem.keys) {
    return "some queries see no key";
  }
  if (!(problem.scale > 0)) return "cuDNN needs a positive softmax scale";
  if (problem.dropout >= 1) return "cuDNN needs a dropout rate below 1";
  return "";
}

std::string cudnn_backward_refusal(const AttentionProblem& problem, bool deterministic) {
  if (deterministic) return "cuDNN's deterministic backward pass needs memory quadratic in the sequence";
  const bool unequal_and_wide = problem.qk_size != problem.v_size && std::max(problem.qk_size, problem.v_size) > 128;
  if (unequal_and_wide && !(problem.qk_size == 192 && problem.v_size == 128)) {
    return "cuDNN's backward pass needs equal head sizes above 128, or 192 and 128";
  }
  return "";
}

}  // namespace

Attention::Attention(Builder& builder, const AttentionSpec& spec, Heads inputs, Tensor output, Heads gradients)
    : builder_(builder),
      inputs_(std::move(inputs)),
      gradients_(std::move(gradients)),
      output_(std::move(output)),
      dropout_(spec.dropout) {
  const Shape& q = inputs_.q.shape;
  const Shape& v = inputs_.v.shape;
  problem_ = {.dtype = inputs_.q.dtype,
              .batch = q[0],
              .queries = q[1],
              .keys = v[1],
              .heads = q[2],
              .groups = v[2],
              .qk_size = q[3],
              .v_size = v[3],
              .scale = spec.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(q[3])))),
              .dropout = static_cast<float>(dropout_.rate),
              .band = band_of(spec, q[1], v[1]),
              .q = strides_of(inputs_.q),
              .k = strides_of(inputs_.k),
              .v = strides_of(inputs_.v),
              .o = strides_of(output_),
              .dq = strides_of(gradients_.q),
              .dk = strides_of(gradients_.k),
              .dv = strides_of(gradients_.v)};
  lse_ = builder.temporary(DType::kFloat32, {problem_.batch, problem_.heads, problem_.queries});
  if (builder.target().is_cuda()) choose(spec);
}

void Attention::choose(const AttentionSpec& spec) {
  const Target& target = builder_.target();
  const std::array tensors{&inputs_.q, &inputs_.k, &inputs_.v, &output_, &gradients_.q, &gradients_.k, &gradients_.v};
  const bool aligned = std::ranges::all_of(tensors, [](const Tensor* tensor) {
    return tensor->has_aligned_rows() && std::ranges::count(tensor->strides, 0) == 0;
  });
  auto& [forward, backward] = choices_;
  forward.refusal = cudnn_refusal(target, problem_, aligned);
  backward.refusal = forward.refusal.empty() ? cudnn_backward_refusal(problem_, spec.deterministic) : forward.refusal;
  if constexpr (kWithCuda) {
    if (forward.refusal.empty()) forward = choose_cudnn_attention(target, problem_, OCTAVO_FORWARD);
    // With dropout, a pass that is recomputed with gradients must choose as it did without them.
    if (backward.refusal.empty() && (spec.differentiable || dropout_)) {
      backward = choose_cudnn_attention(target, problem_, OCTAVO_BACKWARD);
    }
  }
  if (dropout_ && !forward.attention) backward = forward;
  if (dropout_ && !backward.attention) forward = backward;
}

template <class Args>
void Attention::record(Kernel<Args>& kernel, octavo_pass pass, int64_t own_workspace_bytes) {
  const CudnnChoice& choice = choices_.at(pass);
  kernel->problem = problem_;
  kernel->cudnn = choice.attention;
  kernel.read(kernel->q, inputs_.q);
  kernel.read(kernel->k, inputs_.k);
  kernel.read(kernel->v, inputs_.v);
  const int64_t bytes = choice.attention ? choice.workspace_bytes : own_workspace_bytes;
  kernel.update(kernel->workspace, builder_.temporary(DType::kUInt8, {bytes}));
  dropout_.bind(kernel);
  kernel.record(builder_, pass == OCTAVO_FORWARD ? "attention" : "attention_backward",
                choice.attention ? "cudnn" : "octavo", choice.refusal);
}

void Attention::forward() {
  Kernel<AttentionArgs> kernel;
  kernel.write(kernel->o, output_);
  kernel.write(kernel->lse, lse_);
  record(kernel, OCTAVO_FORWARD, 0);
}

void Attention::backward(const Tensor& output_gradient) {
  Kernel<AttentionBackwardArgs> kernel;
  kernel.read(kernel->o, output_);
  kernel.read(kernel->d_o, output_gradient);
  kernel.read(kernel->lse, lse_);
  kernel.write(kernel->dq, gradients_.q);
  kernel.write(kernel->dk, gradients_.k);
  kernel.write(kernel->dv, gradients_.v);
  record(kernel, OCTAVO_BACKWARD, lse_.elements() * size_of(lse_.dtype));
}

}  // namespace octavo
