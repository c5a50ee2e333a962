// cuDNN's three implementations of attention: on FP8 codes, on a graph that many lengths share, and on a graph of the
// problem's own shape. cudnn_rules.cpp says what each takes, and cudnn.cpp records them.
#pragma once

#include "ops/attention/implementation.h"

namespace octavo {

// Whether the refusals depend on cuDNN's version. Other problems run without the library.
bool needs_cudnn_version(const AttentionFacts& facts);

std::optional<Refusal> cudnn_fp8_refusal(const AttentionFacts& facts, octavo_pass pass);
std::optional<Refusal> cudnn_shared_graph_refusal(const AttentionFacts& facts, octavo_pass pass);
std::optional<Refusal> cudnn_refusal(const AttentionFacts& facts, octavo_pass pass);
// How an FP8 forward pass that runs on decoded values is reported.
Refusal emulated(const AttentionFacts& facts, const std::string& reason);

// What a problem that cuDNN takes needs in order to come out right.
struct CudnnWorkarounds {
  bool explicit_lengths = false;  // even full lines are given with their lengths
  bool cleared_workspace = false;
  bool batch_first = false;    // lines are copied apart, so that a slice of the batch spans fewer elements
  int64_t lines_per_call = 0;  // the batch is cut into slices of at most so many
};

CudnnWorkarounds cudnn_workarounds(const AttentionFacts& facts, octavo_pass pass);

// The problem that a packed graph is built for. Sizes are rounded up, so that steps with other lengths share it.
AttentionProblem packed_graph_problem(const AttentionProblem& problem);

std::unique_ptr<AttentionRecorder> cudnn_fp8_recorder(Builder& builder, const AttentionFacts& facts);
std::unique_ptr<AttentionRecorder> cudnn_shared_graph_recorder(Builder& builder, const AttentionFacts& facts);
std::unique_ptr<AttentionRecorder> cudnn_recorder(Builder& builder, const AttentionFacts& facts);

}  // namespace octavo
