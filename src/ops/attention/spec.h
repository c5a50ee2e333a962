// Grouped-query attention: cuDNN where it can, Octavo's tiled kernel otherwise.
#pragma once

#include <array>
#include <optional>

#include "kernels/attention.h"
#include "ops/attention_fp8.h"
#include "ops/sequences.h"

namespace octavo {

struct AttentionSpec {
  Sequences queries, keys;        // both have spans, or neither
  std::optional<float> scale;     // by default 1 / sqrt(query size)
  float product_scale = 1;        // a further factor on q * k^T alone
  int64_t left = -1, right = -1;  // the window around the diagonal; -1 is unbounded, and causal is right = 0
  bool bottom_right = false;      // the diagonal ends at the last key instead of starting at the first
  Tensor hidden, bias;            // [batch, heads, queries, keys], where any size may be 1; or absent
  bool bias_before_scale = false;
  bool alibi = false;
  Tensor slopes;  // dense FP32 [heads] or [batch, heads]; absent for the default
  bool sink = false;
  Tensor sinks;  // dense FP32 [heads]; absent for zeros
  bool max_logits = false;
  DropoutSite dropout;
  bool second_stream = false;  // another attention of this plan draws from the same seed
  bool deterministic = false;
  bool fp8 = false;  // q, k and v are cast to E4M3, and kept so; the backward pass works on their decoded values
  bool varying_lengths = false;  // later calls will have other lengths, which should not each build a cuDNN graph
  bool differentiable = true;    // false spares the planning of cuDNN's backward pass

  [[nodiscard]] bool has_same_lengths() const { return queries.spans.buffer == keys.spans.buffer; }
};

// Each is [lines, positions, heads, size] with a dense last axis.
struct Heads {
  Tensor q, k, v;
};

// Both passes are chosen together, since they must draw the same dropout mask.
class Attention {
 public:
  // In FP32; absent where the spec has no such input.
  struct Gradients {
    Tensor bias, sinks;
  };

  Attention(Builder& builder, AttentionSpec spec, Heads inputs, Tensor output, Heads gradients);

  // Returns each head's largest score in FP32, if the spec asks for it.
  Tensor forward();
  // `output_gradient` has the strides of the output.
  Gradients backward(Tensor output_gradient);
  // FP32 [lines, positions, heads, 1]: what forward() writes and backward() reads, besides the output.
  [[nodiscard]] const Tensor& lse() const { return lse_; }

 private:
  Tensor per_row();
  void describe(bool as_packed);
  void choose();
  // Lays the lines out as packed sequences, unless that would cost a pass its cuDNN kernel.
  bool try_as_packed();
  void quantize_inputs();
  void decode_inputs();
  // The forward pass's problem, with codes for q, k, v and the output.
  AttentionProblem problem_of_codes();
  void forward_on_codes();
  template <class Args>
  void bind_inputs(Kernel<Args>& kernel);
  template <class Args>
  void record(Kernel<Args>& kernel, octavo_pass pass);
  // Fills the padding of queries or of keys in tensors of heads, each with its value.
  void fill_padding(bool of_keys, std::initializer_list<std::pair<Tensor, float>> parts);
  void add_sinks();
  Tensor per_head(const char* name, const Tensor& values, const Tensor& sinks);
  Tensor bias_gradient(const Tensor& output_gradient, const Tensor& deltas);

  Builder& builder_;
  AttentionSpec spec_;
  Heads inputs_, gradients_;
  Tensor output_, lse_;
  std::vector<QuantizedHeads> quantized_;  // q, k and v, or none
  Tensor output_codes_;
  // Where the output and the gradients belong, if the kernels write them in another layout first.
  Tensor output_destination_;
  Heads destinations_;
  AttentionProblem problem_{};
  std::array<CudnnChoice, 2> choices_;
};

}  // namespace octavo
