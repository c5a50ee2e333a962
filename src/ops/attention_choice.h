// Which passes of an attention cuDNN takes, and why not the others.
#pragma once

#include "ops/attention.h"

namespace octavo {

// The problem that cuDNN's graph is built for. Packed sizes are rounded up, so that steps with other lengths share it.
AttentionProblem graph_problem(const AttentionProblem& problem);
// Whether cuDNN may take the lines of a batch as packed sequences, if it takes the problem at all.
bool can_take_as_packed(const Target& target, const AttentionSpec& spec, const AttentionProblem& problem);

// `aligned` says that no heads overlap and all start at multiples of 16 bytes. `of_codes` is the problem in FP8, or
// null. A forward pass that cannot take the codes has a refusal, even if cuDNN takes their decoded values.
std::array<CudnnChoice, 2> choose_attention(const Target& target, const AttentionSpec& spec,
                                            const AttentionProblem& problem, bool aligned,
                                            const AttentionProblem* of_codes);

std::string emulation_refusal(const AttentionProblem& problem, const std::string& reason);

}  // namespace octavo
