// Octavo's attention for compute capability 9.0.
#pragma once

#include "ops/attention/implementation.h"

namespace octavo {

// Why it cannot take a problem.
std::optional<Refusal> hopper_refusal(const AttentionFacts& facts, octavo_pass pass);
// Also refuses what cuDNN was measured to do faster.
std::optional<Refusal> hopper_first_refusal(const AttentionFacts& facts, octavo_pass pass);
std::unique_ptr<AttentionRecorder> hopper_recorder(Builder& builder, const AttentionFacts& facts);

// For any problem whose backward pass it could take. `result` has the heads' dtype, with aligned rows, or is FP32.
void record_hopper_bias_gradient(Builder& builder, const AttentionOperands& operands, const ScoreStrides& strides,
                                 const Tensor& result);

// A forward pass whose k and v are a cache, [pages, page size, groups, size], with `table` for each sequence's pages.
bool hopper_takes_pages(const Target& target, const AttentionOperands& operands, const Tensor& table);
void record_over_pages(Builder& builder, const AttentionOperands& operands, const Tensor& table);

}  // namespace octavo
