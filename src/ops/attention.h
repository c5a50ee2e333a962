// Grouped-query attention: cuDNN where it can, Octavo's tiled kernel otherwise.
#pragma once

#include <array>
#include <optional>

#include "kernels/attention.h"
#include "ops/dropout.h"

namespace octavo {

struct AttentionSpec {
  std::optional<float> scale;  // by default 1 / sqrt(query size)
  int64_t left = -1, right = -1;  // the window around the diagonal; -1 is unbounded, and causal is right = 0
  bool bottom_right = false;      // the diagonal ends at the last key instead of starting at the first
  DropoutSite dropout;
  bool deterministic = false;
  bool differentiable = true;  // false spares the planning of cuDNN's backward pass
};

// Each is [batch, sequence, heads, size] with a dense last axis.
struct Heads {
  Tensor q, k, v;
};

// Both passes are chosen together, since they must draw the same dropout mask.
class Attention {
 public:
  Attention(Builder& builder, const AttentionSpec& spec, Heads inputs, Tensor output, Heads gradients);

  void forward();
  // `output_gradient` has the strides of the output.
  void backward(const Tensor& output_gradient);

 private:
  void choose(const AttentionSpec& spec);
  template <class Args>
  void record(Kernel<Args>& kernel, octavo_pass pass, int64_t own_workspace_bytes);

  Builder& builder_;
  Heads inputs_, gradients_;
  Tensor output_, lse_;
  DropoutSite dropout_;
  AttentionProblem problem_{};
  std::array<CudnnChoice, 2> choices_;
};

}  // namespace octavo
