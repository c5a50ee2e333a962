// Attention through cuDNN. Its front end compiles slowly, so no other file includes it.
#include "cuda/cudnn_attention.h"

#define CUDNN_FRONTEND_SKIP_JSON_LIB
#include <cudnn_frontend.h>

#include <mutex>

#include "runtime/cache.h"
#include "runtime/error.h"

namespace octavo {
namespace {

namespace fe = cudnn_frontend;

constexpr size_t kCachedGraphs = 256;

enum Uid : uint8_t { kQ = 1, kK, kV, kO, kLse, kDo, kDq, kDk, kDv, kSeed, kOffset };

// One per device, shared by threads and streams under its lock, so that running never has to create one.
struct Handle {
  cudnnHandle_t cudnn = nullptr;
  mutable std::mutex mutex;
};

void check(cudnnStatus_t status, const char* what) {
  if (status != CUDNN_STATUS_SUCCESS) fail(OCTAVO_FAILED, what, ": ", cudnnGetErrorString(status));
}

std::shared_ptr<const Handle> handle_for(int device) {
  static auto& handles = *new Cache<Handle>(SIZE_MAX);
  return handles.get(std::to_string(device), [] {
    auto handle = std::make_shared<Handle>();
    check(cudnnCreate(&handle->cudnn), "cudnnCreate");
    return handle;
  });
}

}  // namespace

struct CudnnAttention {
  std::shared_ptr<const Handle> handle;
  fe::graph::Graph graph;
  std::string refusal;
};

namespace {

using Value = std::shared_ptr<fe::graph::Tensor_attributes>;

class GraphWriter {
 public:
  GraphWriter(fe::graph::Graph& graph, const AttentionProblem& problem) : graph_(graph), problem_(problem) {
    graph.set_io_data_type(problem.dtype == DType::kFloat16 ? fe::DataType_t::HALF : fe::DataType_t::BFLOAT16)
        .set_intermediate_data_type(fe::DataType_t::FLOAT)
        .set_compute_data_type(fe::DataType_t::FLOAT);
  }

  void forward() {
    const auto [o, lse] =
        graph_.sdpa(input(kQ), input(kK), input(kV), configure(fe::graph::SDPA_attributes()).set_generate_stats(true));
    describe(*o, kO).set_output(true);
    describe(*lse, kLse).set_output(true);
  }

  void backward() {
    const auto [dq, dk, dv] = graph_.sdpa_backward(input(kQ), input(kK), input(kV), input(kO), input(kDo), input(kLse),
                                                   configure(fe::graph::SDPA_backward_attributes()));
    describe(*dq, kDq).set_output(true);
    describe(*dk, kDk).set_output(true);
    describe(*dv, kDv).set_output(true);
  }

 private:
  fe::graph::Tensor_attributes& describe(fe::graph::Tensor_attributes& tensor, Uid uid) const {
    const AttentionProblem& p = problem_;
    auto heads = [&](int64_t count, int64_t length, int64_t size, const HeadStrides& strides) -> auto& {
      return tensor.set_dim({p.batch, count, length, size}).set_stride({strides.batch, strides.head, strides.position, 1});
    };
    tensor.set_uid(uid);
    switch (uid) {
      case kQ:
      case kDq:
        return heads(p.heads, p.queries, p.qk_size, uid == kQ ? p.q : p.dq);
      case kK:
      case kDk:
        return heads(p.groups, p.keys, p.qk_size, uid == kK ? p.k : p.dk);
      case kV:
      case kDv:
        return heads(p.groups, p.keys, p.v_size, uid == kV ? p.v : p.dv);
      case kO:
      case kDo:
        return heads(p.heads, p.queries, p.v_size, p.o);
      case kLse:
        return heads(p.heads, p.queries, 1, {p.heads * p.queries, 1, p.queries}).set_data_type(fe::DataType_t::FLOAT);
      default:
        return tensor.set_dim({1, 1, 1, 1}).set_stride({1, 1, 1, 1}).set_data_type(fe::DataType_t::INT64);
    }
  }

  Value input(Uid uid) {
    fe::graph::Tensor_attributes tensor;
    return graph_.tensor(describe(tensor, uid));
  }

