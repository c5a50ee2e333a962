// Attention through cuDNN: its graphs, and the arguments that only they take.
#pragma once

#include <memory>
#include <string>

#include "contracts/attention.h"

namespace octavo {

// As cudnnGetVersion() gives it: 91801 for 9.18.1. Throws if the library cannot be loaded.
int cudnn_version();

// A built graph for one pass.
struct CudnnGraph;

struct BuiltGraph {
  std::shared_ptr<const CudnnGraph> graph;
  int64_t workspace_bytes = 0;
  std::string error;  // why cuDNN cannot run it, or empty
};

// Graphs are cached, since building one stalls the step.
BuiltGraph build_cudnn_attention(const Target& target, const AttentionProblem& problem, octavo_pass pass);

// The sequences as cuDNN takes them. Offsets count elements, and exist for packed sequences only.
template <class Length, class Offset>
struct CudnnSequences {
  static constexpr int kOffsets = 5;
  Length* lengths[2];         // of queries and keys
  Offset* offsets[kOffsets];  // into q, k, v, o and the rows
};

// With these, q, k, v and o are E4M3. The output takes the values' scale, since it is a weighted mean of them.
struct Fp8Scales {
  const float* q_inv;
  const float* k_inv;
  const float* v_inv;
  const float* v;
  float* amaxes;  // eight places of scratch
};

struct CudnnInputs {
  std::shared_ptr<const CudnnGraph> graph;
  const void* q;
  const void* k;
  const void* v;
  const void* bias;  // or null
  CudnnSequences<const int32_t, const int64_t> sequences;
  const int64_t* seed;  // of dropout, and 16 bytes on its offset; or null
  void* workspace;
};

struct CudnnForwardArgs : CudnnInputs {
  void* o;
  float* lse;
  Fp8Scales fp8;
};

struct CudnnBackwardArgs : CudnnInputs {
  const void* o;
  const void* d_o;
  const float* lse;
  const void* cleared;  // the workspace again, if it must start as zeros
  void* dq;
  void* dk;
  void* dv;
};

// cuDNN knows neither dropout sites nor slices of a batch, so each of them gets a seed of its own.
struct CudnnSeedArgs {
  Dropout dropout;
  int64_t first_line;
  int64_t* seed;

  [[nodiscard]] OCTAVO_PORTABLE static int64_t items() { return 1; }
  OCTAVO_PORTABLE void apply(int64_t /*item*/, int lane, int /*lanes*/) const {
    if (lane != 0) return;
    constexpr uint64_t kStep = 0x9E3779B97F4A7C14;  // far from the steps between ranks
    const uint64_t stream = (static_cast<uint64_t>(first_line) << 16U) + dropout.site;
    seed[0] = static_cast<int64_t>(static_cast<uint64_t>(dropout.seed[0]) + stream * kStep);
    seed[2] = dropout.seed[1];
  }
};

// Turns spans into cuDNN's lengths and offsets, for a graph whose batch may be larger.
//
// cuDNN gives NaN for a sequence that is empty on one side only. A packed one is therefore emptied on both, and a
// padded one gets a token on both; FillPaddingArgs overwrites what comes of it.
struct CudnnSequencesArgs {
  AttentionProblem problem;
  int64_t graph_batch;
  bool packed;  // in the graph, which may take the lines of a batch as packed sequences
  const Span* query_spans;
  const Span* key_spans;
  CudnnSequences<int32_t, int64_t> sequences;

  [[nodiscard]] OCTAVO_PORTABLE int64_t items() const { return graph_batch + 1; }
  OCTAVO_PORTABLE void apply(int64_t b, int lane, int /*lanes*/) const {
    if (lane != 0) return;
    const bool real = b < problem.batch;
    const int64_t line = real ? b : problem.batch - 1;
    const Span queries = TokenMap{query_spans, problem.batch, problem.queries, false}.span(line);
    const Span keys = TokenMap{key_spans, problem.batch, problem.keys, false}.span(line);
    const bool works = real && queries.length > 0 && keys.length > 0;
    const int32_t idle = packed ? 0 : 1;
    sequences.lengths[0][b] = works ? queries.length : idle;
    sequences.lengths[1][b] = works ? keys.length : idle;
    if (!packed) return;
    const int64_t query = queries.start + (real ? 0 : greater(queries.length, 0));
    const int64_t key = keys.start + (real ? 0 : greater(keys.length, 0));
    sequences.offsets[0][b] = problem.q.at(line, query, 0);
    sequences.offsets[1][b] = problem.k.at(line, key, 0);
    sequences.offsets[2][b] = problem.v.at(line, key, 0);
    sequences.offsets[3][b] = problem.o.at(line, query, 0);
    sequences.offsets[4][b] = problem.rows.at(line, query, 0);
  }
};

void run(Cuda, const CudnnForwardArgs& args);
void run(Cuda, const CudnnBackwardArgs& args);
void run(Cuda, const CudnnSeedArgs& args);
void run(Cuda, const CudnnSequencesArgs& args);

}  // namespace octavo
