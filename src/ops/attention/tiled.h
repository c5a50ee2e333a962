// Octavo's tiled attention, which takes every problem on every device.
#pragma once

#include "ops/attention/implementation.h"

namespace octavo {

inline std::optional<Refusal> tiled_refusal(const AttentionFacts& /*facts*/, octavo_pass /*pass*/) { return {}; }
std::unique_ptr<AttentionRecorder> tiled_recorder(Builder& builder, const AttentionFacts& facts);

inline constexpr AttentionImplementation kTiledAttention{"octavo", true, tiled_refusal, tiled_recorder};

void record_tiled_bias_gradient(Builder& builder, const AttentionOperands& operands, const ScoreStrides& strides,
                                const Tensor& result);

}  // namespace octavo
