#include "requests.h"

#include <algorithm>
#include <utility>

namespace octavo::fuzz {
namespace {

constexpr DLDataType kFloat32{kDLFloat, 32, 1}, kFloat16{kDLFloat, 16, 1}, kBFloat16{kDLBfloat, 16, 1};
constexpr DLDataType kE4M3{kDLFloat8_e4m3fn, 8, 1}, kE5M2{kDLFloat8_e5m2, 8, 1}, kUInt8{kDLUInt, 8, 1};
constexpr DLDataType kInt32{kDLInt, 32, 1}, kInt64{kDLInt, 64, 1}, kBool{kDLBool, 8, 1};

constexpr int64_t two_to(int power) { return int64_t{1} << power; }

// Absurd sizes may wrap here, which makes them no less absurd.
int64_t times(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}
int64_t plus(int64_t a, int64_t b) { return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b)); }

Sizes joined(Sizes first, const Sizes& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

using Words = std::initializer_list<const char*>;

// When the bytes run out, every choice is the first and nothing optional is added.
class Generator {
 public:
  explicit Generator(std::span<const uint8_t> bytes) : bytes_(bytes) {}

  struct Op {
    const char* name;
    void (Generator::*fill)();
  };
  static std::vector<Op> ops() {
    return {{"quantize", &Generator::elementwise},
            {"dequantize", &Generator::dequantize},
            {"gemm", &Generator::gemm},
            {"norm", &Generator::elementwise},
            {"activation", &Generator::elementwise},
            {"combine", &Generator::elementwise},
            {"rope", &Generator::rope},
            {"attention", &Generator::attention},
            {"cached_attention", &Generator::cached_attention},
            {"update_scales", &Generator::update_scales},
            {"orthogonalize", &Generator::orthogonalize},
            {"orthogonalize_shard", &Generator::orthogonalize},
            {"update", &Generator::update},
            {"l2_norm", &Generator::l2_norm},
            {"cross_entropy", &Generator::loss},
            {"linear_cross_entropy", &Generator::loss},
            {"grouped_quantize", &Generator::grouped},
            {"grouped_linear", &Generator::grouped},
            {"grouped_mlp", &Generator::grouped},
            {"route", &Generator::route},
            {"balance_loss", &Generator::route},
            {"permute", &Generator::permute},
            {"unpermute", &Generator::permute},
            {"router", &Generator::grouped},
            {"moe", &Generator::grouped},
            {"sequential", &Generator::sequential},
            {"linear", &Generator::linear},
            {"mlp", &Generator::mlp},
            {"multihead_attention", &Generator::layer},
            {"transformer_layer", &Generator::layer}};
  }

  Request make() {
    const std::vector<Op> all = ops();
    const Op op = all[below(all.size())];
    request_.op = op.name;
    dtype_ = pick({kFloat32, kBFloat16, kFloat16});
    hollow_ = chance(80);
    absurdity_ = hollow_ ? 128 : pick({0, 0, 32, 96});
    gradients_ = pick({256, 0, 128});
    const size_t damages = pick({0, 0, 0, 1, 2, 4});
    if (rarely()) option("dtype", {"bfloat16", "float16", "float32"});
    if (rarely()) option("wgrad", {"delayed", "alone"});
    add("seed", kInt64, {2});
    (this->*op.fill)();
    for (size_t count = 0; count < damages; ++count) damage();
    return request_;
  }

 private:
  size_t below(size_t count) { return used_ < bytes_.size() ? bytes_[used_++] % count : 0; }
  std::string any_name() {
    std::string name(below(24), ' ');
    for (char& letter : name) letter = static_cast<char>(1 + below(255));
    return name;
  }
  template <class T>
  T pick(std::initializer_list<T> choices) {
    return choices.begin()[below(choices.size())];
  }
  bool chance(size_t in_256) { return below(256) + in_256 >= 256; }
  bool maybe() { return chance(128); }
  bool rarely() { return chance(40); }

  int64_t absurd() {
    return pick<int64_t>({0, two_to(20), two_to(22), two_to(31) - 1, two_to(31), two_to(32) + 2, two_to(40), two_to(43),
                          two_to(44), two_to(44) + 1, two_to(62), INT64_MAX, INT64_MIN, -1});
  }
  // Beside an empty axis a huge one makes a tensor that is small enough to run.
  int64_t extreme() { return hollow_ ? pick<int64_t>({0, 0, two_to(30), two_to(36)}) : absurd(); }
  int64_t few() { return chance(absurdity_) ? extreme() : pick({2, 1, 3, 0}); }
  int64_t size() { return chance(absurdity_) ? extreme() : pick({16, 1, 2, 0, 7, 8, 18, 32, 33, 64, 130}); }
  Sizes tokens() { return maybe() ? Sizes{size(), few()} : (rarely() ? Sizes{} : Sizes{size()}); }

  void option(const std::string& key, Words values) { request_.options[key] = pick(values); }
  void option(const std::string& key, int64_t value) { request_.options[key] = std::to_string(value); }
  void flags(const std::string& prefix, Words keys) {
    for (const char* key : keys) {
      if (chance(80)) option(prefix + key, {"1", "0"});
    }
  }
  void rate(const std::string& key) {
    if (rarely()) option(key, {"0.25", "1", "1e-30"});
  }

  void add(const std::string& name, DLDataType dtype, const Sizes& shape) { request_.inputs[name] = {dtype, shape}; }
  void operand(const std::string& name, const Sizes& shape) {
    request_.inputs[name] = {dtype_, shape, {}, chance(gradients_)};
  }

  void quantizer(const std::string& prefix, const std::string& scheme) {
    request_.options[prefix + "format"] = scheme == "nv" ? "e2m1" : pick({"e4m3", "e5m2"});
    request_.options[prefix + "scheme"] = scheme;
    flags(prefix, {"power_of_two", "square", "row_scaled"});
    if (rarely()) option(prefix + "margin", {"1", "24", "-24"});
    if (rarely()) option(prefix + "amax_epsilon", {"1e-3", "3e38"});
  }
  std::string scheme() { return pick({"tensor", "row", "block", "mx", "nv"}); }

  void recipe() {
    if (request_.op != "update_scales" && !chance(190)) return;
    const std::string shared = scheme();
    for (const char* prefix : {"input.", "weight.", "gradient."}) quantizer(prefix, chance(10) ? scheme() : shared);
    delayed_ = shared == "tensor" && maybe();
    if (maybe()) request_.options["input.hadamard"] = request_.options["gradient.hadamard"] = "1";
    flags("", {"gradient.stochastic", "fprop.fast_accumulation", "record_amax"});
    if (delayed_ && rarely()) option("calibrate", 1);
    if (rarely()) option("backward", {"high_precision", "dequantized"});
  }

  void norm(const std::string& prefix, int64_t width) {
    operand(prefix + "gamma", {width});
    if (maybe()) operand(prefix + "beta", {width});
    option(prefix + "normalization", {"LayerNorm", "RMSNorm", "LayerNorm", "RMSNorm", "L2Normalization"});
    if (rarely()) option(prefix + "eps", {"0", "3e38"});
    flags(prefix, {"zero_centered_gamma"});
  }

  // How many features go in for each that comes out.
  int64_t activation(const std::string& prefix = "") {
    const bool gated = maybe();
    option(prefix + "activation",
           gated ? Words{"swiglu", "geglu", "clamped_swiglu", "glu"} : Words{"gelu", "relu", "srelu"});
    return gated ? 2 : 1;
  }

  void weights(const std::string& prefix, int64_t out, int64_t in, bool normed = false) {
    if (rarely()) {
      operand(prefix + "weight.0", {out / 3, in});
      operand(prefix + "weight.1", {out - out / 3, in});
    } else {
      operand(prefix + "weight", {out, in});
      if (rarely()) request_.inputs[prefix + "main_grad"] = {kFloat32, {out, in}, {}, true};
    }
    if (maybe()) operand(prefix + "bias", {out});
    if (delayed_) add(prefix + "scaling", kFloat32, {2, 3});
    if (normed) norm(prefix, in);
  }

  void elementwise() {
    const int64_t width = size();
    const Sizes shape = joined(tokens(), {width});
    operand("x", shape);
    if (request_.op == "norm") norm("", width);
    if (request_.op == "activation") activation();
    if (request_.op == "combine") {
      if (maybe()) operand("bias", {width});
      if (maybe()) operand("residual", shape);
      rate("dropout");
    }
    if (request_.op != "quantize" && maybe()) return;
    quantizer("", scheme());
    flags("", {"rowwise", "columnwise", "hadamard", "stochastic"});
    if (rarely()) add("scale", kFloat32, {1});
    for (const char* amax : {"amax", "rowwise.amax", "columnwise.amax"}) {
      if (rarely()) add(amax, kFloat32, {1});
    }
  }

  // The scales get their shapes from the errors that say what they must be.
  void codes(const std::string& name, const std::string& scheme, int64_t depth) {
    const int64_t rows = times(few(), pick({128, 32, 16}));
    add(name, scheme == "nv" ? kUInt8 : pick({kE4M3, kE5M2}), {rows, depth});
    add(name + ".scale_inv", kFloat32, {1});
    add(name + ".block_scales", kFloat32, {1});
    request_.options[name + ".scheme"] = scheme;
    flags(name + ".", {"square", "row_scaled", "power_of_two"});
    if (maybe()) option(name + ".rows", size());
    option("dtype", {"float32", "bfloat16"});
  }

  void dequantize() {
    codes("x", scheme(), times(few(), pick({128, 32, 16})));
    if (maybe()) option("x.columns", size());
  }

  void gemm() {
    if (maybe()) {
      const std::string shared = scheme();
      const int64_t depth = times(few(), pick({128, 32, 16}));
      codes("a", shared, depth);
      codes("b", rarely() ? scheme() : shared, depth);
    } else {
      const int64_t depth = size();
      add("a", dtype_, {size(), depth});
      add("b", dtype_, {size(), depth});
    }
    if (maybe()) add("bias", dtype_, {1});
    if (maybe()) add("residual", dtype_, {1});
  }

  void update_scales() {
    const int64_t history = size();
    recipe();
    option("history", history);
    flags("", {"most_recent"});
    for (size_t state = pick({1, 2, 5}); state-- > 0;) {
      add("state." + std::to_string(state), kFloat32, {plus(history, 1), 3});
    }
  }

  void orthogonalize() {
    const int64_t batch = few(), rows = size(), columns = size();
    add("x", dtype_, {batch, rows, columns});
    flags("", {"accurate"});
    if (maybe()) option("steps", {"1", "2", "7"});
    if (maybe()) option("coefficients", {"simple", "polar_express", "cans", "aol"});
    if (request_.op == "orthogonalize") return;
    option("split", {"columns"});
    const int stage = pick({0, 1, 2, 3});
    option("stage", stage);
    if (stage == 1) add("norms", kFloat32, {batch});
    if (stage < 2) return;
    const int64_t side = plus(rows, 7) / 8 * 8;
    add("state", side > 32 ? kFloat16 : kFloat32, {batch, side, plus(columns, 7) / 8 * 8});
    add("gram", kFloat32, {batch, times(side, plus(side, 1)) / 2});
  }

  void update() {
    const std::string rule = request_.options["rule"] = pick({"adam", "sgd", "momentum", "scale"});
    const bool adam = rule == "adam", descends = adam || rule == "sgd";
    if (descends) option("lr", {"0.1", "0"});
    if (descends) flags("", {"follow_param"});
    if (adam) add("step", kInt32, {1});
    if (!adam && rule != "scale") option("momentum", {"0.9"});
    for (size_t number = pick({1, 2, 5}); number-- > 0;) {
      const int64_t elements = size();
      auto part = [&](const std::string& kind, DLDataType dtype, bool scaled = false) {
        const std::string name = kind + "." + std::to_string(number);
        add(name, dtype, {elements});
        if (scaled) add(name + ".scale_inv", kFloat32, {plus(elements, 255) / 256});
      };
      part("gradient", dtype_), part("param", dtype_);
      if (descends && maybe()) part("master", pick({kFloat32, kBFloat16}));
      if (rule != "scale") part("first", pick({kFloat32, kBFloat16}));
      if (adam && rarely()) add("missed." + std::to_string(number), kInt32, {1});
      if (adam) part("second", pick({kFloat16, kUInt8}), true);
    }
  }

  void l2_norm() {
    for (size_t number = pick({1, 2, 5}); number-- > 0;) add("x." + std::to_string(number), dtype_, tokens());
  }

  void loss() {
    const Sizes rows = tokens();
    const int64_t width = size();
    operand("x", joined(rows, {width}));
    add("target", pick({kInt64, kInt32}), rows);
    rate("label_smoothing");
    flags("", {"mean"});
    if (rarely()) option("ignore_index", absurd());
    if (request_.op == "cross_entropy") return;
    weights("", size(), width);
    if (maybe()) option("chunk_logits", size());
  }

  void linear() {
    const int64_t width = size();
    operand("x", joined(tokens(), {width}));
    recipe();
    weights("", size(), width, maybe());
    flags("", {"return_normed"});
  }

  void mlp_weights(int64_t width) {
    const int64_t hidden = size();
    weights("fc1.", times(hidden, activation()), width, maybe());
    weights("fc2.", width, hidden);
  }

  void mlp() {
    const int64_t width = size();
    operand("x", joined(tokens(), {width}));
    recipe();
    mlp_weights(width);
    flags("", {"return_normed"});
  }

  void expert_weights(const std::string& prefix, int64_t experts, int64_t out, int64_t in) {
    operand(prefix + "weight", {experts, out, in});
    for (int64_t part = rarely() && experts < 4 ? experts : 0; part > 0; --part) {
      add(prefix + "weight." + std::to_string(part - 1), dtype_, {out, in});
    }
    if (rarely()) request_.inputs[prefix + "main_grad"] = {pick({kFloat32, dtype_}), {experts, out, in}, {}, true};
    if (maybe()) operand(prefix + "bias", {experts, out});
    if (delayed_) add(prefix + "scaling", kFloat32, {2, times(experts, 3)});
  }

  void routing(int64_t experts) {
    option("topk", pick({1, 2, 3}));
    option("score_function", {"softmax", "sigmoid", "sqrtsoftplus"});
    flags("", {"pre_softmax", "scores"});
    if (rarely()) option("groups", few()), option("group_topk", few());
    if (rarely()) add("expert_bias", kFloat32, {experts});
    if (maybe()) option("aux_loss_coeff", {"0.01", "3e38"});
  }

  void grouped() {
    const std::string& op = request_.op;
    const int64_t experts = few(), width = size(), hidden = size();
    recipe();
    if (op == "grouped_quantize") quantizer("", scheme());
    if (op != "grouped_quantize") operand("x", joined(tokens(), {width}));
    add("counts", pick({kInt32, kInt64}), {experts});
    if (op == "grouped_quantize" || op == "grouped_linear") return expert_weights("", experts, hidden, width);
    const std::string prefix = op == "moe" ? "experts." : "";
    if (op != "grouped_mlp") operand("router.weight", {experts, width}), routing(experts);
    if (op == "router") return;
    if (op == "moe" && rarely()) mlp_weights(width);
    expert_weights(prefix + "fc1.", experts, times(hidden, activation()), width);
    expert_weights(prefix + "fc2.", experts, width, hidden);
  }

  void route() {
    const int64_t experts = size();
    operand(request_.op == "route" ? "logits" : "scores", joined(tokens(), {experts}));
    if (request_.op == "route") return routing(experts);
    add("counts", pick({kInt32, kInt64, dtype_}), {experts});
    option("factor", {"1", "3e38"});
  }

  void permute() {
    const int64_t count = size(), slots = few(), rows = size(), width = size();
    operand("x", {request_.op == "permute" ? count : rows, width});
    add("positions", kInt32, {count, slots});
    if (request_.op == "permute") return option("rows", rows);
    if (maybe()) operand("probs", {count, slots});
    if (rarely()) operand("residual", {count, width});
  }

  void layout() {
    batch_ = few();
    option("layout", {"sbhd", "bshd", "thd"});
  }
  Sizes sequences(int64_t length) {
    const std::string& layout = request_.options["layout"];
    return layout == "thd" ? Sizes{length} : (layout == "sbhd" ? Sizes{length, batch_} : Sizes{batch_, length});
  }

  void lengths(const std::string& prefix, const std::string& side, int64_t length) {
    if (request_.options["layout"] == "thd" || rarely()) {
      add(prefix + "cu_seqlens" + side, kInt32, {plus(batch_, 1)});
      if (rarely()) add(prefix + "cu_seqlens" + side + "_padded", kInt32, {plus(batch_, 1)});
    } else if (rarely()) {
      add(prefix + "padding" + side, kBool, {batch_, length});
    }
  }

  void angles(const std::string& name, int64_t length, int64_t head_size) {
    add(name, kFloat32, {rarely() ? size() : length, maybe() ? size() : head_size / 2 * 2});
    flags("", {"rope_interleaved"});
  }

  void scores(const std::string& prefix, int64_t heads, int64_t queries, int64_t keys) {
    lengths(prefix, "_q", queries);
    lengths(prefix, "_kv", keys);
    if (maybe()) option(prefix + "window_right", maybe() ? size() : 0);
    if (rarely()) option(prefix + "window_left", size());
    if (rarely()) option(prefix + "softmax_scale", {"0", "-1", "3e38"});
    rate(prefix + "attention_dropout");
    flags("", {"fp8_dpa"});
    flags(prefix,
          {"bottom_right", "deterministic", "alibi", "off_by_one", "pre_scale_bias", "max_logits", "varying_lengths"});
    if (rarely()) operand(prefix + "attention_bias", {maybe() ? 1 : batch_, maybe() ? 1 : heads, queries, keys});
    if (rarely()) add(prefix + "attention_mask", kBool, {maybe() ? 1 : batch_, 1, queries, keys});
    if (rarely()) add(prefix + "alibi_slopes", kFloat32, {heads});
    if (rarely()) operand(prefix + "softmax_offset", {heads});
  }

  void rope() {
    const int64_t length = size();
    const int64_t head_size = size();
    layout();
    operand("x", joined(sequences(length), {few(), head_size}));
    angles("angles", length, head_size);
    lengths("", "", length);
    if (rarely()) add("start_positions", pick({kInt64, kInt32}), {batch_});
  }

  void attention() {
    const int64_t queries = size();
    const int64_t keys = maybe() ? size() : queries;
    const int64_t groups = few();
    const int64_t heads = times(groups, few());
    const int64_t head_size = size();
    layout();
    operand("q", joined(sequences(queries), {heads, head_size}));
    operand("k", joined(sequences(keys), {groups, head_size}));
    operand("v", joined(sequences(keys), {groups, rarely() ? size() : head_size}));
    scores("", heads, queries, keys);
  }

  void cached_attention() {
    const int64_t groups = few(), head_size = pick<int64_t>({8, 16, size()}), pages = few(), page_size = size();
    const int64_t rows = pick<int64_t>({3, few()});
    layout();
    const Sizes tokens = sequences(size());
    add("q", dtype_, joined(tokens, {times(groups, few()), head_size}));
    for (const char* name : {"k", "v"}) add(name, dtype_, joined(tokens, {groups, head_size}));
    for (const char* name : {"cache.keys", "cache.values"}) add(name, dtype_, {pages, page_size, groups, head_size});
    add("cache.spans", kInt32, {rows, 3});
    add("cache.table", kInt32, {rows, few()});
    option("window_right", 0);
    if (maybe()) add("query_angles", kFloat32, {size(), 8});
  }

  void attention_weights(const std::string& prefix, int64_t queries, int64_t width, bool cross) {
    const int64_t groups = few();
    const int64_t heads = times(groups, few());
    const int64_t head_size = size();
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
      request_.inputs[prefix + "key_angles"] = request_.inputs[prefix + "query_angles"];
    }
    if (rarely()) option(prefix + "qk_l2_eps", {"1e-6", "0"});
    if (rarely()) {
      norm(prefix + "q_norm.", head_size);
      norm(prefix + "k_norm.", head_size);
    }
    scores(prefix, heads, queries, keys);
  }

  void layer() {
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

  void sequential() {
    const int64_t length = size();
    int64_t width = size(), count = 0;
    layout();
    const Sizes lines = sequences(length);
    operand("x", joined(lines, {width}));
    recipe();
    const std::string description = blocks(lines, width, count, 0);
    request_.options["blocks"] = rarely() ? any_name() : description;
  }

  // Blocks for an input of `width` features, which becomes that of their result. `count` numbers their names.
  std::string blocks(const Sizes& lines, int64_t& width, int64_t& count, int depth) {
    std::string description;
    for (size_t left = below(5); left-- > 0;) {
      description += (description.empty() ? "" : ",") + block(lines, width, count, depth);
    }
    return description;
  }

  // Blocks that end as wide as they began.
  std::string branch(const Sizes& lines, int64_t width, int64_t& count, int depth) {
    int64_t inner = width;
    std::string description = blocks(lines, inner, count, depth + 1);
    if (inner == width) return description;
    const std::string name = "b" + std::to_string(count++);
    weights(name + ".", width, inner);
    return description + ",linear:" + name;
  }

  std::string block(const Sizes& lines, int64_t& width, int64_t& count, int depth) {
    const std::string name = "b" + std::to_string(count++), prefix = name + ".";
    switch (below(depth < 3 ? 11 : 9)) {
      case 0:
        norm(prefix, width);
        return "norm:" + name;
      case 1: {
        const int64_t in = std::exchange(width, size());
        weights(prefix, width, in);
        return "linear:" + name;
      }
      case 2:
        width /= activation(prefix);
        flags(prefix, {"save_hidden_in_fp8"});
        return "activation:" + name;
      case 3: {
        const int64_t heads = few(), head_size = size(), in = std::exchange(width, times(heads, head_size));
        weights(prefix + "qkv.", times(3, width), in);
        option(prefix + "heads", heads);
        option(prefix + "head_size", head_size);
        lengths(prefix, "_q", lines[0]);
        return "linear:" + prefix + "qkv,attention:" + name;
      }
      case 4:
        option(name, {"0.25", "1", "0"});
        return "dropout:" + name;
      case 5:
        rate(prefix + "drop_path");
        return "drop_path:" + name;
      case 6:
        operand(prefix + "bias", {width});
        return "bias:" + name;
      case 7:
        operand(prefix + "residual", joined(lines, {width}));
        return "add:" + name;
      case 8:
        return "output:" + name;
      case 9:
        return pick<std::string>({"residual(", "clear_padding("}) + branch(lines, width, count, depth) + ")";
      default: {
        const std::string first = branch(lines, width, count, depth);
        return "sum(" + first + "|" + branch(lines, width, count, depth) + ")";
      }
    }
  }

  void damage() {
    const auto entry = std::next(request_.inputs.begin(), static_cast<std::ptrdiff_t>(below(request_.inputs.size())));
    Input& input = entry->second;
    Sizes& shape = input.shape;
    switch (below(8)) {
      case 0:
        input.strides.resize(shape.size());
        for (int64_t& stride : input.strides) stride = rarely() ? absurd() : pick({1, 0, 2, 16, 131, 2200});
        return;
      case 1:
        if (!shape.empty()) shape[below(shape.size())] = maybe() ? absurd() : size();
        return;
      case 2:
        shape.resize(below(11), pick({1, 0, 2}));
        input.strides.clear();
        return;
      case 3:
        input.dtype = pick<DLDataType>({kFloat32,
                                        kFloat16,
                                        kBFloat16,
                                        kE4M3,
                                        kE5M2,
                                        kUInt8,
                                        kInt32,
                                        kInt64,
                                        kBool,
                                        {kDLFloat, 64, 1},
                                        {kDLFloat, 32, 4},
                                        {255, 0, 0}});
        return;
      case 4:
        input.wants_gradient = !input.wants_gradient;
        return;
      case 5:
        request_.inputs[any_name()] = input;
        return;
      case 6:
        if (request_.inputs.size() > 1) request_.inputs.erase(entry);
        return;
      default:
        if (request_.options.empty()) return;
        std::next(request_.options.begin(), static_cast<std::ptrdiff_t>(below(request_.options.size())))->second =
            maybe() ? std::to_string(absurd()) : pick({"", "nan", "inf", "1e999", "-0", "1 1", "=", "0x10"});
    }
  }

  std::span<const uint8_t> bytes_;
  size_t used_ = 0;
  Request request_;
  DLDataType dtype_ = kFloat32;
  size_t absurdity_ = 0, gradients_ = 0;  // chances in 256
  int64_t batch_ = 1;
  bool hollow_ = false, delayed_ = false;
};

}  // namespace

Request make_request(std::span<const uint8_t> bytes) { return Generator(bytes).make(); }

std::vector<std::string> known_ops() {
  std::vector<std::string> names;
  for (const auto& op : Generator::ops()) names.emplace_back(op.name);
  return names;
}

}  // namespace octavo::fuzz
