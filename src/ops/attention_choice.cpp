// The refusals here are what is known without asking cuDNN: cases it lacks, and cases it accepts but gets wrong.
#include "ops/attention_choice.h"

#include <bit>

#include "runtime/error.h"

namespace octavo {
namespace {

// A power of two, and past `step` a multiple of that, since the workspace grows with it.
int64_t bucket(int64_t size, int64_t least, int64_t step) {
  if (size > step) return round_up(size, step);
  return std::max(least, static_cast<int64_t>(std::bit_ceil(static_cast<uint64_t>(size))));
}

std::string_view heads_refusal(const Target& target, const AttentionProblem& problem, bool aligned) {
  if (target.capability < 80) return "cuDNN's attention needs compute capability 8.0";
  if (problem.dtype == DType::kFloat32) return "cuDNN's attention needs float16 or bfloat16";
  if (problem.batch == 0 || problem.queries == 0 || problem.keys == 0) return "the input is empty";
  if (problem.qk_size % 8 != 0 || problem.v_size % 8 != 0 || std::max(problem.qk_size, problem.v_size) > 256) {
    return "cuDNN needs head sizes that are multiples of 8, up to 256";
  }
  if (!aligned) return "cuDNN needs heads that do not overlap and start at multiples of 16 bytes";
  if (!(problem.scale > 0)) return "cuDNN needs a positive softmax scale";
  if (problem.dropout >= 1) return "cuDNN needs a dropout rate below 1";
  return "";
}

std::string_view packed_refusal(const Target& target, const AttentionProblem& problem) {
  if (target.capability < 90 || target.capability >= 120) return "cuDNN's packed rows need compute capability 9 to 11";
  if (problem.qk_size % 16 != 0 || problem.v_size % 16 != 0) return "cuDNN needs packed head sizes in multiples of 16";
  return "";
}

std::string_view lengths_refusal(const Target& target, const AttentionSpec& spec, const AttentionProblem& problem) {
  const Band& band = problem.band;
  if (problem.lengths == Lengths::kFull) {
    return band.last_key(0) < 0 || band.first_key(problem.queries - 1) >= problem.keys ? "some queries see no key" : "";
  }
  if (!spec.has_same_lengths() && (band.left != Band::kUnbounded || (band.is_bounded() && spec.bottom_right))) {
    return "some queries may see no key, since queries and keys have lengths of their own";
  }
  if (problem.lengths == Lengths::kPadded) {
    return problem.queries == 1 || problem.keys == 1 ? "cuDNN's padding mask is not used on one position" : "";
  }
  return packed_refusal(target, problem);
}

std::string_view terms_refusal(const AttentionSpec& spec, const AttentionProblem& problem) {
  if (spec.hidden) return "cuDNN has no arbitrary mask";
  if (spec.alibi) return "cuDNN's ALiBi has neither given slopes nor a symmetric distance";
  if (!spec.bias) return "";
  if (spec.bias_before_scale) return "cuDNN adds a bias only after the scale";
  if (problem.lengths != Lengths::kFull) return "cuDNN's bias is not used with padding";
  if (spec.dropout) return "the gradient of a bias needs Octavo's own dropout mask";
  if (problem.band.left != Band::kUnbounded || (problem.band.is_bounded() && problem.band.last_key(0) != 0)) {
    return "cuDNN takes a bias only with no mask or a top-left causal one";
  }
  const Tensor& bias = spec.bias;
  if (bias.dtype != problem.dtype || !bias.is_dense() || bias.shape[2] != problem.queries ||
      bias.shape[3] != problem.keys) {
    return "cuDNN needs a contiguous bias in the queries' dtype, with a value for each query and key";
  }
  if (problem.queries % 64 != 0 || problem.keys % 64 != 0) return "cuDNN's bias needs lengths in multiples of 64";
  return "";
}

std::string_view backward_refusal(const AttentionSpec& spec, const AttentionProblem& p) {
  if (spec.deterministic) return "cuDNN's deterministic backward pass needs memory quadratic in the sequence";
  const bool unequal_and_wide = p.qk_size != p.v_size && std::max(p.qk_size, p.v_size) > 128;
  if (unequal_and_wide && !(p.qk_size == 192 && p.v_size == 128)) {
    return "cuDNN's backward pass needs equal head sizes above 128, or 192 and 128";
  }
  if (p.is_packed() &&
      (p.dq.position != p.q.position || p.dk.position != p.k.position || p.dv.position != p.v.position)) {
    return "cuDNN needs packed gradients that are laid out like their inputs";
  }
  return "";
}

std::string_view fp8_refusal(const Target& target, const AttentionSpec& spec, const AttentionProblem& p) {
  if (target.capability < 90) return "FP8 attention needs compute capability 9.0";
  if (p.qk_size % 16 != 0 || p.v_size % 16 != 0) return "cuDNN's FP8 attention needs head sizes in multiples of 16";
  if (p.is_packed()) return "cuDNN's FP8 attention is not used on packed sequences";
  if (spec.bias || spec.dropout) return "cuDNN's FP8 attention is not used with a bias or dropout";
  if (p.band.left != Band::kUnbounded || (p.band.is_bounded() && (p.band.right != 0 || p.band.shift != 0))) {
    return "cuDNN's FP8 attention takes no mask but a top-left causal one";
  }
  return "";
}

}  // namespace

std::string emulation_refusal(const AttentionProblem& problem, const std::string& reason) {
  return text("emulated in ", problem.dtype, ": ", reason);
}

AttentionProblem graph_problem(const AttentionProblem& problem) {
  AttentionProblem rounded = problem;
  if (problem.as_packed) {
    rounded.lengths = Lengths::kPacked;
    rounded.queries *= problem.batch;
    rounded.keys *= problem.batch;
    rounded.band.shift = 0;
    for (HeadStrides* strides :
         {&rounded.q, &rounded.k, &rounded.v, &rounded.o, &rounded.dq, &rounded.dk, &rounded.dv}) {
      strides->batch = 0;
    }
  }
  if (!rounded.is_packed()) return rounded;
  rounded.batch = bucket(rounded.batch, 32, 512);
  rounded.queries = bucket(rounded.queries, 1024, 16384);
  rounded.keys = bucket(rounded.keys, 1024, 16384);
  return rounded;
}

bool can_take_as_packed(const Target& target, const AttentionSpec& spec, const AttentionProblem& problem) {
  return !problem.is_packed() && !spec.fp8 && !spec.bias && !(problem.band.is_bounded() && problem.band.shift != 0) &&
         packed_refusal(target, problem).empty();
}

std::array<CudnnChoice, 2> choose_attention(const Target& target, const AttentionSpec& spec,
                                            const AttentionProblem& problem, bool aligned,
                                            const AttentionProblem* of_codes) {
  std::string_view both = heads_refusal(target, problem, aligned);
  if (both.empty()) both = lengths_refusal(target, spec, problem);
  if (both.empty()) both = terms_refusal(spec, problem);
  CudnnChoice forward, backward, fp8;
  forward.refusal = both.empty() && spec.max_logits ? "cuDNN gives no largest scores along with its statistics" : both;
  backward.refusal = both.empty() ? backward_refusal(spec, problem) : both;
  if constexpr (kWithCuda) {
    if (forward.refusal.empty() && of_codes != nullptr) {
      fp8.refusal = fp8_refusal(target, spec, problem);
      if (fp8.refusal.empty()) fp8 = choose_cudnn_attention(target, *of_codes, OCTAVO_FORWARD);
    }
    if (forward.refusal.empty()) {
      forward = fp8.attention ? fp8 : choose_cudnn_attention(target, graph_problem(problem), OCTAVO_FORWARD);
    }
    // With dropout, a pass that is recomputed with gradients must choose as it did without them.
    if (backward.refusal.empty() && (spec.differentiable || spec.dropout)) {
      backward = choose_cudnn_attention(target, graph_problem(problem), OCTAVO_BACKWARD);
    }
  }
  if (spec.dropout && !forward.attention) backward = forward;
  if (spec.dropout && !backward.attention) forward = backward;
  if (of_codes != nullptr && !fp8.attention) {
    forward.refusal = emulation_refusal(problem, forward.attention ? fp8.refusal : forward.refusal);
  }
  return {forward, backward};
}

}  // namespace octavo
