#include "session.h"

#include <cstring>
#include <stdexcept>

#if OCTAVO_WITH_CUDA
#include <cuda_runtime_api.h>
#endif

namespace octavo::tests {
namespace {

constexpr int kNanByte = 0xFF;

void check(octavo_status status) {
  if (status != OCTAVO_OK) throw std::runtime_error(octavo_last_error());
}

#if OCTAVO_WITH_CUDA
void check(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}
#endif

}  // namespace

bool has_gpu() {
#if OCTAVO_WITH_CUDA
  int count = 0;
  return cudaGetDeviceCount(&count) == cudaSuccess && count > 0;
#else
  return false;
#endif
}

Session::Memory Session::allocate(size_t bytes) const {
  if (bytes == 0) return nullptr;
#if OCTAVO_WITH_CUDA
  if (device_ == kDLCUDA) {
    void* data = nullptr;
    check(cudaMalloc(&data, bytes));
    check(cudaMemset(data, kNanByte, bytes));
    return {data, cudaFree};
  }
#endif
  const auto owner = std::make_shared<std::vector<uint8_t>>(bytes, kNanByte);
  return {owner, owner->data()};
}

void Session::transfer(void* to, const void* from, size_t bytes) const {
  if (bytes == 0) return;
#if OCTAVO_WITH_CUDA
  if (device_ == kDLCUDA) return check(cudaMemcpy(to, from, bytes, cudaMemcpyDefault));
#endif
  std::memcpy(to, from, bytes);
}

void Session::upload(octavo_role role, const std::string& name, const Array& array) {
  const Memory memory = allocate(array.bytes.size());
  transfer(memory.get(), array.bytes.data(), array.bytes.size());
  buffers_[{role, name}] = memory;
}

Session::Session(DLDeviceType device, const std::string& op, const std::string& options, const Arrays& inputs,
                 const Names& differentiated)
    : device_(device), inputs_(inputs) {
  std::vector<octavo_input> described;
  for (auto& [name, array] : inputs_) {
    const DLTensor tensor{.device = {device, 0},
                          .ndim = static_cast<int32_t>(array.shape.size()),
                          .dtype = array.dtype,
                          .shape = array.shape.data(),
                          .strides = array.strides.empty() ? nullptr : array.strides.data()};
    described.push_back({sizeof(octavo_input), name.c_str(), tensor, differentiated.contains(name) ? 1 : 0});
    upload(OCTAVO_INPUT, name, array);
  }
  octavo_plan* plan = nullptr;
  check(octavo_plan_create(op.c_str(), options.c_str(), described.data(), std::ssize(described), &plan));
  plan_.reset(plan, octavo_plan_destroy);
}

Arrays Session::run(octavo_pass pass, octavo_role results) {
  std::vector<DLTensor> tensors;
  Arrays written;
  for (int64_t index = 0; index < octavo_plan_port_count(plan_.get(), pass); ++index) {
    octavo_port port{sizeof port};
    check(octavo_plan_port(plan_.get(), pass, index, &port));
    const Sizes shape(port.tensor.shape, port.tensor.shape + port.tensor.ndim);
    const size_t bytes = product(shape) * port.tensor.dtype.bits / 8;
    Memory& memory = buffers_[{port.role, port.name}];
    if (port.role == results || port.role == OCTAVO_WORKSPACE ||
        (port.role == OCTAVO_SAVED && pass == OCTAVO_FORWARD)) {
      memory = allocate(bytes);
    }
    if (port.role == results) written[port.name] = {port.tensor.dtype, shape, {}, std::vector<uint8_t>(bytes)};
    tensors.emplace_back(port.tensor).data = memory.get();
  }
  check(octavo_run(plan_.get(), pass, tensors.data(), std::ssize(tensors), nullptr));
  for (auto& [name, array] : written) transfer(array.bytes.data(), buffers_[{results, name}].get(), array.bytes.size());
  return written;
}

Arrays Session::forward() { return run(OCTAVO_FORWARD, OCTAVO_OUTPUT); }

Arrays Session::backward(const Array& dy) {
  upload(OCTAVO_OUTPUT_GRADIENT, "y", dy);
  return run(OCTAVO_BACKWARD, OCTAVO_INPUT_GRADIENT);
}

Array Session::input(const std::string& name) const {
  Array array = inputs_.at(name);
  transfer(array.bytes.data(), buffers_.at({OCTAVO_INPUT, name}).get(), array.bytes.size());
  return array;
}

}  // namespace octavo::tests