  template <class Attributes>
  Attributes configure(Attributes attributes) {
    const Band& band = problem_.band;
    attributes.set_attn_scale(problem_.scale);
    const bool banded = band.left != Band::kUnbounded || band.right != Band::kUnbounded;
    if (banded && band.shift != 0) attributes.set_diagonal_alignment(fe::DiagonalAlignment_t::BOTTOM_RIGHT);
    // cuDNN's left bound counts the diagonal, and its right bound does not.
    if (band.left != Band::kUnbounded) attributes.set_diagonal_band_left_bound(static_cast<int>(band.left + 1));
    if (band.right != Band::kUnbounded) attributes.set_diagonal_band_right_bound(static_cast<int>(band.right));
    if (problem_.dropout > 0) attributes.set_dropout(problem_.dropout, input(kSeed), input(kOffset));
    return attributes;
  }

  fe::graph::Graph& graph_;
  const AttentionProblem& problem_;
};

std::shared_ptr<const CudnnAttention> build(int device, const AttentionProblem& problem, octavo_pass pass) {
  auto attention = std::make_shared<CudnnAttention>();
  attention->handle = handle_for(device);
  GraphWriter writer(attention->graph, problem);
  pass == OCTAVO_FORWARD ? writer.forward() : writer.backward();
  const std::lock_guard lock(attention->handle->mutex);
  auto status = attention->graph.build(attention->handle->cudnn, {fe::HeurMode_t::A});
  if (status.is_bad()) attention->refusal = "cuDNN: " + status.get_message().substr(0, 300);
  return attention;
}

template <class Args>
void execute(Cuda cuda, const Args& args, std::initializer_list<std::pair<Uid, const void*>> tensors) {
  std::unordered_map<int64_t, void*> pointers;
  for (const auto& [uid, pointer] : tensors) pointers[uid] = const_cast<void*>(pointer);
  if (args.problem.dropout > 0) {
    pointers[kSeed] = const_cast<int64_t*>(args.dropout.seed);
    pointers[kOffset] = const_cast<int64_t*>(args.dropout.seed + 1);
  }
  const Handle& handle = *args.cudnn->handle;
  const std::lock_guard lock(handle.mutex);
  check(cudnnSetStream(handle.cudnn, cuda.stream), "cudnnSetStream");
  auto status = args.cudnn->graph.execute(handle.cudnn, pointers, args.workspace);
  if (status.is_bad()) fail(OCTAVO_FAILED, "cuDNN's attention: ", status.get_message());
}

}  // namespace

CudnnChoice choose_cudnn_attention(const Target& target, const AttentionProblem& problem, octavo_pass pass) {
  static auto& cache = *new Cache<CudnnAttention>(kCachedGraphs);
  const AttentionProblem& p = problem;
  std::string key = text(target.device.device_id, ' ', pass, name_of(p.dtype));
  auto add = [&](auto... numbers) { ((key += text(' ', numbers)), ...); };
  add(p.batch, p.queries, p.keys, p.heads, p.groups, p.qk_size, p.v_size, to_bits(p.scale), to_bits(p.dropout));
  add(p.band.left, p.band.right, p.band.shift);
  for (const HeadStrides& strides : {p.q, p.k, p.v, p.o, p.dq, p.dk, p.dv}) add(strides.batch, strides.position, strides.head);
  const auto attention = cache.get(key, [&] { return build(target.device.device_id, problem, pass); });
  if (!attention->refusal.empty()) return {.refusal = attention->refusal};
  return {attention, attention->graph.get_workspace_size()};
}

void run_cudnn(Cuda cuda, const AttentionArgs& args) {
  execute(cuda, args, {{kQ, args.q}, {kK, args.k}, {kV, args.v}, {kO, args.o}, {kLse, args.lse}});
}

void run_cudnn(Cuda cuda, const AttentionBackwardArgs& args) {
  execute(cuda, args,
          {{kQ, args.q}, {kK, args.k}, {kV, args.v}, {kO, args.o}, {kLse, args.lse}, {kDo, args.d_o}, {kDq, args.dq},
           {kDk, args.dk}, {kDv, args.dv}});
}

}  // namespace octavo
