// The layers as the C API offers them: x in, y out, and with the option return_normed the norm's output too.
#include "blocks/attention.h"
#include "blocks/catalog.h"
#include "blocks/mlp.h"

namespace octavo {
namespace {

using Kind = MultiheadAttention::Kind;

// Linear, with the interface of a branch.
class Dense {
 public:
  Dense(Call& call, int64_t in_features) : projection_(call, "", in_features) {}

  Tensor forward(const Tensor& x) { return projection_.forward(x); }
  [[nodiscard]] const Tensor& normed() const { return projection_.normed(); }
  Tensor backward(const Tensor& dy, const Bypass& bypass) {
    return projection_.backward(projection_.linear().output_gradient(dy), bypass);
  }

 private:
  Projection projection_;
};

template <class Branch>
void plan_alone(Call& call, const Tensor& x, Branch branch) {
  const bool return_normed = call.options().flag("return_normed");
  Shape shape = scattered_or_gathered_shape(call, x.shape);
  const Tensor y = branch.forward(call.matrix(x));
  shape.back() = y.columns();
  call.output("y", y, shape);
  if (return_normed) call.output("normed", branch.normed(), x.shape);

  call.builder().begin_backward();
  const Bypass bypass{.normed = return_normed ? call.output_gradient("normed", x.shape) : Tensor{}};
  call.gradient(x, branch.backward(call.output_gradient("y", shape), bypass));
}

// The stream of a transformer layer, to which branches are added after dropout and, if they may be, drop path.
class Stream {
 public:
  // The random masks between one branch and the stream.
  struct Joint {
    DropoutSite dropout, path;
  };

  Stream(Call& call, const MultiheadAttention& attention, bool normed_residual)
      : call_(call), attention_(attention), normed_residual_(normed_residual) {}

  Joint joint(bool drops_path) {
    return {call_.dropout("hidden_dropout"), drops_path ? call_.dropout("drop_path") : DropoutSite{}};
  }

  // residual + drop_path(x), or x alone if the joint has no drop path.
  Tensor drop(const Joint& joint, const Tensor& x, const Tensor& residual = {}) {
    if (!joint.path) return x;
    if (attention_.sequences().lines() * attention_.sequences().length != x.rows()) {
      fail(OCTAVO_UNSUPPORTED, "drop_path cannot be combined with sequence or context parallelism");
    }
    return drop_path(call_.builder(), attention_.sequences(), attention_.order().sequence_first(), x, joint.path,
                     residual);
  }

  template <class Branch>
  Tensor forward(Branch& branch, const Joint& joint, const Tensor& x) {
    if (!joint.path) return branch.forward(x, {x, normed_residual_, joint.dropout});
    const Tensor result = branch.forward(x, {.dropout = joint.dropout});
    return drop(joint, result, normed_residual_ ? branch.normed() : x);
  }

  template <class Branch>
  Tensor backward(Branch& branch, const Joint& joint, const Tensor& dy) {
    return branch.backward(drop(joint, dy), normed_residual_ ? Bypass{.normed = dy} : Bypass{dy});
  }

 private:
  Call& call_;
  const MultiheadAttention& attention_;
  bool normed_residual_;
};

}  // namespace

void plan_linear(Call& call) {
  const Tensor x = call.principal("x");
  plan_alone(call, x, Dense(call, x.columns()));
}

void plan_mlp(Call& call) {
  const Tensor x = call.principal("x");
  plan_alone(call, x, Mlp(call, x.columns()));
}

void plan_multihead_attention(Call& call) {
  const Tensor x = call.principal("x");
  const Kind kind = call.has("encoder_output") ? Kind::kCross : Kind::kSelf;
  plan_alone(call, x, MultiheadAttention(call, "", x.shape, kind));
}

// In sequence:  x += drop(attention(x)); with encoder_output, x += dropout(cross(x)); x += drop(mlp(x)).
// In parallel:  x += drop(attention(x) + mlp(x)).
// `drop` is dropout and then drop path. A norm follows, if output.gamma is given. The option mlp=0 leaves
// the MLP out of a sequence, for the caller to add its own.
void plan_transformer_layer(Call& call) {
  Builder& builder = call.builder();
  const Tensor input = call.principal("x");
  const Tensor x = call.matrix(input);
  const bool parallel = call.options().flag("parallel");
  MultiheadAttention attention(call, "", input.shape, Kind::kSelf);
  std::optional<MultiheadAttention> cross;
  if (!parallel && call.has("encoder_output")) cross.emplace(call, "cross", input.shape, Kind::kCross);
  std::optional<Mlp> mlp;
  if (parallel || call.options().flag("mlp", true)) mlp.emplace(call, x.columns());
  std::optional<Norm> output_norm;
  if (call.has("output.gamma")) output_norm.emplace(call, "output");

  Stream stream(call, attention, !parallel && call.options().flag("normed_residual"));
  const Stream::Joint first = stream.joint(true), middle = stream.joint(false), last = stream.joint(true);
  Tensor y;
  if (parallel) {
    y = mlp->forward(x, {attention.forward(x, {first.dropout || first.path ? Tensor{} : x})});
    if (first.dropout) y = produce(builder, Source::combination(y, {}, first.dropout, first.path ? Tensor{} : x)).plain;
    y = stream.drop(first, y, x);
  } else {
    y = stream.forward(attention, first, x);
    if (cross) y = stream.forward(*cross, middle, y);
    if (mlp) y = stream.forward(*mlp, last, y);
  }
  call.output("y", output_norm ? output_norm->forward(y).plain : y, input.shape);

  builder.begin_backward();
  Tensor dy = call.output_gradient("y", input.shape);
  if (output_norm) dy = output_norm->backward(dy);
  if (parallel) {
    const Tensor d_branches =
        produce(builder, Source::combination(stream.drop(first, dy), {}, first.dropout, {})).plain;
    call.gradient(input, attention.backward(d_branches, {mlp->backward(d_branches, {dy})}));
  } else {
    if (mlp) dy = stream.backward(*mlp, last, dy);
    if (cross) dy = stream.backward(*cross, middle, dy);
    call.gradient(input, stream.backward(attention, first, dy));
  }
}

}  // namespace octavo
