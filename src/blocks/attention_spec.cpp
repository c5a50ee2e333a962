#include "blocks/attention_spec.h"

#include "ops/copy.h"

namespace octavo {
namespace {

Tensor read_mask(Call& call, const std::string& name) {
  if (!call.has(name)) return {};
  Tensor mask = call.input(name);
  if (mask.dtype != DType::kBool) fail(OCTAVO_INVALID_DTYPE, name, " must have dtype bool, got ", mask.dtype);
  call.builder().allow_any_address(mask);
  return mask;
}

// [batch, length], from that or from [batch, 1, 1, length].
Tensor read_padding(Call& call, const std::string& name, const Sequences& lines) {
  Tensor mask = read_mask(call, name);
  const Shape full{lines.batch, 1, 1, lines.length}, flat{lines.batch, lines.length};
  require(mask.shape == full || mask.shape == flat, "the padding mask ", name, " must have shape ", full, ", got ",
          mask.shape);
  mask.shape = flat;
  mask.strides = {mask.strides.front(), mask.strides.back()};
  return mask;
}

// A tensor that broadcasts to `scores`, with four axes.
Tensor like_scores(const std::string& name, Tensor tensor, const Shape& scores) {
  if (!tensor) return tensor;
  const Shape given = tensor.shape;
  while (tensor.rank() < scores.size()) {
    tensor.shape.insert(tensor.shape.begin(), 1);
    tensor.strides.insert(tensor.strides.begin(), 0);
  }
  bool fits = tensor.rank() == scores.size();
  for (size_t axis = 0; fits && axis < scores.size(); ++axis) {
    fits = tensor.shape[axis] == 1 || tensor.shape[axis] == scores[axis];
  }
  require(fits, name, " must broadcast to [batch, heads, queries, keys] = ", scores, ", got shape ", given);
  return tensor;
}

void read_lengths(Call& call, const std::string& block, AttentionSpec& spec, const Sequences& query_lines,
                  const Sequences& key_lines) {
  spec.queries = read_sequences(call, block, "_q", query_lines);
  const std::string key_sums = within(block, "cu_seqlens_kv"), key_padding = within(block, "padding_kv");
  if (call.has(key_sums) || call.has(key_padding)) {
    require(static_cast<bool>(spec.queries.spans), "the queries' lengths are required along with the keys'");
    spec.keys = read_sequences(call, block, "_kv", key_lines);
    require(spec.keys.batch == spec.queries.batch, key_sums, " must describe the queries' ", spec.queries.batch,
            " sequences, got ", spec.keys.batch);
  } else if (spec.queries.spans) {
    require(key_lines.length == query_lines.length, "input ", key_sums, " or ", key_padding, " is required for ",
            query_lines.length, " queries and ", key_lines.length, " keys");
    spec.keys = spec.queries;
  } else {
    spec.keys = key_lines;
  }
}

void read_terms(Call& call, const std::string& block, AttentionSpec& spec, int64_t heads) {
  const std::string mask = within(block, "attention_mask"), bias = within(block, "attention_bias");
  for (const std::string& name : {mask, bias}) {
    require(!(spec.queries.packed && call.has(name)), name, " needs the layout sbhd or bshd, got thd");
  }
  const Shape scores{spec.queries.batch, heads, spec.queries.length, spec.keys.length};
  spec.hidden = like_scores(mask, read_mask(call, mask), scores);
  if (call.has(bias)) {
    spec.bias = like_scores(bias, call.floats(bias), scores);
    spec.bias_before_scale = call.options().flag(within(block, "pre_scale_bias"));
  }
  spec.alibi = call.options().flag(within(block, "alibi"));
  if (const std::string name = within(block, "alibi_slopes"); spec.alibi && call.has(name)) {
    const Tensor slopes = call.floats(name);
    const Shape shared{heads}, own{spec.queries.batch, heads};
    require(slopes.shape == shared || slopes.shape == own, name, " must have shape ", shared, " or ", own, ", got ",
            slopes.shape);
    spec.slopes = dense(call.builder(), slopes, DType::kFloat32);
  }
  if (const std::string name = within(block, "softmax_offset"); call.has(name)) {
    const Tensor sinks = call.floats(name);
    require(sinks.shape == Shape{heads}, name, " must have shape [", heads, "], got ", sinks.shape);
    spec.sinks = dense(call.builder(), sinks, DType::kFloat32);
  }
  spec.sink = spec.sinks || call.options().flag(within(block, "off_by_one"));
}

}  // namespace

TokenOrder::TokenOrder(Options& options)
    : layout_(options.choice<Layout>("layout",
                                     {{"sbhd", Layout::kSbhd}, {"bshd", Layout::kBshd}, {"thd", Layout::kThd}})) {}

Shape TokenOrder::token_axes(const std::string& name, const Shape& shape) const {
  if (packed()) {
    require(shape.size() == 2 || (shape.size() == 3 && (shape[0] == 1 || shape[1] == 1)), name,
            " must have shape [tokens, features] in the layout thd, got ", shape);
    return {count_elements(Shape(shape.begin(), shape.end() - 1))};
  }
  require(shape.size() == 3, name, " must have three axes (sequence and batch, then features), got shape ", shape);
  return {shape[0], shape[1]};
}

Tensor TokenOrder::batch_first(const Tensor& tensor) const {
  if (packed()) return tensor.split_axis(0, 1, tensor.shape[0]);
  return sequence_first() ? tensor.swap_axes(0, 1) : tensor;
}

Tensor TokenOrder::by_position(const Tensor& matrix, const Shape& token_axes) const {
  return batch_first(packed() ? matrix : matrix.split_axis(0, token_axes[0], token_axes[1]));
}

Sequences TokenOrder::full_lines(const Shape& token_axes) const {
  if (!packed()) return Sequences::full(token_axes[sequence_first() ? 1 : 0], token_axes[sequence_first() ? 0 : 1]);
  Sequences line = Sequences::full(1, token_axes[0]);
  line.packed = true;
  return line;
}

Sequences read_sequences(Call& call, const std::string& block, const char* side, const Sequences& lines) {
  const std::string sums = within(block, text("cu_seqlens", side)), padding = within(block, text("padding", side));
  GivenLengths given{side};
  if (lines.packed || call.has(sums)) {
    const Shape shape = call.input(sums).shape;
    require(shape.size() == 1 && shape[0] > 0, sums, " must have shape [batch + 1], got ", shape);
    given.sums = call.state(sums, DType::kInt32, lines.packed ? shape : Shape{lines.batch + 1});
    if (lines.packed) given.offsets = call.state(sums + "_padded", DType::kInt32, shape);
  } else if (call.has(padding)) {
    given.padding = read_padding(call, padding, lines);
  } else {
    return lines;
  }
  return measure_sequences(call.builder(), lines, given);
}

AttentionSpec read_attention(Call& call, const std::string& block, const Sequences& query_lines,
                             const Sequences& key_lines, int64_t heads) {
  Options& options = call.options();
  AttentionSpec spec{.left = options.integer(within(block, "window_left"), -1, kMaxElements, -1),
                     .right = options.integer(within(block, "window_right"), -1, kMaxElements, -1),
                     .bottom_right = options.flag(within(block, "bottom_right")),
                     .dropout = call.dropout(within(block, "attention_dropout")),
                     .second_stream = !block.empty(),
                     .deterministic = options.flag(within(block, "deterministic")),
                     .fp8 = options.flag("fp8_dpa") && !options.flag("calibrate"),
                     .varying_lengths = options.flag(within(block, "varying_lengths")),
                     .differentiable = call.differentiable()};
  if (const std::string key = within(block, "softmax_scale"); options.has(key)) {
    spec.scale = static_cast<float>(options.real(key, -kLargestFloat, kLargestFloat));
  }
  read_lengths(call, block, spec, query_lines, key_lines);
  read_terms(call, block, spec, heads);
  return spec;
}

void give_gradients(Call& call, const std::string& block, const Attention::Gradients& gradients) {
  if (gradients.bias) call.gradient(call.input(within(block, "attention_bias")), gradients.bias);
  if (gradients.sinks) call.gradient(call.input(within(block, "softmax_offset")), gradients.sinks);
}

}  // namespace octavo
