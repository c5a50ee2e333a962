#include "plan/capture.h"

#include <atomic>
#include <utility>

#if OCTAVO_WITH_CUDA
#include "runtime/cuda_status.h"
#endif

namespace octavo {

#if OCTAVO_WITH_CUDA
namespace {

struct Share {
  std::vector<Step> steps;
  Share* next = nullptr;
};

// The driver gives shares up on a thread that must not call CUDA, so they wait here for a later run.
std::atomic<Share*> given_up;

void give_up(void* pointer) {
  auto* share = static_cast<Share*>(pointer);
  while (!given_up.compare_exchange_weak(share->next, share)) {
  }
}

void free_given_up() {
  if (given_up.load() == nullptr) return;
  for (Share* share = given_up.exchange(nullptr); share != nullptr;) delete std::exchange(share, share->next);
}

}  // namespace

bool share_with_capture(const std::vector<Step>& steps, CUstream_st* stream) {
  cudaStreamCaptureStatus status = cudaStreamCaptureStatusNone;
  cudaGraph_t graph = nullptr;
  // The default stream cannot be captured.
  if (stream != nullptr) check_cuda(cudaStreamGetCaptureInfo(stream, &status, nullptr, &graph), "the stream");
  if (status == cudaStreamCaptureStatusNone) free_given_up();
  if (status != cudaStreamCaptureStatusActive) return status != cudaStreamCaptureStatusNone;
  cudaUserObject_t object = nullptr;
  check_cuda(cudaUserObjectCreate(&object, new Share{steps}, give_up, 1, cudaUserObjectNoDestructorSync),
             "cudaUserObjectCreate");
  check_cuda(cudaGraphRetainUserObject(graph, object, 1, cudaGraphUserObjectMove), "cudaGraphRetainUserObject");
  return true;
}
#else
bool share_with_capture(const std::vector<Step>& /*steps*/, CUstream_st* /*stream*/) { return false; }
#endif

}  // namespace octavo
