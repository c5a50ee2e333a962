#include "ops/attention.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "kernels/attention_rows.h"
#include "ops/attention_choice.h"
#include "ops/copy.h"
#include "runtime/error.h"

namespace octavo {
namespace {

// The log-sum-exp of padding. It gives every key and sink a weight of zero, and stays finite in any base.
constexpr float kPaddingLse = 1e30F;

HeadStrides strides_of(const Tensor& heads, bool packed) {
  return {packed ? 0 : heads.strides[0], heads.strides[1], heads.strides[2]};
}

ScoreStrides broadcast_strides(const Tensor& scores) {
  if (!scores) return {};
  auto stride = [&](size_t axis) { return scores.shape[axis] == 1 ? 0 : scores.strides[axis]; };
  return {stride(0), stride(1), stride(2), stride(3)};
}

bool is_aligned(const Tensor& heads) { return heads.has_aligned_rows() && std::ranges::count(heads.strides, 0) == 0; }

// Whether each line begins where the one before ends.
bool is_packable(const Tensor& heads) {
  return is_aligned(heads) && (heads.shape[0] == 1 || heads.strides[0] == heads.shape[1] * heads.strides[1]);
}

// A bound that hides no key is dropped, which lets more calls take cuDNN's plain kernels.
Band band_of(const AttentionSpec& spec) {
  const int64_t queries = spec.queries.length, keys = spec.keys.length;
  Band band;
  if (spec.queries.spans) {
    if (spec.left >= 0 && spec.left < std::max(queries, keys)) band.left = spec.left;
    if (spec.right >= 0 && spec.right < std::max(queries, keys)) band.right = spec.right;
    return band;
  }
  band.shift = spec.bottom_right ? keys - queries : 0;
  if (spec.left >= 0 && queries - 1 + band.shift - spec.left > 0) band.left = spec.left;
  if (spec.right >= 0 && band.shift + spec.right < keys - 1) band.right = spec.right;
  return band;
}

// Records the kernel that makes cuDNN's lists, and hands them to `kernel`.
template <class Args>
void bind_cudnn_sequences(Builder& builder, const AttentionSpec& spec, Kernel<Args>& kernel) {
  Kernel<CudnnSequencesArgs> lists;
  lists->problem = kernel->problem;
  lists->graph_batch = graph_problem(kernel->problem).batch;
  lists.read(lists->query_spans, spec.queries.spans);
  lists.read(lists->key_spans, spec.keys.spans);
  auto pass_on = [&](auto& made, auto& taken, DType dtype) {
    for (size_t index = 0; index < std::size(made); ++index) {
      const Tensor list = builder.temporary(dtype, {lists->items()});
      lists.write(made[index], list);
      kernel.read(taken[index], list);
    }
  };
  pass_on(lists->sequences.lengths, kernel->cudnn.sequences.lengths, DType::kInt32);
  if (spec.queries.packed || kernel->problem.as_packed)
    pass_on(lists->sequences.offsets, kernel->cudnn.sequences.offsets, DType::kInt64);
  lists.record(builder, "cudnn_sequences");
}

}  // namespace

Attention::Attention(Builder& builder, AttentionSpec spec, Heads inputs, Tensor output, Heads gradients)
    : builder_(builder),
      spec_(std::move(spec)),
      inputs_(std::move(inputs)),
      gradients_(std::move(gradients)),
      output_(std::move(output)) {
  if (spec_.fp8) quantize_inputs();
  describe(false);
  if (builder.target().is_cuda()) {
    if (!spec_.varying_lengths || !try_as_packed()) choose();
  } else if (spec_.fp8) {
    choices_[OCTAVO_FORWARD].refusal = emulation_refusal(problem_, "the CPU has no tensor cores");
  }
}

void Attention::describe(bool as_packed) {
  problem_.as_packed = as_packed;
  lse_ = per_row();
  const Shape& q = inputs_.q.shape;
  const Shape& v = inputs_.v.shape;
  const bool packed = spec_.queries.packed;
  const float scale = spec_.scale.value_or(static_cast<float>(1 / std::sqrt(static_cast<double>(q[3]))));
  problem_ = {.dtype = inputs_.q.dtype,
              .lengths = packed ? Lengths::kPacked : (spec_.queries.spans ? Lengths::kPadded : Lengths::kFull),
              .batch = spec_.queries.batch,
              .queries = q[1],
              .keys = v[1],
              .heads = q[2],
              .groups = v[2],
              .qk_size = q[3],
              .v_size = v[3],
              .scale = scale * spec_.product_scale,
              .dropout = static_cast<float>(spec_.dropout.rate),
              .band = band_of(spec_),
              .bottom_right = spec_.bottom_right,
              .q = strides_of(inputs_.q, packed),
              .k = strides_of(inputs_.k, packed),
              .v = strides_of(inputs_.v, packed),
              .o = strides_of(output_, packed),
              .dq = strides_of(gradients_.q, packed),
              .dk = strides_of(gradients_.k, packed),
              .dv = strides_of(gradients_.v, packed),
              .rows = strides_of(lse_, packed),
              .biased = static_cast<bool>(spec_.bias),
              .alibi = spec_.alibi,
              .bias_dtype = spec_.bias.dtype,
              .bias_scale = spec_.bias_before_scale ? scale : 1,
              .bias = broadcast_strides(spec_.bias),
              .hidden = broadcast_strides(spec_.hidden),
              .slope_batch_stride = spec_.slopes.rank() == 2 ? q[2] : 0,
              .as_packed = as_packed};
}

void Attention::choose() {
  const std::array tensors{&inputs_.q, &inputs_.k, &inputs_.v, &output_, &gradients_.q, &gradients_.k, &gradients_.v};
  const bool aligned = std::ranges::all_of(tensors, [](const Tensor* tensor) { return is_aligned(*tensor); });
  const AttentionProblem of_codes = spec_.fp8 ? problem_of_codes() : problem_;
  choices_ = choose_attention(builder_.target(), spec_, problem_, aligned, spec_.fp8 ? &of_codes : nullptr);
}

// Copies that end up unread are dropped with their steps.
bool Attention::try_as_packed() {
  if (!can_take_as_packed(builder_.target(), spec_, problem_)) return false;
  const std::tuple before(inputs_, gradients_, output_);
  auto like = [&](const Tensor& tensor) { return builder_.temporary(tensor.dtype, tensor.shape); };
  auto fit = [&](Tensor& input, Tensor& gradient, Tensor& destination) {
    // cuDNN wants packed gradients laid out like their inputs.
    if (is_packable(input) && is_packable(gradient) && input.strides[1] == gradient.strides[1]) return;
    input = duplicate(builder_, input, input.dtype);
    destination = std::exchange(gradient, like(gradient));
  };
  fit(inputs_.q, gradients_.q, destinations_.q);
  fit(inputs_.k, gradients_.k, destinations_.k);
  fit(inputs_.v, gradients_.v, destinations_.v);
  if (!is_packable(output_)) output_destination_ = std::exchange(output_, like(output_));
  describe(true);
  choose();
  const bool needs_backward = spec_.differentiable && !spec_.deterministic;
  if (choices_[OCTAVO_FORWARD].attention && (choices_[OCTAVO_BACKWARD].attention || !needs_backward)) return true;
  std::tie(inputs_, gradients_, output_) = before;
  output_destination_ = {};
  destinations_ = {};
  describe(false);
  return false;
}

void Attention::quantize_inputs() {
  quantized_ = {{builder_, "q", inputs_.q}, {builder_, "k", inputs_.k}, {builder_, "v", inputs_.v}};
  decode_inputs();
  if (!spec_.queries.packed || !builder_.target().is_cuda()) return;
  // cuDNN wants packed gradients laid out like their inputs.
  if (gradients_.q.strides == inputs_.q.strides && gradients_.k.strides == inputs_.k.strides &&
      gradients_.v.strides == inputs_.v.strides) {
    return;
  }
  destinations_ = gradients_;
  gradients_ = {quantized_[0].new_gradient(builder_), quantized_[1].new_gradient(builder_),
                quantized_[2].new_gradient(builder_)};
}

void Attention::decode_inputs() {
  inputs_ = {quantized_[0].decode(builder_), quantized_[1].decode(builder_), quantized_[2].decode(builder_)};
}

// Codes have the strides of their decoded values.
AttentionProblem Attention::problem_of_codes() {
  const Tensor matrix = token_matrix(output_);
  if (!matrix || !matrix.is_dense()) fail(OCTAVO_FAILED, "FP8 attention needs a dense output");
  output_codes_ = builder_.temporary(DType::kE4M3, matrix.shape);
  AttentionProblem problem = problem_;
  problem.dtype = DType::kE4M3;
  problem.o = strides_of(heads_like(output_, output_codes_), spec_.queries.packed);
  return problem;
}

void Attention::forward_on_codes() {
  const QuantizedHeads& v = quantized_[2];
  inputs_ = {quantized_[0].codes(), quantized_[1].codes(), v.codes()};
  const AttentionProblem decoded = std::exchange(problem_, problem_of_codes());
  Kernel<AttentionArgs> kernel;
  kernel.read(kernel->fp8.q_inv, quantized_[0].scale_inv());
  kernel.read(kernel->fp8.k_inv, quantized_[1].scale_inv());
  kernel.read(kernel->fp8.v_inv, v.scale_inv());
  kernel.read(kernel->fp8.v, v.scale());
  kernel.update(kernel->fp8.amaxes, builder_.temporary(DType::kFloat32, {8}));
  kernel.write(kernel->o, output_codes_);
  kernel.write(kernel->lse, lse_);
  record(kernel, OCTAVO_FORWARD);
  problem_ = decoded;
  v.decode_into(builder_, output_codes_, token_matrix(output_));
}

// [lines, positions, heads, 1], laid out as cuDNN wants its statistics.
Tensor Attention::per_row() {
  const Shape& q = inputs_.q.shape;
  if (spec_.queries.packed || problem_.as_packed) return builder_.temporary(DType::kFloat32, {q[0], q[1], q[2], 1});
  return builder_.temporary(DType::kFloat32, {q[0], q[2], q[1], 1}).swap_axes(1, 2);
}

template <class Args>
void Attention::bind_inputs(Kernel<Args>& kernel) {
  kernel->problem = problem_;
  kernel.read(kernel->q, inputs_.q);
  kernel.read(kernel->k, inputs_.k);
  kernel.read(kernel->v, inputs_.v);
  kernel.read(kernel->query_spans, spec_.queries.spans);
  kernel.read(kernel->key_spans, spec_.keys.spans);
  kernel.read(kernel->hidden, spec_.hidden);
  kernel.read(kernel->bias, spec_.bias);
  kernel.read(kernel->slopes, spec_.slopes);
  spec_.dropout.bind(kernel);
}

template <class Args>
void Attention::record(Kernel<Args>& kernel, octavo_pass pass) {
  const CudnnChoice& choice = choices_.at(pass);
  bind_inputs(kernel);
  if (choice.attention) {
    kernel->cudnn.attention = choice.attention;
    kernel->cudnn.second_stream = spec_.second_stream;
    kernel.update(kernel->cudnn.workspace, builder_.temporary(DType::kUInt8, {choice.workspace_bytes}));
    if (spec_.queries.spans || problem_.as_packed) bind_cudnn_sequences(builder_, spec_, kernel);
  }
  kernel.record(builder_, pass == OCTAVO_FORWARD ? "attention" : "attention_backward",
                choice.attention ? (is_fp8(problem_.dtype) ? "cudnn fp8" : "cudnn") : "octavo", choice.refusal);
}

void Attention::fill_padding(bool of_keys, std::initializer_list<std::pair<Tensor, float>> parts) {
  if (!spec_.queries.spans) return;
  Kernel<FillPaddingArgs> kernel;
  (of_keys ? spec_.keys : spec_.queries).bind(kernel);
  kernel.read(kernel->other_spans, (of_keys ? spec_.queries : spec_.keys).spans);
  FillPaddingArgs::Part* part = kernel->parts;
  for (const auto& [heads, value] : parts) {
    if (!heads) continue;
    *part = {nullptr, heads.dtype, strides_of(heads, spec_.queries.packed), heads.shape[2], heads.shape[3], value};
    kernel.write(part++->data, heads);
  }
  kernel.record(builder_, "fill_padding");
}

void Attention::add_sinks() {
  Kernel<SinkArgs> kernel;
  kernel->problem = problem_;
  kernel.read(kernel->sinks, spec_.sinks);
  kernel.read(kernel->lse, lse_);
  lse_ = per_row();
  kernel.write(kernel->joint_lse, lse_);
  kernel.write(kernel->o, output_);
  kernel.record(builder_, "sink");
}

Tensor Attention::per_head(const char* name, const Tensor& values, const Tensor& sinks) {
  Tensor results = builder_.temporary(DType::kFloat32, {problem_.heads});
  Kernel<PerHeadArgs> kernel;
  kernel->problem = problem_;
  kernel.read(kernel->values, values);
  kernel.read(kernel->sinks, sinks);
  if (sinks) kernel.read(kernel->lse, lse_);
  kernel.write(kernel->results, results);
  kernel.record(builder_, name);
  return results;
}

Tensor Attention::forward() {
  const Tensor maxima = spec_.max_logits ? per_row() : Tensor{};
  if (spec_.fp8 && choices_[OCTAVO_FORWARD].refusal.empty()) {
    forward_on_codes();
  } else {
    Kernel<AttentionArgs> kernel;
    kernel.write(kernel->o, output_);
    kernel.write(kernel->lse, lse_);
    kernel.write(kernel->maxima, maxima);
    record(kernel, OCTAVO_FORWARD);
  }
  fill_padding(false, {{output_, 0}, {lse_, kPaddingLse}, {maxima, -kInfinity}});
  if (spec_.sink) add_sinks();
  if (output_destination_) copy(builder_, output_, output_destination_);
  return maxima ? per_head("max_logits", maxima, {}) : maxima;
}

// The kernel writes every query and key. Axes of those that the bias broadcasts come first, and are then summed.
Tensor Attention::bias_gradient(const Tensor& output_gradient, const Tensor& deltas) {
  const Shape& shape = spec_.bias.shape;
  const Shape dense = dense_strides(shape);
  const int64_t size = count_elements(shape);
  const int64_t query_copies = shape[2] == 1 ? problem_.queries : 1, key_copies = shape[3] == 1 ? problem_.keys : 1;
  const Tensor parts = builder_.temporary(DType::kFloat32, {count_elements({query_copies, key_copies}), size});
  Kernel<BiasGradientArgs> kernel;
  bind_inputs(kernel);
  kernel->bias_batch = shape[0];
  kernel->bias_heads = shape[1];
  kernel->strides = {dense[0], dense[1], shape[2] == 1 ? key_copies * size : dense[2], shape[3] == 1 ? size : 1};
  kernel.read(kernel->d_o, output_gradient);
  kernel.read(kernel->lse, lse_);
  kernel.read(kernel->deltas, deltas);
  kernel.write(kernel->d_bias, parts);
  kernel.record(builder_, "attention_bias_gradient");
  return parts.rows() == 1 ? parts : sum_rows(builder_, parts, DType::kFloat32);
}

Attention::Gradients Attention::backward(Tensor output_gradient) {
  if (output_destination_) {  // the caller keeps that anyway
    output_ = duplicate(builder_, output_destination_, output_.dtype);
    output_gradient = duplicate(builder_, output_gradient, output_.dtype);
  }
  if (spec_.fp8) decode_inputs();
  const Tensor deltas = per_row();
  Kernel<DeltasArgs> sums;
  sums->problem = problem_;
  sums.read(sums->o, output_);
  sums.read(sums->d_o, output_gradient);
  sums.write(sums->deltas, deltas);
  sums.record(builder_, "attention_deltas");

  Kernel<AttentionBackwardArgs> kernel;
  if (choices_[OCTAVO_BACKWARD].attention) {
    kernel.read(kernel->o, output_);
  } else {
    kernel.read(kernel->deltas, deltas);
  }
  kernel.read(kernel->d_o, output_gradient);
  kernel.read(kernel->lse, lse_);
  kernel.write(kernel->dq, gradients_.q);
  kernel.write(kernel->dk, gradients_.k);
  kernel.write(kernel->dv, gradients_.v);
  record(kernel, OCTAVO_BACKWARD);
  if (spec_.has_same_lengths()) {
    fill_padding(false, {{gradients_.q, 0}, {gradients_.k, 0}, {gradients_.v, 0}});
  } else {
    fill_padding(false, {{gradients_.q, 0}});
    fill_padding(true, {{gradients_.k, 0}, {gradients_.v, 0}});
  }
  if (destinations_.q) copy(builder_, gradients_.q, destinations_.q);
  if (destinations_.k) copy(builder_, gradients_.k, destinations_.k);
  if (destinations_.v) copy(builder_, gradients_.v, destinations_.v);
  return {spec_.bias ? bias_gradient(output_gradient, deltas) : Tensor{},
          spec_.sinks ? per_head("sink_gradient", deltas, spec_.sinks) : Tensor{}};
}

}  // namespace octavo
