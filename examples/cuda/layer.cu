// Trains a whole transformer layer in FP8 on a GPU: one call forward and one backward, with ports bound by name.
//
// The layer is Gemma's, with a norm before and after both branches. It learns to halve its input.
//
//   cmake -S . -B build -DCMAKE_PREFIX_PATH=<where Octavo is installed> && cmake --build build && build/layer
#include <cuda_bf16.h>
#include <cuda_runtime.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <map>
#include <memory>
#include <octavo/octavo.hpp>
#include <random>
#include <string>
#include <vector>

namespace {

constexpr int64_t kBatch = 4, kLength = 128, kHidden = 256, kHeads = 4, kFfn = 512;
constexpr int kSteps = 60, kThreads = 256;
constexpr float kLearningRate = 0.05F;

const std::string kOptions =
    "blocks=residual(norm:qkv,linear:qkv,attention,linear:proj,norm:after_attention),"
    "residual(norm:fc1,linear:fc1,activation,linear:fc2,norm:after_mlp) "
    "layout=bshd window_right=0 activation=geglu heads=" +
    std::to_string(kHeads) + " head_size=" + std::to_string(kHidden / kHeads) +
    " qkv.normalization=RMSNorm after_attention.normalization=RMSNorm"
    " fc1.normalization=RMSNorm after_mlp.normalization=RMSNorm"
    " dtype=bfloat16 input.format=e4m3 weight.format=e4m3 gradient.format=e5m2";

void check_cuda(cudaError_t status) {
  if (status != cudaSuccess) throw std::runtime_error(cudaGetErrorString(status));
}

// The loss is the mean over tokens of |y - x / 2|^2 / 2.
__global__ void differentiate_loss(const float* x, const __nv_bfloat16* y, __nv_bfloat16* dy, float* loss, int count) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index >= count) return;
  const float error = __bfloat162float(y[index]) - x[index] / 2;
  dy[index] = __float2bfloat16(error / (kBatch * kLength));
  atomicAdd(loss, error * error / (2 * kBatch * kLength));
}

__global__ void descend(float* parameter, const float* gradient, int count) {
  const int index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) parameter[index] -= kLearningRate * gradient[index];
}

int count_elements(const DLTensor& tensor) {
  int64_t count = 1;
  for (int axis = 0; axis < tensor.ndim; ++axis) count *= tensor.shape[axis];
  return static_cast<int>(count);
}

int count_blocks(int elements) { return (elements + kThreads - 1) / kThreads; }

// Device memory for every port of both passes.
class Memory {
 public:
  explicit Memory(const octavo::Plan& plan) {
    for (const octavo_pass pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) {
      for (const octavo_port& port : plan.ports(pass)) {
        const auto [place, is_new] = tensors_.try_emplace({port.role, port.name}, port.tensor);
        // The passes share one workspace, as large as the larger needs it.
        if (!is_new && count_elements(port.tensor) > count_elements(place->second)) place->second = port.tensor;
      }
    }
    for (auto& [key, tensor] : tensors_) {
      check_cuda(cudaMalloc(&tensor.data, static_cast<size_t>(count_elements(tensor)) * tensor.dtype.bits / 8));
      owners_.emplace_back(tensor.data, cudaFree);
      bindings_.push_back(octavo::bind(static_cast<octavo_role>(key.first), key.second.c_str(), tensor));
    }
  }

  const std::vector<octavo_binding>& bindings() const { return bindings_; }
  const DLTensor& tensor(octavo_role role, const std::string& name) const { return tensors_.at({role, name}); }
  template <class T>
  T* data(octavo_role role, const std::string& name) const {
    return static_cast<T*>(tensor(role, name).data);
  }

 private:
  std::map<std::pair<int32_t, std::string>, DLTensor> tensors_;
  std::vector<std::shared_ptr<void>> owners_;
  std::vector<octavo_binding> bindings_;
};

