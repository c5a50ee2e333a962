#include "runtime/replay.h"

#include <atomic>
#include <cstdlib>

#include "runtime/cache.h"

#if OCTAVO_WITH_CUDA
#include "runtime/cuda_status.h"
#endif

namespace octavo {

uint64_t new_pass_number() {
  static std::atomic<uint64_t> next;
  return next++;
}

#if OCTAVO_WITH_CUDA
namespace {

using Launch = std::function<void(CUstream_st*)>;

constexpr size_t kRememberedRuns = 1024;
constexpr int kRunsBeforeRecording = 2;  // recording costs as much as several runs, so chance must not start it

// Lets this thread make and destroy graphs while another one captures.
class RelaxedCapture {
 public:
  RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  ~RelaxedCapture() { cudaThreadExchangeStreamCaptureMode(&mode_); }
  RelaxedCapture(const RelaxedCapture&) = delete;
  RelaxedCapture& operator=(const RelaxedCapture&) = delete;

 private:
  cudaStreamCaptureMode mode_ = cudaStreamCaptureModeRelaxed;
};

// Null if anything fails. Nothing has run then, and the plain launches report whatever is really wrong.
cudaGraphExec_t record(const Launch& launch) {
  const RelaxedCapture relaxed;
  cudaStream_t stream = nullptr;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t ready = nullptr;
  if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) == cudaSuccess &&
      cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
    bool whole = true;
    try {
      launch(stream);
    } catch (const std::exception&) {
      whole = false;
    }
    if (cudaStreamEndCapture(stream, &graph) != cudaSuccess || !whole ||
        cudaGraphInstantiate(&ready, graph, 0) != cudaSuccess) {
      ready = nullptr;
    }
  }
  if (graph != nullptr) cudaGraphDestroy(graph);
  if (stream != nullptr) cudaStreamDestroy(stream);
  cudaGetLastError();
  return ready;
}

// One pass on one set of addresses.
class Run {
 public:
  Run() = default;
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  // The driver frees a graph that is still running once it ends.
  ~Run() {
    if (graph_ == nullptr) return;
    const RelaxedCapture relaxed;
    cudaGraphExecDestroy(graph_);
  }

  void operator()(CUstream_st* stream, const Launch& launch) const {
    const std::lock_guard lock(mutex_);
    if (runs_++ == kRunsBeforeRecording) graph_ = record(launch);
    if (graph_ == nullptr) return launch(stream);
    check_cuda(cudaGraphLaunch(graph_, stream), "cudaGraphLaunch");
  }

 private:
  mutable std::mutex mutex_;
  mutable int64_t runs_ = 0;
  mutable cudaGraphExec_t graph_ = nullptr;
};

bool is_switched_off() {
  const char* setting = std::getenv("OCTAVO_REPLAY");  // NOLINT(concurrency-mt-unsafe): read once
  return setting != nullptr && std::string_view(setting) == "0";
}

}  // namespace

void launch_or_replay(uint64_t pass_number, std::span<std::byte* const> addresses, CUstream_st* stream,
                      const Launch& launch) {
  static const bool off = is_switched_off();
  static auto& runs = *new Cache<Run>(kRememberedRuns);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
  if (off || cudaStreamIsCapturing(stream, &status) != cudaSuccess || status != cudaStreamCaptureStatusNone) {
    return launch(stream);
  }
  std::string key(reinterpret_cast<const char*>(addresses.data()), addresses.size_bytes());
  key.append(reinterpret_cast<const char*>(&pass_number), sizeof pass_number);
  (*runs.get(key, [] { return std::make_shared<const Run>(); }))(stream, launch);
}
#else
void launch_or_replay(uint64_t /*pass_number*/, std::span<std::byte* const> /*addresses*/, CUstream_st* stream,
                      const std::function<void(CUstream_st*)>& launch) {
  launch(stream);
}
#endif

}  // namespace octavo
