// What an implementation of attention is given and must do. A new one is an entry of attention_ranking().
//
// It computes the tokens of the sequences that it is handed. Padding, sinks, the bias's gradient and the decoding of
// FP8 inputs are done around it, and so are a mask and huge scores if it takes none.
#pragma once

#include <memory>
#include <span>

#include "contracts/attention.h"
#include "ops/attention/fp8.h"
#include "ops/attention/spec.h"
#include "ops/ranking.h"

namespace octavo {

// All that a refusal may depend on. It is plain data, so a test can ask about any GPU, and no call's choice depends on
// the calls before it.
struct AttentionFacts {
  int capability = 0;     // 0 for the CPU
  int cudnn_version = 0;  // 91801 for 9.18.1; 0 where cuDNN could not take the heads anyway
  AttentionProblem problem{};
  bool aligned = true;       // no heads overlap, and all start at multiples of 16 bytes
  bool same_lengths = true;  // of queries and keys
  bool masked = false;
  bool mask_per_key = false;
  bool bias_before_scale = false;
  bool whole_bias = false;  // it is dense, with a value for each query and key
  bool max_logits = false;
  bool deterministic = false;
  bool fp8 = false;
  bool varying_lengths = false;
};

struct AttentionOperands {
  AttentionSpec spec;
  // The sequences to compute. They are the spec's, or some of them, with fewer keys if `trims_keys`.
  Sequences queries, keys;
  bool trims_keys = false;
  Heads inputs, gradients;
  std::vector<QuantizedHeads> quantized;  // q, k and v before they were decoded, or none
  Tensor output, output_gradient;         // with the same strides
  Tensor lse, maxima, deltas;             // FP32 [lines, positions, heads, 1]; `maxima` may be absent
  Tensor corrections;                     // likewise, of the lse, where there is a bias

  [[nodiscard]] AttentionProblem problem() const;

  template <class Args>
  void bind(Kernel<Args>& kernel) const {
    kernel->problem = problem();
    kernel.read(kernel->query_spans, queries.spans);
    kernel.read(kernel->key_spans, keys.spans);
    spec.mask.bind(kernel, kernel->mask);
    bind_scores(kernel);
  }

  // All of bind() but the sequences and the mask.
  template <class Args>
  void bind_scores(Kernel<Args>& kernel) const {
    kernel.read(kernel->q, inputs.q);
    kernel.read(kernel->k, inputs.k);
    kernel.read(kernel->v, inputs.v);
    kernel.read(kernel->bias, spec.bias);
    kernel.read(kernel->slopes, spec.slopes);
    spec.dropout.bind(kernel);
  }
};

// The queries' gradient before it is scaled and rounded, as contracts/attention_gradient.h says.
struct DqSums {
  Tensor sums, turns;
  Sequences queries, keys;
  int tile_queries;
  float scale;
};

// How `explain` shows the main step of a pass.
struct StepLabel {
  std::string name, implementation, refusal;
};

// Records one attention. The two passes may go to different implementations, unless there is dropout.
class AttentionRecorder {
 public:
  AttentionRecorder() = default;
  AttentionRecorder(const AttentionRecorder&) = delete;
  AttentionRecorder& operator=(const AttentionRecorder&) = delete;
  virtual ~AttentionRecorder() = default;

  // Asks a library, which may still refuse. It records nothing.
  virtual std::optional<Refusal> prepare(const AttentionOperands& /*operands*/, octavo_pass /*pass*/) { return {}; }
  // Whether its forward pass rounds the probabilities or the output to fewer bits than the output's dtype has.
  [[nodiscard]] virtual bool is_coarse() const { return false; }
  // Whether it is right in rows that a bias makes huge at every key. Its forward pass then writes `corrections`.
  [[nodiscard]] virtual bool takes_huge_scores() const { return false; }
  virtual void record(const AttentionOperands& operands, octavo_pass pass, const StepLabel& label) = 0;
  // What its backward pass has left in place of dq, which it may if the spec `takes_dq_sums`.
  [[nodiscard]] virtual std::optional<DqSums> dq_sums() const { return {}; }
};

struct AttentionImplementation {
  const char* name;
  bool takes_mask;
  std::optional<Refusal> (*refusal)(const AttentionFacts& facts, octavo_pass pass);
  std::unique_ptr<AttentionRecorder> (*recorder)(Builder& builder, const AttentionFacts& facts);
};

// Best first. The last takes everything.
std::span<const AttentionImplementation> attention_ranking();

}  // namespace octavo
