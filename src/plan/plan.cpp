#include "plan/plan.h"

#include <algorithm>

#include "plan/capture.h"
#include "runtime/error.h"
#include "runtime/profiler.h"

namespace octavo {
namespace {

// Allocates nothing, as it runs for every tensor of every call.
bool has_layout(const DLTensor& tensor, const Port& port) {
  if (tensor.ndim < 0 || static_cast<size_t>(tensor.ndim) != port.shape.size()) return false;
  if (tensor.ndim > 0 && tensor.shape == nullptr) return false;
  if (!std::equal(port.shape.begin(), port.shape.end(), tensor.shape)) return false;
  if (std::ranges::count(port.shape, 0) > 0) return true;
  int64_t dense = 1;
  for (size_t axis = port.shape.size(); axis-- > 0; dense *= port.shape[axis]) {
    const int64_t stride = tensor.strides != nullptr ? tensor.strides[axis] : dense;
    if (port.shape[axis] > 1 && stride != port.strides[axis]) return false;
  }
  return true;
}

bool is_large_enough(const DLTensor& tensor, const Port& port) {
  return tensor.ndim == 1 && tensor.shape != nullptr && tensor.shape[0] >= port.shape[0] &&
         (tensor.strides == nullptr || tensor.strides[0] == 1 || tensor.shape[0] <= 1);
}

std::byte* checked_address(const DLTensor& tensor, const Port& port, DLDevice device) {
  const char* prefix =
      port.role == OCTAVO_INPUT_GRADIENT || port.role == OCTAVO_OUTPUT_GRADIENT ? "the gradient of " : "";
  if (tensor.device.device_type != device.device_type ||
      (device.device_type != kDLCPU && tensor.device.device_id != device.device_id)) {
    fail(OCTAVO_INVALID_ARGUMENT, prefix, port.name, " must be on ", name_of(device), ", got ", name_of(tensor.device));
  }
  if (const DType dtype = from_dlpack(tensor.dtype, port.name); dtype != port.dtype) {
    fail(OCTAVO_INVALID_DTYPE, prefix, port.name, " must have dtype ", port.dtype, ", got ", dtype);
  }
  if (!(port.role >= OCTAVO_SAVED ? is_large_enough(tensor, port) : has_layout(tensor, port))) {
    const auto [shape, strides] = read_layout(tensor, port.name);
    fail(OCTAVO_INVALID_ARGUMENT, prefix, port.name, " must have shape ", port.shape, " and strides ", port.strides,
         ", got ", shape, " and ", strides);
  }
  if (std::ranges::count(port.shape, 0) > 0) return static_cast<std::byte*>(tensor.data);
  require(tensor.data != nullptr, prefix, port.name, " has no data");
  std::byte* address = static_cast<std::byte*>(tensor.data) + tensor.byte_offset;
  if (reinterpret_cast<uintptr_t>(address) % static_cast<uintptr_t>(port.alignment) != 0) {
    fail(OCTAVO_MISALIGNED, prefix, port.name, " must start at a multiple of ", port.alignment, " bytes");
  }
  return address;
}

}  // namespace

std::pair<Shape, Shape> read_layout(const DLTensor& tensor, std::string_view name) {
  require(tensor.ndim >= 0 && static_cast<size_t>(tensor.ndim) <= kMaxRank, name, " must have at most ", kMaxRank,
          " axes, got ", tensor.ndim);
  require(tensor.ndim == 0 || tensor.shape != nullptr, name, " has no shape");
  const Shape shape(tensor.shape, tensor.shape + tensor.ndim);
  Shape strides = dense_strides(shape);
  if (tensor.strides == nullptr || count_elements(shape) == 0) return {shape, strides};
  for (size_t axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 1) continue;
    strides[axis] = tensor.strides[axis];
    require(strides[axis] >= 0 && strides[axis] <= kMaxElements / shape[axis], name,
            " must have strides that are not negative and span at most 2^44 elements, got ", strides[axis], " on axis ",
            axis);
  }
  return {shape, strides};
}

void Plan::run(octavo_pass pass, const DLTensor* tensors, CUstream_st* stream) const {
  const ProfilerRange range(op, pass == OCTAVO_FORWARD ? " forward" : " backward");
  const Program& program = passes.at(pass);
  std::vector<std::byte*> addresses(program.ports.size());
  for (size_t port = 0; port < program.ports.size(); ++port) {
    addresses[port] = checked_address(tensors[port], program.ports[port], target.device);
  }
  const DeviceGuard guard(target.device);
  const bool is_captured = target.is_cuda() && share_with_capture(program.steps, stream);
  // A profiler ties a kernel to the range in which it was launched.
  Stream gathering(stream, !is_captured && !is_profiler_attached());
  const Frame frame{target, gathering, addresses};
  for (const Step& step : program.steps) {
    const ProfilerRange step_range(step.name);
    step.launch(frame, step.relocations);
  }
  gathering.flush();
}

}  // namespace octavo
