#include "runtime/replay.h"

#include <atomic>
#include <cstdlib>

#include "runtime/cache.h"

#if OCTAVO_WITH_CUDA
#include "runtime/driver.h"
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

// A device's stream to record on. It is never destroyed, since the libraries' handles go on pointing at it.
struct Recorder {
  Recorder() {
    if (cudaStreamCreateWithFlags(&stream, cudaStreamNonBlocking) != cudaSuccess) stream = nullptr;
  }

  cudaStream_t stream = nullptr;
  mutable std::mutex mutex;
};

// Null if anything fails. Nothing has run then, and the plain launches report whatever is really wrong.
cudaGraphExec_t record(const Launch& launch) {
  static auto& recorders = *new Cache<Recorder>(SIZE_MAX);
  const RelaxedCapture relaxed;
  int device = 0;
  check_cuda(cudaGetDevice(&device), "cudaGetDevice");
  const auto recorder = recorders.get(std::to_string(device), [] { return std::make_shared<const Recorder>(); });
  const std::lock_guard lock(recorder->mutex);
  cudaStream_t stream = recorder->stream;
  cudaGraph_t graph = nullptr;
  cudaGraphExec_t ready = nullptr;
  if (stream != nullptr && cudaStreamBeginCapture(stream, cudaStreamCaptureModeRelaxed) == cudaSuccess) {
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
  cudaGetLastError();
  return ready;
}

// A graph's clears and copies belong to allocations, so one that was freed and made again must not look the same.
uint64_t allocation_of(const std::byte* address) {
  static auto* const ask = driver_function<decltype(cuPointerGetAttribute)>("cuPointerGetAttribute");
  uint64_t number = 0;
  if (address != nullptr) ask(&number, CU_POINTER_ATTRIBUTE_BUFFER_ID, reinterpret_cast<CUdeviceptr>(address));
  return number;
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

bool is_switched_on() {
  const char* setting = std::getenv("OCTAVO_REPLAY");  // NOLINT(concurrency-mt-unsafe): read once
  return setting != nullptr && std::string_view(setting) == "1";
}

}  // namespace

void launch_or_replay(uint64_t pass_number, std::span<std::byte* const> addresses, CUstream_st* stream,
                      const Launch& launch) {
  static const bool on = is_switched_on();
  static auto& runs = *new Cache<Run>(kRememberedRuns);
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusActive;
  if (!on || cudaStreamIsCapturing(stream, &status) != cudaSuccess || status != cudaStreamCaptureStatusNone) {
    return launch(stream);
  }
  std::string key;
  auto add = [&](uint64_t word) { key.append(reinterpret_cast<const char*>(&word), sizeof word); };
  add(pass_number);
  for (const std::byte* address : addresses) {
    add(reinterpret_cast<uintptr_t>(address));
    add(allocation_of(address));
  }
  (*runs.get(key, [] { return std::make_shared<const Run>(); }))(stream, launch);
}
#else
void launch_or_replay(uint64_t /*pass_number*/, std::span<std::byte* const> /*addresses*/, CUstream_st* stream,
                      const std::function<void(CUstream_st*)>& launch) {
  launch(stream);
}
#endif

}  // namespace octavo
