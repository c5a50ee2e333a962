// Fills a request from a fuzzer's bytes. Each family of ops has a file of its own.
#pragma once

#include "requests.h"

namespace octavo::fuzz {

constexpr DLDataType kFloat32{kDLFloat, 32, 1}, kFloat16{kDLFloat, 16, 1}, kBFloat16{kDLBfloat, 16, 1};
constexpr DLDataType kE4M3{kDLFloat8_e4m3fn, 8, 1}, kE5M2{kDLFloat8_e5m2, 8, 1}, kUInt8{kDLUInt, 8, 1};
constexpr DLDataType kInt32{kDLInt, 32, 1}, kInt64{kDLInt, 64, 1}, kBool{kDLBool, 8, 1};

constexpr int64_t two_to(int power) { return int64_t{1} << power; }

// Absurd sizes may wrap here, which makes them no less absurd.
inline int64_t times(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) * static_cast<uint64_t>(b));
}
inline int64_t plus(int64_t a, int64_t b) {
  return static_cast<int64_t>(static_cast<uint64_t>(a) + static_cast<uint64_t>(b));
}

inline Sizes joined(Sizes first, const Sizes& second) {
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
  static std::vector<Op> ops();
  Request make();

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
  bool rarely() { return chance(regular_ ? 16 : 40); }

  int64_t absurd() {
    return pick<int64_t>({0, two_to(20), two_to(22), two_to(31) - 1, two_to(31), two_to(32) + 2, two_to(40), two_to(43),
                          two_to(44), two_to(44) + 1, two_to(62), INT64_MAX, INT64_MIN, -1});
  }
  // Beside an empty axis a huge one makes a tensor that is small enough to run.
  int64_t extreme() { return hollow_ ? pick<int64_t>({0, 0, two_to(30), two_to(36)}) : absurd(); }
  int64_t few() { return regular_ ? pick({2, 1, 8}) : (chance(absurdity_) ? extreme() : pick({2, 1, 3, 0})); }
  int64_t size() {
    if (regular_) return pick({128, 256, 16, 64, 2048, 4096, 8192, 131072});
    return chance(absurdity_) ? extreme() : pick({16, 1, 2, 0, 7, 8, 18, 32, 33, 64, 130});
  }
  int64_t size_of_head() { return regular_ ? pick({128, 64, 256, 192}) : size(); }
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

  std::string scheme() { return pick({"tensor", "row", "block", "mx", "nv"}); }

  // requests.cpp
  void damage();

  // quantization.cpp
  void quantizer(const std::string& prefix, const std::string& scheme);
  void recipe();
  void elementwise();
  void quantize_weight();
  // The scales get their shapes from the errors that say what they must be.
  void codes(const std::string& name, const std::string& scheme, int64_t depth);
  void dequantize();
  void gemm();
  void update_scales();

  // dense.cpp
  void norm(const std::string& prefix, int64_t width);
  // How many features go in for each that comes out.
  int64_t activation(const std::string& prefix = "");
  void weights(const std::string& prefix, int64_t out, int64_t in, bool normed = false);
  void loss();
  void linear();
  void mlp_weights(int64_t width);
  void mlp();

  // attention.cpp
  void layout();
  Sizes sequences(int64_t length);
  void lengths(const std::string& prefix, const std::string& side, int64_t length);
  void angles(const std::string& name, int64_t length, int64_t head_size);
  void scores(const std::string& prefix, int64_t heads, int64_t queries, int64_t keys);
  void rope();
  void attention();
  void cached_attention();
  void attention_weights(const std::string& prefix, int64_t queries, int64_t width, bool cross);
  void layer();

  // experts.cpp
  void expert_weights(const std::string& prefix, int64_t experts, int64_t out, int64_t in);
  void routing(int64_t experts);
  void grouped();
  void route();
  void permute();
  void group_of_ranks(const std::string& name);
  // The copies of `count` tokens, on their way to other ranks.
  void remote_copies(const std::string& prefix, int64_t count, int64_t slots);
  void dispatch();

  // optimizers.cpp
  void orthogonalize();
  void update();
  void update_weights();
  void l2_norm();

  // descriptions.cpp
  void sequential();
  // Blocks for an input of `width` features, which becomes that of their result. `count` numbers their names.
  std::string blocks(const Sizes& lines, int64_t& width, int64_t& count, int depth);
  // Blocks that end as wide as they began.
  std::string branch(const Sizes& lines, int64_t width, int64_t& count, int depth);
  std::string block(const Sizes& lines, int64_t& width, int64_t& count, int depth);

  std::span<const uint8_t> bytes_;
  size_t used_ = 0;
  Request request_;
  DLDataType dtype_ = kFloat32;
  size_t absurdity_ = 0, gradients_ = 0;  // chances in 256
  int64_t batch_ = 1;
  bool hollow_ = false, delayed_ = false;
  bool regular_ = false;  // it has the sizes of real models, which the fastest kernels need
};

}  // namespace octavo::fuzz
