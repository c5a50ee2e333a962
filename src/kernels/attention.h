// Attention: o = dropout(softmax(q * k^T * scale, masked)) * v. No kernel holds a whole score matrix.
#pragma once

#include <memory>
#include <string>

#include "formats/dtype.h"
#include "formats/random.h"
#include "runtime/device.h"

namespace octavo {

// Strides of [batch, sequence, heads, size]; the last is 1.
struct HeadStrides {
  int64_t batch, position, head;

  [[nodiscard]] OCTAVO_PORTABLE int64_t at(int64_t b, int64_t s, int64_t h) const {
    return b * batch + s * position + h * head;
  }
};

// Query i sees the keys j with i + shift - left <= j <= i + shift + right.
struct Band {
  static constexpr int64_t kUnbounded = int64_t{1} << 50;
  int64_t left = kUnbounded, right = kUnbounded, shift = 0;

  [[nodiscard]] OCTAVO_PORTABLE int64_t first_key(int64_t query) const { return query + shift - left; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t last_key(int64_t query) const { return query + shift + right; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t first_query(int64_t key) const { return key - shift - right; }
  [[nodiscard]] OCTAVO_PORTABLE int64_t last_query(int64_t key) const { return key - shift + left; }
};

struct AttentionProblem {
  DType dtype;
  int64_t batch, queries, keys, heads, groups, qk_size, v_size;
  float scale;
  float dropout;
  Band band;
  HeadStrides q, k, v, o;    // o's also serve its gradient
  HeadStrides dq, dk, dv;

  [[nodiscard]] OCTAVO_PORTABLE int64_t group_of(int64_t head) const { return head / (heads / groups); }
  // The place of a query in the dense [batch, heads, queries] statistics, and its row of the dropout mask.
  [[nodiscard]] OCTAVO_PORTABLE int64_t row(int64_t b, int64_t head, int64_t query) const {
    return (b * heads + head) * queries + query;
  }
};

// A built cuDNN graph for one pass.
struct CudnnAttention;

struct CudnnChoice {
  std::shared_ptr<const CudnnAttention> attention;  // null if refused
  int64_t workspace_bytes = 0;
  std::string refusal;
};

CudnnChoice choose_cudnn_attention(const Target& target, const AttentionProblem& problem, octavo_pass pass);

struct AttentionArgs {
  AttentionProblem problem;
  const void* q;
  const void* k;
  const void* v;
  Dropout dropout;
  void* o;
  float* lse;  // each row's log-sum-exp; -Inf for a row that sees no key, whose output is zero
  void* workspace;
  std::shared_ptr<const CudnnAttention> cudnn;  // null for Octavo's own kernel
};

struct AttentionBackwardArgs {
  AttentionProblem problem;
  const void* q;
  const void* k;
  const void* v;
  const void* o;
  const void* d_o;
  const float* lse;
  Dropout dropout;
  void* dq;
  void* dk;
  void* dv;
  void* workspace;  // for Octavo's own kernel, one float per row
  std::shared_ptr<const CudnnAttention> cudnn;
};

void run(Cpu, const AttentionArgs& args);
void run(Cuda, const AttentionArgs& args);
void run(Cpu, const AttentionBackwardArgs& args);
void run(Cuda, const AttentionBackwardArgs& args);

}  // namespace octavo
