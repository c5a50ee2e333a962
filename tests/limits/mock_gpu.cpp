#include "mock_gpu.h"

#include <cuda.h>
#include <cuda_runtime_api.h>

#include <map>

#include "contracts/cudnn_attention.h"
#include "contracts/gemm.h"
#include "plan/capture.h"
#include "resources.h"
#include "runtime/error.h"

namespace octavo::limits {
namespace {

constexpr int kSharedBytesByDefault = 48 * 1024;
constexpr int64_t kMostThreads = 1024, kMostRegisters = 65536, kMostClusterBlocks = 8;
constexpr std::array<int64_t, 3> kLargestGrid{2147483647, 65535, 65535}, kLargestBlock{1024, 1024, 64};

int present_device = 0;

const Architecture& present() { return kArchitectures.at(present_device); }

std::map<const void*, std::string>& kernel_names() {
  static std::map<const void*, std::string> names;
  return names;
}

int static_bytes(const void* kernel) {
  return resources_of(kernel_names().at(kernel), present().capability).shared_bytes;
}

int& allowed_bytes(const void* kernel) {
  static std::map<std::pair<const void*, int>, int> allowed;
  return allowed.try_emplace({kernel, present_device}, kSharedBytesByDefault - static_bytes(kernel)).first->second;
}

CUresult encode_tensor_map() { return CUDA_SUCCESS; }

}  // namespace

MockGpu& mock_gpu(int device) {
  static std::array<MockGpu, kArchitectures.size()> gpus;
  return gpus.at(device);
}

std::string broken_limit(const Architecture& architecture, const std::string& kernel, const KernelLaunch& launch) {
  const Resources resources = resources_of(kernel, architecture.capability);
  int64_t threads = 1;
  for (size_t axis = 0; axis < 3; ++axis) {
    const int64_t blocks = launch.grid.at(axis), side = launch.block.at(axis);
    if (blocks == 0 || blocks > kLargestGrid.at(axis)) return text(blocks, " blocks on axis ", axis);
    if (side == 0 || side > kLargestBlock.at(axis)) return text(side, " threads on axis ", axis);
    threads *= side;
  }
  if (threads > kMostThreads) return text(threads, " threads");
  const int64_t registers = round_up(threads, 32) * round_up(resources.registers, 8);
  if (registers > kMostRegisters) return text(registers, " registers");
  const int64_t bytes = int64_t{resources.shared_bytes} + launch.shared_bytes;
  if (bytes > int64_t{1024} * architecture.shared_kib) return text(bytes, " bytes of shared memory");
  if (launch.cluster_blocks > kMostClusterBlocks) return text(launch.cluster_blocks, " blocks in a cluster");
  if (architecture.capability < 90 && (launch.early || launch.cluster_blocks > 0)) return "a launch of 9.0";
  if (architecture.capability != 90 && kernel.find("4sm90") != std::string::npos) return "a kernel for 9.0 alone";
  return "";
}

}  // namespace octavo::limits

namespace octavo {

using namespace limits;

Target describe_target(DLDevice device) {
  const Architecture& architecture = kArchitectures.at(device.device_id);
  return {device, architecture.capability, architecture.multiprocessors};
}
void limit_capability(int /*capability*/) { fail(OCTAVO_UNSUPPORTED, "choose another mock GPU instead"); }
std::string name_of(DLDevice device) { return text("cuda:", device.device_id); }
DeviceGuard::DeviceGuard(DLDevice device) { present_device = device.device_id; }
DeviceGuard::~DeviceGuard() = default;

bool share_with_capture(const std::vector<Step>& /*steps*/, CUstream_st* /*stream*/) { return false; }
Stream::~Stream() = default;
CUstream_st* Stream::flush() { return handle_; }

// NOLINTNEXTLINE(readability-convert-member-functions-to-static): the library declares it
void Stream::launch(const KernelLaunch& launch, std::span<const Argument> /*arguments*/) {
  const std::string& kernel = kernel_names().at(launch.function);
  std::string reason = broken_limit(present(), kernel, launch);
  if (reason.empty() && static_cast<int>(launch.shared_bytes) > allowed_bytes(launch.function)) {
    reason = text(launch.shared_bytes, " bytes of dynamic shared memory, to which it has not opted in");
  }
  MockGpu& gpu = mock_gpu(present_device);
  gpu.launched.insert(kernel);
  if (!reason.empty()) gpu.refusals.push_back(text(launch.name, " has ", reason, ": ", kernel));
}

struct CublasGemm {};
CublasChoice choose_cublas_gemm(const Target& /*target*/, const GemmProblem& /*problem*/) {
  return {std::make_shared<CublasGemm>()};
}
std::string check_scale_modes(const Target& /*target*/, const GemmLayout& /*a*/, const GemmLayout& /*b*/) { return ""; }
void run(Cuda /*cuda*/, const GemmArgs& /*args*/) {}

int cudnn_version() { return 91900; }
BuiltGraph build_cudnn_attention(const Target& /*target*/, const AttentionProblem& /*problem*/, octavo_pass /*pass*/) {
  return {.error = "a mock GPU has no cuDNN"};
}
void run(Cuda /*cuda*/, const CudnnForwardArgs& /*args*/) { fail(OCTAVO_FAILED, "a mock GPU has no cuDNN"); }
void run(Cuda /*cuda*/, const CudnnBackwardArgs& /*args*/) { fail(OCTAVO_FAILED, "a mock GPU has no cuDNN"); }

// NOLINTBEGIN(readability-identifier-naming,bugprone-reserved-identifier): the names of the linker's --wrap
extern "C" {

// Each file's kernels come here before main(). The real function's other arguments are not needed.
void __wrap___cudaRegisterFunction(void** /*module*/, const char* function, char* /*symbol*/, const char* name) {
  kernel_names()[function] = name;
}

cudaError_t __wrap_cudaGetDevice(int* device) {
  *device = present_device;
  return cudaSuccess;
}

cudaError_t __wrap_cudaDeviceGetAttribute(int* value, cudaDeviceAttr attribute, int device) {
  const Architecture& architecture = kArchitectures.at(device);
  if (attribute == cudaDevAttrMaxSharedMemoryPerBlockOptin) {
    *value = 1024 * architecture.shared_kib;
  } else if (attribute == cudaDevAttrL2CacheSize) {
    *value = 50 << 20;  // an H100's, whose kernels alone ask
  } else {
    return cudaErrorNotSupported;
  }
  return cudaSuccess;
}

cudaError_t __wrap_cudaFuncGetAttributes(cudaFuncAttributes* attributes, const void* kernel) {
  attributes->ptxVersion = present().capability;
  attributes->maxDynamicSharedSizeBytes = allowed_bytes(kernel);
  return cudaSuccess;
}

// Too many bytes are refused at the launch, which knows the kernel's name.
cudaError_t __wrap_cudaFuncSetAttribute(const void* kernel, cudaFuncAttribute attribute, int value) {
  if (attribute != cudaFuncAttributeMaxDynamicSharedMemorySize) return cudaErrorNotSupported;
  allowed_bytes(kernel) = value;
  return cudaSuccess;
}

cudaError_t __wrap_cudaGetDriverEntryPointByVersion(const char* name, void** function) {
  if (std::string_view(name) != "cuTensorMapEncodeTiled") return cudaErrorNotSupported;
  *function = reinterpret_cast<void*>(encode_tensor_map);
  return cudaSuccess;
}
}
// NOLINTEND(readability-identifier-naming,bugprone-reserved-identifier)

}  // namespace octavo
