#include "catalog/schema.h"

#include <algorithm>
#include <iterator>

#include "catalog/fields.h"

namespace octavo {
namespace {

using namespace fields;

using Schemas = std::vector<Schema>;

Schema op(const char* name, const char* summary, std::initializer_list<Fields> parts) {
  return {name, summary, false, all({all(parts), dtype()})};
}

Schema block(const char* name, const char* summary, std::initializer_list<Fields> parts) {
  return {name, summary, true, under("<name>", all(parts))};
}

Fields x() { return input("x", "[..., features]"); }
Fields y() { return output("y", "The result"); }
Fields rate(const char* name) {
  return all({option(name, "number", "0", "The rate"), optional(under(name, input("seed", "Its own seed")))});
}
Fields saves_hidden() { return flag("save_hidden_in_fp8", "The backward pass sees the input rounded to E4M3"); }

// What an op on weights gives, or else takes and brings up to date.
Fields kept_copies() {
  auto copy = [](const char* name) {
    return under(name, all({output("", "Codes"), output("scale_inv", "Their scales"),
                            output("block_scales", "Their blocks' scales"),
                            input("", "In place of the output: rewritten if the checksum has changed"),
                            input("scale_inv", "Likewise"), input("block_scales", "Likewise")}));
  };
  return all(
      {optional(
           all({input("checksum", "int64 [1]: receives that of the weight"), copy("rowwise"), copy("columnwise"),
                input("scale", "From update_weights: given copies are also rewritten if a new cast would take another"),
                input("amax", "With it, and likewise from there: it is recorded even if they are not")})),
       option("record_amax", "flag", "1", "Amaxes go into scaling"),
       option("rowwise", "flag", "1", "Makes the row-wise copy"),
       option("columnwise", "flag", "1", "Makes the column-wise copy")});
}

Schemas elementwise_ops() {
  const Fields y_or_cast = optional(all({y(), cast()}));
  const Fields amax = optional(input("amax", "For row and nv: raised to the amaxes, and then gives the scales"));
  return {
      op("quantize", "The quantized copies of `x`", {x(), cast(), under("rowwise", amax), under("columnwise", amax)}),
      op("quantize_weight", "The quantized copies of a weight, to keep between calls; no gradient",
         {quantizer(), seed(), kept_copies(),
          optional(all({input("weight", "[out, in]"), input("weight.<n>", "Or its consecutive row ranges"),
                        input("scaling", "float32 [2, 3]")}))}),
      op("dequantize", "The values of a quantized copy; no gradient",
         {quantized_copy("x"), option("dtype", "float32|float16|bfloat16", "", "That of y"),
          optional(option("x.columns", "integer", "", "The columns without padding")), y()}),
      op("gemm", "a bᵀ + bias + residual, of plain or quantized factors; no gradients",
         {input("a", "[m, k], plain or codes"), input("b", "[n, k], likewise"), quantized_copy("a"),
          quantized_copy("b"), flag("fast_accumulation", "Partial sums are not promoted to FP32"),
          optional(all({input("bias", "[n]"), input("residual", "[m, n]"),
                        option("prefer", "octavo|cublaslt", "", "Whose kernel to take where both have one")})),
          y()}),
      op("norm", "LayerNorm or RMSNorm, plain or quantized", {x(), norm(), y_or_cast}),
      op("activation", "An activation, plain or quantized", {x(), activation(), saves_hidden(), y_or_cast}),
      op("combine", "residual + dropout(x + bias), plain or quantized",
         {x(), optional(all({input("bias", "[features]"), input("residual", "Like x")})), rate("dropout"), y_or_cast}),
      op("update_scales", "New delayed scales from the gathered amaxes",
         {input("state.<n>", "float32 [1 + history, 3 * groups], updated in place"), recipe(),
          option("history", "integer", "", "The amaxes that a state remembers"),
          flag("most_recent", "Takes the latest amax instead of the largest"),
          option("groups", "integer", "1", "The experts that share a state"),
          output("previous", "[states, 3 * groups]: the scales as they were")})};
}

Schemas attention_ops() {
  const Fields qkv = all({input("q", "Heads"), input("k", "Heads"), input("v", "Heads"), layout(), scores(), seed(),
                          flag("fp8_dpa", "The forward pass runs in FP8")});
  return {op("rope", "The rotary embedding",
             {input("x", "Heads"), input("angles", "[positions, width]"), layout(), lengths(""),
              optional(input("start_positions", "[batch]: each sequence's first position")),
              flag("rope_interleaved", "Neighbours are turned together, instead of the halves"),
              group_of_ranks("context_parallel"), group_of_ranks("context_parallel.inner"), y()}),
          op("attention", "softmax(q kᵀ) v, with the heads merged",
             {qkv, context_parallel(), flag("max_logits", "Asks for that output"), y(),
              optional(output("max_logits", "[heads]: the largest score of each; no gradient"))}),
          op("cached_attention", "Attention over a KV cache, which it appends to; no gradients",
             {qkv, cache(), angles(), y()})};
}

// A setting is an option, or a float32 [1] input if it changes between runs.
Fields setting(const char* name, const char* fallback, const char* summary) {
  return optional(all({option(name, "number", fallback, summary), input(name, "float32 [1], in place of the option")}));
}

Schemas optimizer_ops() {
  const Fields iteration =
      all({input("x", "[..., rows, columns]"), option("steps", "integer", "5", "The iterations"),
           optional(all({option("coefficients", "simple|quintic|polar_express|cans|aol", "", "A set of coefficients"),
                         option("a.<n>", "number", "", "Each step's own coefficients"),
                         option("b.<n>", "number", "", "Likewise"), option("c.<n>", "number", "", "Likewise")})),
           option("safety", "number", "1", "Shrinks each step's argument by this factor"),
           option("eps", "number", "0", "The least norm"), flag("accurate", "Iterates in FP32")});
  const Fields scaled_state =
      all({input("<n>", "A tensor's state"), input("<n>.scale_inv", "One for each 256 values")});
  const Fields step =
      all({input("gradient.<n>", "Contiguous"),
           optional(all({input("param.<n>", "Optional beside a master, in update"), under("master", scaled_state),
                         under("first", scaled_state), under("second", scaled_state),
                         input("step", "For adam: int32 [1], from 1"),
                         input("missed.<n>", "For adam: int32 [1], the steps that a tensor took no part in"),
                         input("grad_scale", "float32 [1], which divides the gradients"),
                         input("found_inf", "float32 [1]; unless it is 0, the step is skipped"),
                         option("late_decay", "flag", "", "Decay comes after the momentum; 1 for adam, 0 for sgd")})),
           setting("gain", "1", "Multiplies the gradients"), setting("lr", "", "The learning rate"),
           setting("weight_decay", "0", "The decay"), setting("beta1", "0.9", "For adam"),
           setting("beta2", "0.999", "For adam"), setting("eps", "1e-8", "For adam"),
           setting("momentum", "", "For sgd and momentum"), setting("dampening", "0", "For sgd"),
           option("bias_correction", "flag", "1", "For adam"), flag("nesterov", "For sgd and momentum"),
           flag("follow_param", "A master takes its param's value where that is not its own rounding")});
  const Fields copy =
      all({output("", "Codes"),
           optional(all({output("scale_inv", "Their scale"), output("block_scales", "Their blocks' scales")}))});
  return {
      op("orthogonalize", "Newton-Schulz orthogonalization; no gradient", {iteration, y()}),
      op("orthogonalize_shard", "One stage of that, on a shard of the matrices",
         {iteration, option("split", "rows|columns", "", "The axis that is spread"),
          option("stage", "integer", "", "From 0"),
          optional(
              all({input("norms", "In stage 1: those of the whole matrices"), input("state", "In later stages"),
                   input("gram", "In later stages: summed over the shards"), output("norms", "In stage 0: the shard's"),
                   output("next_state", "For the next stage"), output("next_gram", "For the next stage"), y()}))}),
      op("update", "An optimizer's step on many tensors, in place",
         {option("rule", "adam|sgd|momentum|scale", "", "What is computed"), step,
          optional(input("overflow", "For scale: int32 [1], set if a value is not finite"))}),
      op("update_weights", "That step on weights, which also gives the copies that quantize_weight would",
         {option("rule", "adam|sgd", "", "What is computed"), step,
          option("parts.<n>", "integer", "1", "How many consecutive params are the row ranges of a weight"),
          flag("grouped",
               "Each weight is experts': one stack, or a part for each. The copies are those of grouped_quantize."),
          option("format", "e4m3", "", "The codes' format"),
          option("scheme", "tensor|block", "tensor", "What shares a scale"), flag("square", "Required for block"),
          flag("power_of_two", "Scales are powers of two"),
          option("margin", "number", "0", "For tensor: the scale is divided by 2 to this power"),
          option("amax_epsilon", "number", "0", "The least amax"),
          optional(all(
              {input("scaling.<n>", "A weight's delayed scales: float32 [2, matrices · 3], which is only read"),
               input("last_scale.<n>", "Without those: float32 [matrices], any guess at the scales"),
               output("scale.<n>", "For tensor: what each matrix was cast by"), output("amax.<n>", "And its amax")})),
          under("rowwise.<n>", copy), under("columnwise.<n>", copy),
          output("checksum.<n>", "That of the weight; 0 after a skipped step, which writes no copies")}),
      op("l2_norm", "The norms of many tensors",
         {input("x.<n>", "Contiguous"), output("norm", "Of all together"), output("norms", "Of each")})};
}

Schemas loss_ops() {
  const Fields loss =
      all({x(), input("target", "[...], int64 or int32"), option("label_smoothing", "number", "0", "From 0 to 1"),
           option("ignore_index", "integer", "-100", "The target that does not count"),
           flag("mean", "Gives the mean over the targets that count"), flag("sum", "Gives the sum"),
           option("softcap", "number", "0", "Unless it is 0, the logits become softcap · tanh(logits / softcap)"),
           group_of_ranks("tensor_parallel"), output("loss", "float32 [...], or a scalar")});
  return {op("cross_entropy", "The cross entropy of logits", {loss}),
          op("linear_cross_entropy", "That of the logits x weightᵀ + bias, a chunk at a time",
             {loss, input("weight", "[vocabulary, in]"), optional(input("bias", "[vocabulary]")), recipe(), seed(),
              optional(all({option("chunk_logits", "integer", "", "About how many logits exist at a time"),
                            quantized_weight()}))})};
}

Fields expert_mlp() {
  return all({under("fc1", expert_weights()), under("fc2", expert_weights()),
              flag("interleaved", "The features of fc1 are a gate and its linear term in turn")});
}

Fields splits_experts() {
  return flag("split_experts", "Each rank of tensor_parallel has some of every expert's hidden features");
}

Fields remote_copies() {
  return all({under("expert_parallel",
                    all({option("group", "integer", "", "The caller's own number for the ranks that hold the experts"),
                         option("ranks", "integer", "", "How many there are"),
                         option("rank", "integer", "", "This one's place among them")})),
              input("positions", "int32 [tokens, slots], from router with as many ranks and chunks"),
              input("arrivals",
                    "int32 [chunks, capacity]: the expert on this rank of each row that will arrive; one past the last "
                    "for a spare row")});
}

Fields fp8_dispatch() { return flag("fp8_dispatch", "Tokens travel in E4M3, with a scale for each 128 values"); }

Schemas expert_ops() {
  const Fields remote = all({x(), remote_copies(), option("experts", "integer", "", "How many this rank holds"), y()});
  const Fields rows = all({x(), input("counts", "int32 or int64 [experts]: the rows of each"), recipe(), seed(), y()});
  const Fields positions = input("positions", "int32 [tokens, slots]: the rows of each token's copies, or negative");
  return {
      op("grouped_quantize", "The quantized copies of the experts' weights, whose layout may change",
         {input("weight", "[experts, out, in]"), quantizer(), kept_copies(),
          optional(all({input("weight.<n>", "Each expert's values"), input("scaling", "float32 [2, 3 * experts]")}))}),
      op("grouped_linear", "A linear layer with a weight for each expert", {rows, expert_weights()}),
      op("grouped_mlp", "An MLP with weights for each expert",
         {rows, expert_mlp(), activation(), splits_experts(), group_of_ranks("tensor_parallel")}),
      op("route", "The choice of experts, from logits",
         {input("logits", "[..., experts]"), routing(), flag("scores", "y holds the scores"),
          output("y", "The probabilities"), output("map", "bool: the chosen experts")}),
      op("balance_loss", "factor · Σ scores[t, e] · counts[e]",
         {input("scores", "[tokens, experts]"), input("counts", "[experts]"),
          option("factor", "number", "", "Multiplies the sum"), y()}),
      op("permute", "Copies tokens to the rows of their experts",
         {x(), positions, option("rows", "integer", "", "Those of y"), y()}),
      op("unpermute", "Sums each token's copies",
         {x(), positions, optional(all({input("probs", "Like positions"), input("residual", "Like y")})), y()}),
      op("router", "The choice of experts, from tokens",
         {x(), router(), output("probs", "float32 [tokens, topk]"), output("positions", "int32 [tokens, topk]"),
          group_of_ranks("expert_parallel"),
          option("chunks", "integer", "1", "With that group, the equal runs of a rank's experts that travel apart"),
          optional(
              output("incoming",
                     "With that group, int32 [ranks, experts / ranks]: each rank's rows for this one's experts"))}),
      op("dispatch", "permute, to the ranks that hold the experts",
         {remote, option("rows", "integer", "", "Those of y: all that arrive, by expert"), fp8_dispatch()}),
      op("collect", "unpermute, from the ranks that hold the experts",
         {remote, optional(all({input("probs", "Like positions"), input("residual", "Like y")}))})};
}

Fields projection(const std::string& name) { return under(name, all({linear(), optional(norm())})); }

Fields mixture() {
  const Fields logits = all({input("router.logits", "[tokens..., experts], which the caller has computed"),
                             input("router.weight", "[experts, in], unless the logits are given")});
  return all({optional(logits), router(), under("experts", expert_mlp()), activation(), splits_experts()});
}

Fields mlp() { return all({projection("fc1"), activation(), saves_hidden(), under("fc2", linear())}); }

Fields cross_attention(const std::string& name) {
  return optional(
      all({input("encoder_output", "Asks for cross attention"),
           under(name, all({projection("query"), projection("key_value"), heads(), under("proj", linear())}))}));
}

Schemas layer_ops() {
  const Fields layer = all({x(), y(), recipe(), seed(), tensor_parallel(),
                            flag("transposed_weights", "Every weight is one [in, out] matrix")});
  const Fields normed = all(
      {flag("return_normed", "Asks for that output"), optional(output("normed", "What the first linear layer read"))});
  const Fields self_attention =
      all({layout(), projection("qkv"), heads(), optional(cache()), under("proj", linear()), context_parallel()});
  return {op("sequential", "Any list of blocks",
             {layer, option("blocks", "text", "", "The description; each block brings its own fields"),
              optional(all({layout(), input("encoder_output", "For every cross attention without its own")})),
              context_parallel()}),
          op("linear", "linear(norm(x)), with or without the norm", {layer, projection(""), normed}),
          op("mlp", "fc2(activation(fc1(norm(x))))", {layer, mlp(), normed}),
          op("multihead_attention", "Self or cross attention with its projections",
             {layer, self_attention, cross_attention(""), normed}),
          op("transformer_layer", "An encoder's or a decoder's layer",
             {layer, self_attention, cross_attention("cross"), optional(all({mlp(), under("output", norm())})),
              rate("hidden_dropout"), rate("drop_path"), flag("parallel", "Attention and the MLP both read x"),
              flag("normed_residual", "A branch is added to its norm's output"),
              option("mlp", "flag", "1", "0 stops before the MLP")}),
          op("moe", "A router, its experts, and with `fc1.weight` a shared expert", {layer, mixture(), mlp()})};
}

Fields latent_heads() {
  return all({option("heads", "integer", "", "Their number"), option("head_size", "integer", "", "That of q and k"),
              option("rope_size", "integer", "", "Their last channels, which are turned and which all keys share"),
              option("value_size", "integer", "", "That of v"),
              optional(input("angles", "[positions, width] of the rotary embedding")),
              flag("rope_interleaved", "Neighbours are turned together, instead of the halves"),
              flag("angles_by_token", "The angles are [tokens, width], sequence by sequence"),
              option("rope_scale", "number", "1", "Multiplies the turned channels"), scores()});
}

Schemas blocks() {
  const Fields padding = all({lengths("_q"), lengths("_kv"), optional(input("attention_mask", "If it hides keys")),
                              flag("own_tokens", "These describe only this rank's share of the tokens")});
  return {
      block("norm", "LayerNorm or RMSNorm", {norm()}),
      block("linear", "x weightᵀ + bias", {linear()}),
      block("activation", "An activation", {activation(), saves_hidden()}),
      block("attention", "Attention on q, k and v, which lie side by side in x", {heads(), optional(cache())}),
      block("cross_attention", "Attention of x to the keys and values that its branch makes of `encoder_output`",
            {heads(), optional(input("encoder_output", "[tokens..., features]"))}),
      block("latent_attention", "Attention on what its branches give: the queries, a latent, and its expansion",
            {latent_heads()}),
      block("moe", "A router and its experts; a branch is the shared expert", {mixture()}),
      block("experts", "The sum of each token's chosen experts",
            {input("choices", "int32 [tokens, slots]; one past the last expert is skipped, and a negative one is NaN"),
             input("probs", "Like choices: the weights of the sum"), under("experts", expert_mlp()), activation()}),
      block("remote_experts",
            "The sum of each token's chosen experts, which a group of ranks holds; a branch is the shared expert",
            {remote_copies(), input("probs", "Like positions: the weights of the sum"), fp8_dispatch(),
             under("experts", expert_mlp()), activation()}),
      block("dropout", "Dropout; its name, by default `dropout`, is the option that holds the rate", {rate("")}),
      block("drop_path", "Drops whole sequences", {rate("drop_path"), lengths("_q")}),
      block("bias", "x + bias", {input("bias", "[features]")}),
      block("add", "x + residual", {input("residual", "Like x")}),
      block("output", "x, which it also gives as the output of its name", {output("", "x")}),
      block("clear_padding", "Its branch, with 0 for Inf and NaN in the padding of the attention of its name",
            {padding}),
      block("clear_query_padding", "Likewise, for the queries of a cross attention", {padding}),
      block("clear_key_padding", "Likewise, for its keys", {padding}),
      block("residual", "x + branch(x)", {}),
      block("sum", "The sum of what each branch makes of x", {})};
}

}  // namespace

const std::vector<Schema>& schemas() {
  static const Schemas every = [] {
    Schemas found;
    for (const auto& family :
         {layer_ops, elementwise_ops, attention_ops, loss_ops, expert_ops, optimizer_ops, blocks}) {
      std::ranges::move(family(), std::back_inserter(found));
    }
    return found;
  }();
  return every;
}

}  // namespace octavo
