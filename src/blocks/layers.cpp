// The layers as the C API offers them: x in, y out, and with the option return_normed the norm's output too.
#include "blocks/attention.h"
#include "blocks/catalog.h"
#include "blocks/mlp.h"

namespace octavo {
namespace {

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
  const Tensor y = branch.forward(call.matrix(x));
  Shape shape = x.shape;
  shape.back() = y.columns();
  call.output("y", y, shape);
  if (return_normed) call.output("normed", branch.normed(), x.shape);

  call.builder().begin_backward();
  const Bypass bypass{.normed = return_normed ? call.output_gradient("normed", x.shape) : Tensor{}};
  call.gradient(x, branch.backward(call.output_gradient("y", shape), bypass));
}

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
  plan_alone(call, x, SelfAttention(call, x.shape));
}

// In sequence:  h = x + dropout(attention(x)), y = h + dropout(mlp(h)); then a norm, if output.gamma is given.
// In parallel:  y = x + dropout(attention(x) + mlp(x)).
void plan_transformer_layer(Call& call) {
  Builder& builder = call.builder();
  const Tensor input = call.principal("x");
  const Tensor x = call.matrix(input);
  const bool parallel = call.options().flag("parallel");
  const bool normed_residual = !parallel && call.options().flag("normed_residual");
  SelfAttention attention(call, input.shape);
  Mlp mlp(call, x.columns());
  std::optional<Norm> output_norm;
  if (call.has("output.gamma")) output_norm.emplace(call, "output");

  const DropoutSite dropout = call.dropout("hidden_dropout");
  Tensor y;
  if (parallel) {
    y = mlp.forward(x, {attention.forward(x, {dropout ? Tensor{} : x})});
    if (dropout) y = produce(builder, Source::combination(y, {}, dropout, x)).plain;
  } else {
    const Tensor h = attention.forward(x, {x, normed_residual, dropout});
    y = mlp.forward(h, {h, normed_residual, call.dropout("hidden_dropout")});
  }
  call.output("y", output_norm ? output_norm->forward(y).plain : y, input.shape);

  builder.begin_backward();
  Tensor dy = call.output_gradient("y", input.shape);
  if (output_norm) dy = output_norm->backward(dy);
  auto bypass = [&](const Tensor& gradient) { return normed_residual ? Bypass{.normed = gradient} : Bypass{gradient}; };
  if (parallel) {
    const Tensor d_branches = produce(builder, Source::combination(dy, {}, dropout, {})).plain;
    call.gradient(input, attention.backward(d_branches, {mlp.backward(d_branches, {dy})}));
  } else {
    const Tensor dh = mlp.backward(dy, bypass(dy));
    call.gradient(input, attention.backward(dh, bypass(dh)));
  }
}

}  // namespace octavo