void fill(const DLTensor& tensor, float mean, float deviation, std::mt19937& generator) {
  std::normal_distribution<float> normal(mean, deviation);
  std::vector<float> values(count_elements(tensor));
  std::generate(values.begin(), values.end(), [&] { return normal(generator); });
  check_cuda(cudaMemcpy(tensor.data, values.data(), values.size() * sizeof(float), cudaMemcpyHostToDevice));
}

// The last loss, as a share of the first.
float train() {
  std::map<std::string, std::vector<int64_t>> parameters{{"qkv.weight", {3 * kHidden, kHidden}},
                                                         {"proj.weight", {kHidden, kHidden}},
                                                         {"qkv.gamma", {kHidden}},
                                                         {"after_attention.gamma", {kHidden}},
                                                         {"fc1.weight", {2 * kFfn, kHidden}},
                                                         {"fc2.weight", {kHidden, kFfn}},
                                                         {"fc1.gamma", {kHidden}},
                                                         {"after_mlp.gamma", {kHidden}}};
  std::vector<int64_t> x_shape{kBatch, kLength, kHidden};
  auto floats = [](std::vector<int64_t>& shape) {
    return DLTensor{nullptr, {kDLCUDA, 0}, static_cast<int32_t>(shape.size()), {kDLFloat, 32, 1}, shape.data(), nullptr,
                    0};
  };
  std::vector<octavo_input> inputs{octavo::input("x", floats(x_shape))};
  for (auto& [name, shape] : parameters) inputs.push_back(octavo::input(name.c_str(), floats(shape), true));
  const octavo::Plan plan("sequential", kOptions, inputs);
  for (const octavo_step& step : plan.steps(OCTAVO_FORWARD)) std::printf("%s (%s)\n", step.name, step.implementation);

  const Memory memory(plan);
  std::mt19937 generator(0);
  fill(memory.tensor(OCTAVO_INPUT, "x"), 0, 1, generator);
  for (const auto& [name, shape] : parameters) {
    fill(memory.tensor(OCTAVO_INPUT, name), shape.size() == 1 ? 1 : 0, 0.05F, generator);
  }

  float* device_losses = nullptr;
  check_cuda(cudaMalloc(&device_losses, kSteps * sizeof(float)));
  const std::shared_ptr<void> owner(device_losses, cudaFree);
  check_cuda(cudaMemset(device_losses, 0, kSteps * sizeof(float)));
  const int count = count_elements(memory.tensor(OCTAVO_INPUT, "x"));
  for (int step = 0; step < kSteps; ++step) {
    plan.run_named(OCTAVO_FORWARD, memory.bindings());
    differentiate_loss<<<count_blocks(count), kThreads>>>(
        memory.data<float>(OCTAVO_INPUT, "x"), memory.data<__nv_bfloat16>(OCTAVO_OUTPUT, "y"),
        memory.data<__nv_bfloat16>(OCTAVO_OUTPUT_GRADIENT, "y"), device_losses + step, count);
    plan.run_named(OCTAVO_BACKWARD, memory.bindings());
    for (const auto& [name, shape] : parameters) {
      const int elements = count_elements(memory.tensor(OCTAVO_INPUT, name));
      descend<<<count_blocks(elements), kThreads>>>(memory.data<float>(OCTAVO_INPUT, name),
                                                    memory.data<float>(OCTAVO_INPUT_GRADIENT, name), elements);
    }
    check_cuda(cudaGetLastError());
  }
  std::vector<float> losses(kSteps);
  check_cuda(cudaMemcpy(losses.data(), device_losses, kSteps * sizeof(float), cudaMemcpyDeviceToHost));
  std::printf("loss %.1f -> %.1f in %d steps\n", losses.front(), losses.back(), kSteps);
  return losses.back() / losses.front();
}

}  // namespace

int main() {
  try {
    return train() < 0.2F ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const std::runtime_error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
