// Requests for attention, and for the layers around it.
#include <algorithm>

#include "generator.h"

namespace octavo::fuzz {

void Generator::layout() {
  batch_ = few();
  option("layout", {"sbhd", "bshd", "thd"});
}

Sizes Generator::sequences(int64_t length) {
  const std::string& layout = request_.options["layout"];
  return layout == "thd" ? Sizes{length} : (layout == "sbhd" ? Sizes{length, batch_} : Sizes{batch_, length});
}

void Generator::lengths(const std::string& prefix, const std::string& side, int64_t length) {
  if (request_.options["layout"] == "thd" || rarely()) {
    add(prefix + "cu_seqlens" + side, kInt32, {plus(batch_, 1)});
    if (rarely()) add(prefix + "cu_seqlens" + side + "_padded", kInt32, {plus(batch_, 1)});
  } else if (rarely()) {
    add(prefix + "padding" + side, kBool, {batch_, length});
  }
}

void Generator::angles(const std::string& name, int64_t length, int64_t head_size) {
  add(name, kFloat32, {rarely() ? size() : length, !regular_ && maybe() ? size() : head_size / 2 * 2});
  flags("", {"rope_interleaved"});
}

void Generator::scores(const std::string& prefix, int64_t heads, int64_t queries, int64_t keys) {
  lengths(prefix, "_q", queries);
  lengths(prefix, "_kv", keys);
  if (maybe()) option(prefix + "window_right", maybe() ? size() : 0);
  if (rarely()) option(prefix + "window_left", size());
  if (rarely()) option(prefix + "softmax_scale", {"0", "-1", "3e38"});
  if (rarely()) option(prefix + "softcap", {"30", "1e-3", "1e3", "0"});
  rate(prefix + "attention_dropout");
  flags("", {"fp8_dpa"});
  flags(prefix,
        {"bottom_right", "deterministic", "alibi", "off_by_one", "pre_scale_bias", "max_logits", "varying_lengths"});
  if (rarely()) operand(prefix + "attention_bias", {maybe() ? 1 : batch_, maybe() ? 1 : heads, queries, keys});
  if (rarely()) {
    add(prefix + "attention_mask", kBool, {maybe() ? 1 : batch_, 1, queries, keys});
    flags(prefix, {"trusted_mask"});
  }
  if (rarely()) add(prefix + "alibi_slopes", kFloat32, {heads});
  if (rarely()) operand(prefix + "softmax_offset", {heads});
}

void Generator::rope() {
  const int64_t length = size();
  const int64_t head_size = size_of_head();
  layout();
  operand("x", joined(sequences(length), {few(), head_size}));
  angles("angles", length, head_size);
  lengths("", "", length);
  if (rarely()) add("start_positions", pick({kInt64, kInt32}), {batch_});
}

void Generator::attention() {
  const int64_t queries = size();
  const int64_t keys = maybe() ? size() : queries;
  const int64_t groups = few();
  const int64_t heads = times(groups, few());
  const int64_t head_size = size_of_head();
  layout();
  operand("q", joined(sequences(queries), {heads, head_size}));
  operand("k", joined(sequences(keys), {groups, head_size}));
  operand("v", joined(sequences(keys), {groups, rarely() ? size() : head_size}));
  scores("", heads, queries, keys);
}

void Generator::cached_attention() {
  const int64_t groups = few(), head_size = pick<int64_t>({8, 16, size_of_head()}), pages = few(), page_size = size();
  layout();
  const int64_t rows = pick<int64_t>({3, few(), batch_}), length = size(), table = few();
  const Sizes tokens = sequences(length);
  add("q", dtype_, joined(tokens, {times(groups, few()), head_size}));
  for (const char* name : {"k", "v"}) add(name, dtype_, joined(tokens, {groups, head_size}));
  for (const char* name : {"cache.keys", "cache.values"}) add(name, dtype_, {pages, page_size, groups, head_size});
  add("cache.spans", kInt32, {rows, 3});
  add("cache.table", kInt32, {rows, table});
  option("window_right", 0);
  if (rarely()) add("attention_mask", kBool, {1, 1, length, times(table, page_size)});
  if (rarely()) option("softcap", {"30", "1e-3"});
  if (maybe()) add("query_angles", kFloat32, {size(), 8});
}

void Generator::attention_weights(const std::string& prefix, int64_t queries, int64_t width, bool cross) {
  const int64_t groups = few();
  const int64_t heads = times(groups, few());
  const int64_t head_size = size_of_head();
  const int64_t keys = cross ? size() : queries;
  option(prefix + "heads", heads);
  option(prefix + "groups", groups);
  option(prefix + "head_size", head_size);
  flags(prefix, {"interleaved", "qk_norm_before_rope"});
  const int64_t query_rows = times(heads, head_size);
  const int64_t key_value_rows = times(times(2, groups), head_size);
  if (cross) {
    operand("encoder_output", joined(sequences(keys), {width}));
    weights(prefix + "query.", query_rows, width, maybe());
    weights(prefix + "key_value.", key_value_rows, width);
  } else {
    weights(prefix + "qkv.", plus(query_rows, key_value_rows), width, maybe());
  }
  weights(prefix + "proj.", width, query_rows);
  if (maybe()) {
    angles(prefix + "query_angles", std::max(queries, keys), head_size);
    if (rarely()) option(prefix + "rope_scale", {"1.2", "0"});
    if (rarely()) {
      option(prefix + "angles_by_token", 1);
      add(prefix + "query_angles", kFloat32, {times(queries, few()), 2});
    }
    request_.inputs[prefix + "key_angles"] = request_.inputs[prefix + "query_angles"];
  }
  if (rarely()) option(prefix + "qk_l2_eps", {"1e-6", "0"});
  if (regular_ && maybe()) {  // as in Qwen3, whose norms share the kernel of the rotation
    option(prefix + "qk_norm_before_rope", 1);
    for (const char* side : {"q_norm.", "k_norm."}) {
      operand(prefix + side + "gamma", {head_size});
      option(prefix + side + "normalization", {"RMSNorm"});
    }
  } else if (rarely()) {
    const bool across = maybe();
    option(prefix + "qk_norm_across_heads", across ? 1 : 0);
    norm(prefix + "q_norm.", across ? query_rows : head_size);
    norm(prefix + "k_norm.", across ? times(groups, head_size) : head_size);
  }
  scores(prefix, heads, queries, keys);
}

void Generator::layer() {
  const int64_t length = size();
  const int64_t width = size();
  const bool whole = request_.op == "transformer_layer";
  layout();
  operand("x", joined(sequences(length), {width}));
  recipe();
  attention_weights("", length, width, !whole && rarely());
  flags("", {"return_normed", "parallel", "normed_residual"});
  if (!whole) return;
  if (rarely()) attention_weights("cross.", length, width, true);
  mlp_weights(width);
  if (rarely()) norm("output.", width);
  rate("hidden_dropout");
  rate("drop_path");
}

}  // namespace octavo::fuzz
