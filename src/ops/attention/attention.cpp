#include "ops/attention/attention.h"

#include <algorithm>

#include "contracts/attention_rows.h"
#include "contracts/cudnn_attention.h"
#include "ops/attention/cudnn.h"
#include "ops/attention/hopper.h"
#include "ops/attention/rows.h"
#include "ops/attention/tiled.h"
#include "ops/copy.h"

namespace octavo {
namespace {

AttentionFacts facts_of(const Target& target, const AttentionOperands& operands) {
  const AttentionSpec& spec = operands.spec;
  const Heads &inputs = operands.inputs, &gradients = operands.gradients;
  const std::array tensors{&inputs.q, &inputs.k, &inputs.v, &operands.output, &gradients.q, &gradients.k, &gradients.v};
  AttentionFacts facts{
      .capability = target.capability,
      .problem = operands.problem(),
      .aligned = std::ranges::all_of(tensors, [](const Tensor* tensor) { return is_aligned(*tensor); }),
      .same_lengths = spec.has_same_lengths(),
      .masked = static_cast<bool>(spec.mask.hidden),
      .mask_per_key = spec.mask.layout().is_per_key(),
      .bias_before_scale = spec.bias_before_scale,
      .whole_bias = spec.bias && spec.bias.is_dense() && spec.bias.shape[2] == spec.queries.length &&
                    spec.bias.shape[3] == spec.keys.length,
      .max_logits = spec.max_logits,
      .deterministic = spec.deterministic,
      .fp8 = spec.fp8,
      .varying_lengths = spec.varying_lengths};
  if constexpr (kWithCuda) {
    if (needs_cudnn_version(facts)) facts.cudnn_version = cudnn_version();
  }
  return facts;
}

// Whether fewer keys would leave each query its first one, and the diagonal where it is.
bool may_trim_keys(const AttentionFacts& facts) {
  const AttentionProblem& problem = facts.problem;
  const bool starts_at_first_key =
      problem.band.left == Band::kUnbounded && (!problem.band.is_bounded() || problem.band.shift == 0);
  return facts.mask_per_key && starts_at_first_key && !problem.is_packed() && !problem.biased && problem.queries > 1;
}

}  // namespace

Attention::Attention(Builder& builder, AttentionSpec spec, Heads inputs, Tensor output, Heads gradients)
    : builder_(builder), given_queries_(inputs.q.buffer) {
  operands_.queries = spec.queries;
  operands_.keys = spec.keys;
  operands_.spec = std::move(spec);
  operands_.inputs = std::move(inputs);
  operands_.gradients = std::move(gradients);
  operands_.output = std::move(output);
  operands_.lse = per_row();
  zero_padding();
  if (operands_.spec.fp8) {
    const auto& [q, k, v] = operands_.inputs;
    operands_.quantized = {{builder_, "q", q}, {builder_, "k", k}, {builder_, "v", v}};
    decode_inputs();
  }
  facts_ = facts_of(builder.target(), operands_);
  if (facts_.masked) split_by_mask();
  choose_implementations();
}

// [lines, positions, heads, 1], laid out as the libraries want their statistics.
Tensor Attention::per_row() {
  const Shape& q = operands_.inputs.q.shape;
  if (operands_.spec.queries.packed) return builder_.temporary(DType::kFloat32, {q[0], q[1], q[2], 1});
  return builder_.temporary(DType::kFloat32, {q[0], q[2], q[1], 1}).swap_axes(1, 2);
}

// Padding would count towards an FP8 scale, and every implementation multiplies the values that a mask hides.
void Attention::zero_padding() {
  AttentionSpec& spec = operands_.spec;
  const bool scales_padding = spec.fp8 && spec.queries.spans && !spec.zeroed_padding;
  if (!scales_padding && !spec.mask.layout().is_per_key()) return;
  const Heads from = operands_.inputs, to = laid_out_like(builder_, operands_.gradients);
  copy_heads(
      builder_,
      {{from.q, to.q, spec.queries}, {from.k, to.k, spec.keys, spec.mask}, {from.v, to.v, spec.keys, spec.mask}});
  operands_.inputs = to;
  spec.zeroed_padding = true;
}

void Attention::decode_inputs() {
  const std::vector<QuantizedHeads>& quantized = operands_.quantized;
  operands_.inputs = {quantized[0].decode(builder_), quantized[1].decode(builder_), quantized[2].decode(builder_)};
}

// A score's gradient is p * (d_o * v^T - delta), which sums to zero over a row only if delta = d_o * o comes from the
// same probabilities. What is left over pushes dq along the keys' mean, and grows with the values' mean.
void Attention::recompute_output() {
  const Builder::Scope scope(builder_, "recomputed");
  AttentionSpec spec = operands_.spec;
  spec.fp8 = spec.differentiable = false;
  operands_.output = laid_out_like(builder_, operands_.output);
  Attention precise(builder_, spec, operands_.inputs, operands_.output, operands_.gradients);
  precise.forward();
  operands_.lse = precise.lse();
}

// The step is dropped if both passes take the mask.
void Attention::split_by_mask() {
  const AttentionMask& mask = operands_.spec.mask;
  trims_keys_ = may_trim_keys(facts_);
  Kernel<SplitByMaskArgs> kernel;
  kernel->problem = facts_.problem;
  kernel->mask = mask.layout();
  kernel->mask_heads = mask.hidden.shape[1];
  kernel->trims_keys = trims_keys_;
  kernel.read(kernel->query_spans, operands_.queries.spans);
  kernel.read(kernel->key_spans, operands_.keys.spans);
  kernel.read(kernel->mask.summaries, mask.summaries);
  auto new_spans = [&](Span*& pointer) {
    Tensor spans = builder_.temporary(DType::kInt32, {operands_.queries.batch, 2});
    kernel.write(pointer, spans);
    return spans;
  };
  plain_queries_ = new_spans(kernel->plain_queries);
  plain_keys_ = new_spans(kernel->plain_keys);
  masked_queries_ = new_spans(kernel->masked_queries);
  masked_keys_ = new_spans(kernel->masked_keys);
  kernel.record(builder_, "split_by_mask");
}

AttentionOperands Attention::unmasked_part() const {
  AttentionOperands part = operands_;
  if (!facts_.masked) return part;
  part.queries.spans = plain_queries_;
  part.keys.spans = plain_keys_;
  part.trims_keys = trims_keys_;
  return part;
}

AttentionOperands Attention::masked_part() const {
  AttentionOperands part = operands_;
  part.queries.spans = masked_queries_;
  part.keys.spans = masked_keys_;
  return part;
}

std::optional<Refusal> Attention::Candidate::refusal(const AttentionFacts& facts, const AttentionOperands& operands,
                                                     const std::vector<octavo_pass>& passes) const {
  for (const octavo_pass pass : passes) {
    if (std::optional<Refusal> found = implementation->refusal(facts, pass)) return found;
  }
  for (const octavo_pass pass : passes) {
    if (std::optional<Refusal> found = recorder->prepare(operands, pass)) return found;
  }
  return {};
}

void Attention::choose_implementations() {
  std::vector<Candidate> candidates;
  for (const AttentionImplementation& each : attention_ranking()) {
    candidates.push_back({&each, each.recorder(builder_, facts_)});
  }
  auto best_for = [&](const std::vector<octavo_pass>& passes) {
    const auto choice = choose(candidates, facts_, unmasked_part(), passes);
    return Chosen{*choice.implementation, choice.refusal};
  };
  // Both passes must draw one dropout mask, and so must a pass that ran without gradients and is recomputed with them.
  if (operands_.spec.dropout) {
    chosen_.fill(best_for({OCTAVO_FORWARD, OCTAVO_BACKWARD}));
    return;
  }
  chosen_[OCTAVO_FORWARD] = best_for({OCTAVO_FORWARD});
  chosen_[OCTAVO_BACKWARD] = operands_.spec.differentiable ? best_for({OCTAVO_BACKWARD}) : Chosen{candidates.back()};
}

void Attention::record(octavo_pass pass) {
  const Chosen& chosen = chosen_.at(pass);
  const StepLabel label{pass == OCTAVO_FORWARD ? "attention" : "attention_backward", chosen.implementation->name,
                        chosen.reasons};
  if (!facts_.masked || chosen.implementation->takes_mask) return chosen.recorder->record(operands_, pass, label);
  const AttentionOperands unmasked = unmasked_part();
  chosen.recorder->record(unmasked, pass, label);
  if (pass == OCTAVO_BACKWARD && trims_keys_) {
    fill_padding(builder_, unmasked.keys, unmasked.queries, {{unmasked.gradients.k, 0}, {unmasked.gradients.v, 0}});
  }
  tiled_recorder(builder_, facts_)->record(masked_part(), pass, {"masked_" + label.name, kTiledAttention.name});
}

void Attention::find_huge_scores() {
  Kernel<FindHugeScoresArgs> kernel;
  kernel->problem = facts_.problem;
  huge_queries_ = builder_.temporary(DType::kInt32, {operands_.queries.batch, 2});
  huge_keys_ = builder_.temporary(DType::kInt32, {operands_.queries.batch, 2});
  kernel.read(kernel->lse, operands_.lse);
  kernel.write(kernel->corrections, operands_.corrections);
  kernel.write(kernel->queries, huge_queries_);
  kernel.write(kernel->keys, huge_keys_);
  kernel.record(builder_, "find_huge_scores");
}

// The tiled kernel overwrites all that the pass has given for those sequences.
void Attention::redo_huge_scores(octavo_pass pass) {
  AttentionOperands part = operands_;
  part.queries.spans = huge_queries_;
  part.keys.spans = huge_keys_;
  const char* name = pass == OCTAVO_FORWARD ? "huge_attention" : "huge_attention_backward";
  tiled_recorder(builder_, facts_)->record(part, pass, {name, kTiledAttention.name});
}

void Attention::add_sinks() {
  Kernel<SinkArgs> kernel;
  kernel->problem = facts_.problem;
  kernel.read(kernel->sinks, operands_.spec.sinks);
  kernel.read(kernel->lse, operands_.lse);
  operands_.lse = per_row();
  kernel.write(kernel->joint_lse, operands_.lse);
  kernel.write(kernel->o, operands_.output);
  kernel.record(builder_, "sink");
}

Tensor Attention::per_head(const char* name, const Tensor& values, const Tensor& sinks) {
  Tensor results = builder_.temporary(DType::kFloat32, {facts_.problem.heads});
  Kernel<PerHeadArgs> kernel;
  kernel->problem = facts_.problem;
  kernel.read(kernel->values, values);
  kernel.read(kernel->sinks, sinks);
  if (sinks) kernel.read(kernel->lse, operands_.lse);
  kernel.write(kernel->results, results);
  kernel.record(builder_, name);
  return results;
}

Tensor Attention::forward() {
  const AttentionSpec& spec = operands_.spec;
  if (spec.max_logits) operands_.maxima = per_row();
  if (spec.bias && spec.differentiable) operands_.corrections = per_row();
  record(OCTAVO_FORWARD);
  const auto takes_huge_scores = [](const Chosen& chosen) { return chosen.recorder->takes_huge_scores(); };
  if (spec.bias && !std::ranges::all_of(chosen_, takes_huge_scores)) {
    find_huge_scores();
    redo_huge_scores(OCTAVO_FORWARD);
  }
  fill_padding(builder_, spec.queries, spec.keys,
               {{operands_.output, 0}, {operands_.lse, kPaddingLse}, {operands_.maxima, -kInfinity}});
  if (spec.sink) add_sinks();
  mark_refused_mask(builder_, spec.mask, operands_.output);
  return spec.max_logits ? per_head("max_logits", operands_.maxima, {}) : Tensor{};
}

// The kernel writes every query and key. Axes of those that the bias broadcasts come first, and are then summed.
Tensor Attention::bias_gradient() {
  const Shape& shape = operands_.spec.bias.shape;
  const Shape dense = dense_strides(shape);
  const int64_t size = count_elements(shape);
  const int64_t query_copies = shape[2] == 1 ? facts_.problem.queries : 1;
  const int64_t key_copies = shape[3] == 1 ? facts_.problem.keys : 1;
  const int64_t copies = count_elements({query_copies, key_copies});
  const ScoreStrides strides{dense[0], dense[1], shape[2] == 1 ? key_copies * size : dense[2],
                             shape[3] == 1 ? size : 1};
  const bool on_hopper = !hopper_refusal(facts_, OCTAVO_BACKWARD);
  const DType dtype = operands_.spec.bias.dtype;
  const bool rounds = on_hopper && copies == 1 && dtype == facts_.problem.dtype && shape[3] % 8 == 0;
  const Tensor parts = builder_.temporary(rounds ? dtype : DType::kFloat32, {copies, size});
  (on_hopper ? record_hopper_bias_gradient : record_tiled_bias_gradient)(builder_, operands_, strides, parts);
  return copies == 1 ? parts : sum_rows(builder_, parts, DType::kFloat32);
}

Tensor Attention::corrected(const Tensor& output_gradient) {
  Tensor result = laid_out_like(builder_, output_gradient);
  Kernel<CorrectGradientArgs> kernel;
  kernel->problem = facts_.problem;
  kernel.read(kernel->lse, operands_.lse);
  kernel.read(kernel->corrections, operands_.corrections);
  kernel.read(kernel->d_o, output_gradient);
  kernel.write(kernel->corrected, result);
  kernel.record(builder_, "correct_gradient");
  return result;
}

Attention::Gradients Attention::backward(Tensor output_gradient) {
  const AttentionSpec& spec = operands_.spec;
  if (spec.fp8) decode_inputs();
  if (spec.differentiable && chosen_[OCTAVO_FORWARD].recorder->is_coarse()) recompute_output();
  operands_.output_gradient = operands_.corrections ? corrected(output_gradient) : std::move(output_gradient);
  operands_.deltas = per_row();
  Kernel<DeltasArgs> deltas;
  deltas->problem = facts_.problem;
  deltas.read(deltas->o, operands_.output);
  deltas.read(deltas->d_o, operands_.output_gradient);
  deltas.write(deltas->deltas, operands_.deltas);
  deltas.record(builder_, "attention_deltas");

  record(OCTAVO_BACKWARD);
  if (spec.bias && !chosen_[OCTAVO_BACKWARD].recorder->takes_huge_scores()) redo_huge_scores(OCTAVO_BACKWARD);
  fill_padding_with_zeros(builder_, spec, operands_.gradients);
  return {spec.bias ? bias_gradient() : Tensor{},
          spec.sinks ? per_head("sink_gradient", operands_.deltas, spec.sinks) : Tensor{},
          chosen_[OCTAVO_BACKWARD].recorder->dq_sums()};
}

}  // namespace octavo
