#if OCTAVO_WITH_CUDA
#include "runtime/launch_graph.h"

#include <mutex>
#include <string>
#include <utility>

#include "runtime/cache.h"
#include "runtime/cuda_status.h"

namespace octavo {
namespace {

constexpr size_t kCachedGraphs = 128;   // each takes about 150 KB of the device's memory
constexpr int kRunsBeforeBuilding = 3;  // building takes as long as so many runs save

// Another thread may be capturing in the mode that forbids this one to allocate or free.
class OutsideCaptures {
 public:
  OutsideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~OutsideCaptures() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  OutsideCaptures(const OutsideCaptures&) = delete;
  OutsideCaptures& operator=(const OutsideCaptures&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

cudaKernelNodeParams node_parameters(const KernelLaunch& launch, Launches::Pointers& arguments) {
  return {const_cast<void*>(launch.function),
          as_dim3(launch.grid),
          as_dim3(launch.block),
          launch.shared_bytes,
          arguments.data(),
          nullptr};
}

void add_edge(cudaGraph_t graph, cudaGraphNode_t from, cudaGraphNode_t to, const KernelLaunch& launch) {
  cudaGraphEdgeData edge{};
  if (launch.early)
    edge = {.from_port = cudaGraphKernelNodePortProgrammatic, .type = cudaGraphDependencyTypeProgrammatic};
#if CUDART_VERSION >= 13000
  check_cuda(cudaGraphAddDependencies(graph, &from, &to, &edge, 1), launch.name);
#else
  check_cuda(cudaGraphAddDependencies_v2(graph, &from, &to, &edge, 1), launch.name);
#endif
}

// A chain of kernels on one stream.
class Graph {
 public:
  Graph() = default;
  ~Graph() {
    if (graph_ == nullptr) return;
    const OutsideCaptures outside;
    if (executable_ != nullptr) cudaGraphExecDestroy(executable_);  // the driver waits with that until it has run
    cudaGraphDestroy(graph_);
  }
  Graph(const Graph&) = delete;
  Graph& operator=(const Graph&) = delete;

  bool launch(Launches& launches, CUstream_st* stream) {
    if (runs_++ == kRunsBeforeBuilding) build(launches);
    if (executable_ == nullptr) return false;
    const bool are_known = std::exchange(knows_nodes_, false);
    for (size_t index = 0; index < launches.size(); ++index) {
      if (are_known && launches.agrees_with(held_, index)) continue;
      Launches::Pointers arguments = launches.pointers(index);
      const cudaKernelNodeParams parameters = node_parameters(launches[index], arguments);
      check_cuda(cudaGraphExecKernelNodeSetParams(executable_, nodes_[index], &parameters), launches[index].name);
    }
    std::swap(held_, launches);
    knows_nodes_ = true;
    check_cuda(cudaGraphLaunch(executable_, stream), "cudaGraphLaunch");
    return true;
  }

 private:
  void build(const Launches& launches) {
    const OutsideCaptures outside;
    check_cuda(cudaGraphCreate(&graph_, 0), "cudaGraphCreate");
    for (size_t index = 0; index < launches.size(); ++index) {
      const KernelLaunch& launch = launches[index];
      Launches::Pointers arguments = launches.pointers(index);
      const cudaKernelNodeParams parameters = node_parameters(launch, arguments);
      cudaGraphNode_t& node = nodes_.emplace_back();
      check_cuda(cudaGraphAddKernelNode(&node, graph_, nullptr, 0, &parameters), launch.name);
      if (launch.cluster_blocks > 0) {
        const cudaLaunchAttributeValue value{.clusterDim = {launch.cluster_blocks, 1, 1}};
        check_cuda(cudaGraphKernelNodeSetAttribute(node, cudaLaunchAttributeClusterDimension, &value), launch.name);
      }
      if (index > 0) add_edge(graph_, nodes_[index - 1], node, launch);
    }
    // A framework's allocator may hold all of the device's memory, and single launches need none.
    if (cudaGraphInstantiate(&executable_, graph_) != cudaSuccess) {
      executable_ = nullptr;
      cudaGetLastError();
    }
  }

  int64_t runs_ = 0;
  cudaGraph_t graph_ = nullptr;
  cudaGraphExec_t executable_ = nullptr;
  std::vector<cudaGraphNode_t> nodes_;
  Launches held_;             // what the executable's nodes were last set to
  bool knows_nodes_ = false;  // not after an error on the way
};

struct SharedGraph {
  mutable std::mutex mutex;
  mutable Graph graph;
};

// What cannot be set anew. Runs of one graph wait for each other, so each stream has graphs of its own.
const std::string& key_of(const Launches& launches, CUstream_st* stream) {
  thread_local std::string key;
  key.clear();
  auto add = [&](const auto&... values) { (key.append(reinterpret_cast<const char*>(&values), sizeof values), ...); };
  int device = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  add(device, reinterpret_cast<uintptr_t>(stream));
  for (size_t index = 0; index < launches.size(); ++index) {
    const KernelLaunch& launch = launches[index];
    add(reinterpret_cast<uintptr_t>(launch.function), launch.cluster_blocks, launch.early);
  }
  return key;
}

}  // namespace

bool launch_as_graph(Launches& launches, CUstream_st* stream) {
  static auto& graphs = *new Cache<SharedGraph>(kCachedGraphs);
  if (launches.size() < 2) return false;
  const auto shared = graphs.get(key_of(launches, stream), [] { return std::make_shared<SharedGraph>(); });
  const std::lock_guard lock(shared->mutex);
  return shared->graph.launch(launches, stream);
}

}  // namespace octavo
#endif
