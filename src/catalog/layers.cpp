// Layers as the C API offers them: x in and y out. The op `sequential` plans any list of blocks, and the others are
// names for the usual lists.
#include "blocks/containers.h"
#include "blocks/description.h"
#include "catalog/catalog.h"

namespace octavo {
namespace {

void plan_blocks(Call& call, const std::string& description) {
  Builder& builder = call.builder();
  const Tensor x = call.principal("x");
  SequentialBlock layer(call, parse_blocks(description), x.shape);
  call.output("y", layer.forward(LazyMatrix::of(builder, call.matrix(x))).plain(), layer.output_shape());
  layer.add_outputs();

  builder.begin_backward();
  const Tensor dy = call.output_gradient("y", layer.output_shape());
  call.gradient(x, layer.backward(LazyMatrix::of(builder, dy)).plain());
}

// A layer's part that starts with a linear layer, and the norm that may come before that under the same name.
struct Part {
  std::string norm, rest;  // the first is empty, or ends with a comma
};

std::string norm_if_given(Call& call, const std::string& name) {
  if (!call.has(within(name, "gamma"))) return "";
  return name.empty() ? "norm," : text("norm:", name, ',');
}

Part mlp(Call& call) { return {norm_if_given(call, "fc1"), "linear:fc1,activation,linear:fc2"}; }

Part self_attention(Call& call) { return {norm_if_given(call, "qkv"), "linear:qkv,attention,linear:proj"}; }

Part cross_attention(Call& call, const std::string& name) {
  const std::string query = within(name, "query"), key_value = within(name, "key_value");
  const std::string named = name.empty() ? "" : ':' + name;
  return {norm_if_given(call, query),
          text("linear:", query, ",cross_attention", named, "(clear_key_padding", named, '(',
               norm_if_given(call, key_value), "linear:", key_value, ")),linear:", within(name, "proj"))};
}

std::string alone(Call& call, const Part& part) {
  return part.norm + (call.options().flag("return_normed") ? "output:normed," : "") + part.rest;
}

}  // namespace

void plan_sequential(Call& call) { plan_blocks(call, call.options().word("blocks")); }

void plan_linear(Call& call) { plan_blocks(call, alone(call, {norm_if_given(call, ""), "linear"})); }

void plan_mlp(Call& call) { plan_blocks(call, alone(call, mlp(call))); }

void plan_multihead_attention(Call& call) {
  plan_blocks(call, call.has("encoder_output")
                        ? text("clear_query_padding(", alone(call, cross_attention(call, "")), ')')
                        : text("clear_padding(", alone(call, self_attention(call)), ')'));
}

void plan_moe(Call& call) {
  const Part shared = mlp(call);
  plan_blocks(call, call.has("fc1.weight") ? text("moe(", shared.norm, shared.rest, ')') : "moe");
}

// The option mlp=0 leaves the MLP out, for the caller to add its own.
void plan_transformer_layer(Call& call) {
  const Part attention = self_attention(call), feed_forward = mlp(call);
  const std::string dropout = ",dropout:hidden_dropout", both_drops = dropout + ",drop_path";
  std::string blocks;
  if (call.options().flag("parallel")) {
    blocks = text("residual(sum(", attention.norm, attention.rest, '|', feed_forward.norm, feed_forward.rest, ')',
                  both_drops, ')');
  } else {
    const bool normed = call.options().flag("normed_residual");
    auto residual = [&](const Part& part, const std::string& drops) {
      return text(normed ? part.norm + "residual(" : "residual(" + part.norm, part.rest, drops, ')');
    };
    blocks = residual(attention, both_drops);
    if (call.has("encoder_output")) blocks += ',' + residual(cross_attention(call, "cross"), dropout);
    if (call.options().flag("mlp", true)) blocks += ',' + residual(feed_forward, both_drops);
  }
  plan_blocks(call, text("clear_padding(", blocks, call.has("output.gamma") ? ",norm:output)" : ")"));
}

}  // namespace octavo
