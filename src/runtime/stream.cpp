#include "runtime/stream.h"

#if OCTAVO_WITH_CUDA
#include "runtime/cuda_status.h"
#include "runtime/launch_graph.h"
#endif

namespace octavo {

#if OCTAVO_WITH_CUDA
namespace {

// It keeps its memory from pass to pass.
Launches& waiting() {
  thread_local Launches launches;
  return launches;
}

void launch_alone(const KernelLaunch& launch, Launches::Pointers arguments, CUstream_st* stream) {
  std::array<cudaLaunchAttribute, 2> attributes{};
  unsigned count = 0;
  if (launch.early) {
    attributes.at(count).id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes.at(count++).val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster_blocks > 0) {
    attributes.at(count).id = cudaLaunchAttributeClusterDimension;
    attributes.at(count++).val.clusterDim = {launch.cluster_blocks, 1, 1};
  }
  const cudaLaunchConfig_t config{
      as_dim3(launch.grid), as_dim3(launch.block), launch.shared_bytes, stream, attributes.data(), count};
  check_cuda(cudaLaunchKernelExC(&config, launch.function, arguments.data()), launch.name);
}

}  // namespace

Stream::~Stream() { waiting().clear(); }

void Stream::launch(const KernelLaunch& launch, std::span<const Argument> arguments) {
  waiting().add(launch, arguments);
  if (!gathers_) flush();
}

CUstream_st* Stream::flush() {
  Launches& launches = waiting();
  if (!launch_as_graph(launches, handle_)) {
    for (size_t index = 0; index < launches.size(); ++index) {
      launch_alone(launches[index], launches.pointers(index), handle_);
    }
  }
  launches.clear();
  return handle_;
}
#else
Stream::~Stream() = default;
CUstream_st* Stream::flush() { return handle_; }
#endif

}  // namespace octavo
