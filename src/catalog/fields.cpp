#include "catalog/fields.h"

#include <set>

#include "blocks/call.h"

namespace octavo::fields {
namespace {

Fields scheme() {
  return all({option("scheme", "tensor|row|block|mx|nv", "tensor", "What shares a scale"),
              flag("power_of_two", "For tensor, row and block: scales are powers of two"),
              flag("square", "For block, mx and nv: blocks are squares"),
              flag("row_scaled", "For nv: each row has its own outer scale")});
}

Fields copy_outputs(const std::string& name) {
  return under(name, all({output("", "The codes, padded with zeros"), output("scale_inv", "Their FP32 scales"),
                          output("block_scales", "The scales of their blocks")}));
}

Fields weight_checksum() {
  return input("weight.checksum",
               "int64 [1]: that of kept copies. It and they are rewritten if the weight has changed");
}

Fields main_grad() {
  return all({input("main_grad", "Its gradient is itself plus the weight's, and may be the same memory"),
              flag("overwrite_main_grad", "Leaves out that addition")});
}

}  // namespace

Fields input(const char* name, const char* summary) { return {{name, OCTAVO_FIELD_INPUT, true, "", "", summary}}; }

Fields output(const char* name, const char* summary) { return {{name, OCTAVO_FIELD_OUTPUT, true, "", "", summary}}; }

Fields option(const char* name, const char* values, const char* fallback, const char* summary) {
  return {{name, OCTAVO_FIELD_OPTION, *fallback == '\0', values, fallback, summary}};
}

Fields flag(const char* name, const char* summary) { return option(name, "flag", "0", summary); }

Fields all(std::initializer_list<Fields> parts) {
  Fields joined;
  std::set<std::pair<std::string, octavo_field_kind>> listed;
  for (const Fields& part : parts) {
    for (const Field& field : part) {
      if (listed.emplace(field.name, field.kind).second) joined.push_back(field);
    }
  }
  return joined;
}

Fields optional(Fields fields) {
  for (Field& field : fields) field.required = false;
  return fields;
}

Fields under(const std::string& prefix, Fields fields) {
  for (Field& field : fields) field.name = field.name.empty() ? prefix : within(prefix, field.name);
  return fields;
}

Fields dtype() {
  return optional(option("dtype", "float32|float16|bfloat16", "", "The dtype to compute in, if not the first input's"));
}

Fields seed() { return optional(input("seed", "int64 [2], for dropout and stochastic rounding")); }

Fields layout() { return option("layout", "sbhd|bshd|thd", "", "How the leading axes hold the tokens"); }

Fields group_of_ranks(const std::string& name) {
  return optional(under(name, all({option("group", "integer", "", "The caller's own number for a group of ranks"),
                                   option("ranks", "integer", "", "How many it has"),
                                   option("rank", "integer", "", "This one's place in it")})));
}

Fields context_parallel() {
  return optional(
      all({group_of_ranks("context_parallel"),
           option("context_parallel.exchange", "p2p|all_gather|a2a|a2a+p2p", "", "How keys and values travel"),
           group_of_ranks("context_parallel.inner"),
           input("context_parallel.seeds", "int64 [max(ranks, 2), 2], for dropout on the pieces of a ring")}));
}

Fields tensor_parallel() {
  return all({group_of_ranks("tensor_parallel"),
              flag("sequence_parallel", "Outside a column and a row layer, a rank holds only its own tokens"),
              flag("ring.gather", "Under that, gathered tokens are multiplied rank by rank as they arrive"),
              flag("ring.scatter", "Likewise, a row layer sends each rank its product while it computes the next"),
              flag("ring.scatter_dgrad", "So does a column layer with the input's gradient")});
}

Fields quantizer() {
  return all({option("format", "e4m3|e5m2|e2m1|int8", "",
                     "The codes' format; e2m1 goes with the scheme nv, and int8, which is rotated, with row"),
              scheme(), option("margin", "number", "0", "For tensor: the scale is divided by 2 to this power"),
              option("amax_epsilon", "number", "0", "For tensor, row and block: the least amax"),
              flag("hadamard", "For nv: the column-wise copy passes through a Hadamard transform"),
              flag("stochastic", "For nv: rounds at random"),
              optional(option("four_over_six", "MAE|MSE", "", "For nv: maps an amax to 4 where that errs less")),
              option("largest_scale", "number", "448", "For nv: the largest scale of a block")});
}

Fields cast() {
  return all({quantizer(), option("rowwise", "flag", "1", "Makes the row-wise copy"),
              option("columnwise", "flag", "1", "Makes the column-wise copy"), seed(),
              optional(all({input("scale", "For tensor: float32 [1], used instead of measuring unless it is 0"),
                            input("amax", "For tensor: float32 [1], raised to the amax"), copy_outputs("rowwise"),
                            copy_outputs("columnwise"), output("scale_inv", "For tensor: decodes both copies")}))});
}

Fields quantized_copy(const std::string& name) {
  return under(
      name,
      all({input("", "Codes as quantize gives them"), scheme(),
           optional(all({input("scale_inv", "Their FP32 scales"), input("block_scales", "The scales of their blocks"),
                         option("rows", "integer", "", "Their rows without padding")}))}));
}

Fields operand_quantizers() {
  return optional(all({under("input", quantizer()), under("weight", quantizer()), under("gradient", quantizer())}));
}

Fields recipe() {
  const Fields fast = flag("fast_accumulation", "The tensor cores' partial sums are not promoted to FP32");
  return all({operand_quantizers(), under("fprop", fast), under("dgrad", fast), under("wgrad", fast),
              flag("square_wgrad_input", "For block: the input has squares in the weight's gradient"),
              flag("high_precision_wgrad", "The weight's gradient is computed from the original input and gradient"),
              option("record_amax", "flag", "1", "Amaxes go into each scaling"),
              flag("calibrate", "Quantizes nothing, and records the amaxes of inputs and weights"),
              flag("fp8_dpa", "Attention's forward pass runs in FP8"),
              optional(option("backward", "high_precision|dequantized", "", "The backward pass is not quantized")),
              optional(option("wgrad", "delayed|alone", "", "One half of a backward pass that is cut in two"))});
}

Fields norm() {
  const Fields margins =
      all({option("forward", "integer", "", "Multiprocessors that the forward pass leaves to other streams"),
           option("backward", "integer", "", "The same for the backward pass"),
           option("inference", "integer", "", "The same where no gradient is wanted")});
  return all(
      {optional(input("gamma", "The gain, which only L2Normalization lacks")), optional(input("beta", "The shift")),
       option("normalization", "LayerNorm|RMSNorm|L2Normalization", "LayerNorm", "Only LayerNorm takes the mean out"),
       option("eps", "number", "1e-5", "Added to the variance"), flag("zero_centered_gamma", "The gain is 1 + gamma"),
       optional(under("sm_margin", margins))});
}

Fields activation() {
  return all({option("activation", "gelu|geglu|qgelu|qgeglu|silu|swiglu|clamped_swiglu|relu|reglu|srelu|sreglu|glu", "",
                     "A gated one halves the features"),
              option("limit", "number", "7", "For clamped_swiglu"),
              option("alpha", "number", "1.702", "For clamped_swiglu"),
              option("glu_linear_offset", "number", "1", "For clamped_swiglu")});
}

Fields lora() {
  return all({input("a", "[rank, in]"), input("b", "[rows, rank]"),
              option("first_row", "integer", "0", "The first of the weight's rows that it adapts"),
              option("factor", "number", "1", "Multiplies its term"),
              option("dropout", "number", "0", "The rate of dropout on its input"),
              input("dropout.seed", "That dropout's own seed")});
}

Fields quantized_weight() {
  return all({input("scaling", "For delayed scaling: float32 [2, 3], the first two rows of a state"),
              quantized_copy("weight.rowwise"), quantized_copy("weight.columnwise"),
              input("weight.last_scale", "For current scaling: float32 [1], kept between calls to spare a pass"),
              flag("weight.quantized_only", "The weight's own values are never read")});
}

Fields linear() {
  return optional(
      all({input("weight", "[out, in]; required unless it comes in row ranges"),
           input("weight.<n>", "Consecutive row ranges of the weight"), input("bias", "[out]"),
           input("bias.<n>", "Consecutive ranges of the bias"), quantized_weight(), weight_checksum(), main_grad(),
           under("lora.<n>", lora()), input("input_tap", "Receives the layer's input"),
           input("gradient_tap", "Its gradient is that of the layer's output"),
           option("split", "column|row", "", "How tensor parallelism cuts the weight"), operand_quantizers()}));
}

Fields lengths(const std::string& side) {
  const std::string sums = "cu_seqlens" + side;
  return optional(all({under(sums, input("", "int32 [batch + 1]: the running sums of the lengths; required in thd")),
                       under(sums + "_padded", input("", "In thd: where the sequences start, if gaps part them")),
                       under("padding" + side, input("", "bool [batch, length], true for padding"))}));
}

Fields scores() {
  return optional(all({lengths("_q"),
                       lengths("_kv"),
                       input("attention_mask", "bool, true hides; broadcasts to the scores"),
                       input("attention_bias", "Broadcasts to the scores, [batch, heads, queries, keys]"),
                       input("alibi_slopes", "[heads] or [batch, heads]"),
                       input("softmax_offset", "[heads]: a learnt sink"),
                       option("window_left", "integer", "-1", "The earlier keys that a query sees; -1 for all"),
                       option("window_right", "integer", "-1", "The later keys that a query sees; 0 is causal"),
                       flag("bottom_right", "Aligns the last query with the last key"),
                       option("softmax_scale", "number", "", "By default 1 / sqrt(head size)"),
                       option("softcap", "number", "", "Turns each scaled product s into softcap * tanh(s / softcap)"),
                       option("attention_dropout", "number", "0", "The rate of dropout on the weights"),
                       input("attention_dropout.seed", "That dropout's own seed"),
                       flag("extra_mask", "The mask stands beside a causal or padding type, and may only repeat that"),
                       flag("trusted_mask", "The mask is not refused for looking like one in which true keeps"),
                       flag("pre_scale_bias", "The bias is scaled too"),
                       flag("alibi", "Adds ALiBi's biases"),
                       flag("off_by_one", "Adds 1 to the softmax's denominator"),
                       flag("deterministic", "The backward pass repeats bit for bit"),
                       flag("varying_lengths", "Lets lengths that are not round share a cuDNN graph")}));
}

Fields cache() {
  return under("cache",
               all({input("keys", "[pages, page size, groups, head size rounded up to 8], updated in place"),
                    input("values", "Like the keys"),
                    optional(input("scales", "For an E4M3 cache: float32 [pages, page size, groups, 2]")),
                    input("spans", "int32 [sequences, 3]: the tokens cached, the new ones, and where those start"),
                    input("table", "int32 [sequences, pages of a sequence]")}));
}

Fields angles() {
  return optional(all({input("query_angles", "[positions, width] of the rotary embedding"),
                       input("key_angles", "By default the queries'"),
                       flag("rope_interleaved", "Neighbours are turned together, instead of the halves")}));
}

Fields heads() {
  return all({option("heads", "integer", "", "The query heads"), option("head_size", "integer", "", "Their size"),
              optional(option("groups", "integer", "", "The heads of keys and values, by default as many")),
              flag("interleaved", "Each group's q, k and v lie together"), angles(), scores(),
              optional(all({under("q_norm", norm()), under("k_norm", norm()),
                            option("qk_l2_eps", "number", "", "Divides each head of q and k by its length")})),
              flag("qk_norm_before_rope", "Heads are normalized before they are turned"),
              flag("qk_norm_across_heads", "q_norm and k_norm take all of a token's heads together"),
              flag("angles_by_token", "The angles are [tokens, width], sequence by sequence; not over a cache"),
              option("rope_scale", "number", "1", "Multiplies the turned channels; not over a cache")});
}

Fields expert_weights() {
  auto kept = [](const std::string& name) {
    return under(name, all({input("", "Codes from grouped_quantize"), input("scale_inv", "Their scales")}));
  };
  const Fields stored =
      all({flag("weight.quantized_only", "weight.rowwise is all experts' rows, as quantize gives them"),
           flag("weight.transposed", "Those are the rows of [experts, in, out]"),
           under("weight.rowwise", all({scheme(), input("block_scales", "The scales of their blocks")}))});
  return all(
      {input("weight", "[experts, out, in]"),
       optional(all({input("weight.<n>", "Each expert's values; weight then only shapes their gradient"),
                     input("bias", "[experts, out]"), flag("recast", "The backward pass casts the weight again"),
                     input("scaling", "float32 [2, 3 * experts]"), kept("weight.rowwise"), kept("weight.columnwise"),
                     weight_checksum(), stored, main_grad(), operand_quantizers()}))});
}

Fields routing() {
  return all(
      {option("topk", "integer", "", "The experts of each token"),
       option("score_function", "softmax|sigmoid|sqrtsoftplus", "softmax", "Turns logits into scores"),
       flag("pre_softmax", "The softmax comes before the choice"),
       option("scaling_factor", "number", "1", "Multiplies the probabilities"),
       optional(
           all({option("normalize", "flag", "", "Scores other than a softmax's add up to 1; by default if topk > 1"),
                option("groups", "integer", "", "Groups of experts"),
                option("group_best", "integer", "", "The best experts that rank a group; by default topk / group_topk"),
                option("group_topk", "integer", "", "The groups that a token may use"),
                input("expert_bias", "[experts], added to the scores for the choice alone")}))});
}

Fields router() {
  return all({input("router.weight", "[experts, in]"), routing(),
              option("router.precision", "summed|rounded|float32", "summed",
                     "The logits are float32 sums, are rounded to the compute dtype, or have float32 factors too"),
              optional(all({input("router.bias", "[experts]"),
                            option("aux_loss_coeff", "number", "", "Asks for the balancing loss"),
                            output("aux_loss", "A float32 scalar")})),
              output("counts", "int32 [experts]: the tokens of each")});
}

}  // namespace octavo::fields
