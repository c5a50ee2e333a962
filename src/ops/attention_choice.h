// Which passes of an attention cuDNN takes, and why not the others.
#pragma once

#include "ops/attention.h"

namespace octavo {

// The problem that cuDNN's graph is built for. Packed sizes are rounded up, so that steps with other lengths share it.
AttentionProblem graph_problem(const AttentionProblem& problem);

// `aligned` says that no heads overlap and all start at multiples of 16 bytes.
std::array<CudnnChoice, 2> choose_attention(const Target& target, const AttentionSpec& spec,
                                            const AttentionProblem& problem, bool aligned);

}  // namespace octavo
