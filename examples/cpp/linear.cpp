// Fits an FP8 linear layer to a known matrix by gradient descent, on the CPU.
//
//   cmake -S . -B build -DCMAKE_PREFIX_PATH=<where Octavo is installed> && cmake --build build && build/linear
#include <cstdio>
#include <cstdlib>
#include <octavo/octavo.hpp>
#include <random>
#include <vector>

namespace {

constexpr int64_t kRows = 256, kIn = 40, kOut = 10;
constexpr int kSteps = 40;

struct alignas(256) Block {
  char bytes[256];
};

// Enough for the port of this role in either pass.
std::vector<Block> allocate(const octavo::Plan& plan, octavo_role role) {
  std::vector<Block> memory;
  for (const octavo_pass pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) {
    for (const octavo_port& port : plan.ports(pass)) {
      const size_t blocks = static_cast<size_t>(port.tensor.shape[0]) / sizeof(Block) + 1;
      if (port.role == role && blocks > memory.size()) memory.resize(blocks);
    }
  }
  return memory;
}

// The last loss, as a share of the first.
double train() {
  std::vector<float> x(kRows * kIn), wanted(kOut * kIn), target(kRows * kOut);
  std::mt19937 generator(0);
  std::normal_distribution<float> normal;
  for (float& value : x) value = normal(generator);
  for (float& value : wanted) value = normal(generator);
  for (size_t i = 0; i < target.size(); ++i) {
    for (size_t k = 0; k < kIn; ++k) target[i] += x[i / kOut * kIn + k] * wanted[i % kOut * kIn + k];
  }

  int64_t x_shape[] = {kRows, kIn}, weight_shape[] = {kOut, kIn};
  auto matrix = [](int64_t* shape) { return DLTensor{nullptr, {kDLCPU, 0}, 2, {kDLFloat, 32, 1}, shape, nullptr, 0}; };
  const octavo::Plan plan("linear", "input.format=e4m3 weight.format=e4m3 gradient.format=e5m2",
                          {octavo::input("x", matrix(x_shape)), octavo::input("weight", matrix(weight_shape), true)});

  std::vector<float> weight(wanted.size()), dweight(wanted.size()), y(target.size()), dy(target.size());
  std::vector<Block> saved = allocate(plan, OCTAVO_SAVED), workspace = allocate(plan, OCTAVO_WORKSPACE);
  auto bind = [&](octavo_pass pass) {
    std::vector<DLTensor> tensors;
    for (const octavo_port& port : plan.ports(pass)) {
      float* const input = port.index == 0 ? x.data() : weight.data();
      void* const by_role[] = {input, y.data(), dy.data(), dweight.data(), saved.data(), workspace.data()};
      tensors.emplace_back(port.tensor).data = by_role[port.role];
    }
    return tensors;
  };
  const std::vector<DLTensor> forward = bind(OCTAVO_FORWARD), backward = bind(OCTAVO_BACKWARD);
  for (const octavo_step& step : plan.steps(OCTAVO_FORWARD)) std::printf("%s (%s)\n", step.name, step.implementation);

  std::vector<double> losses(kSteps);
  for (double& loss : losses) {
    plan.run(OCTAVO_FORWARD, forward);
    for (size_t i = 0; i < y.size(); ++i) {
      dy[i] = (y[i] - target[i]) / kRows;
      loss += (y[i] - target[i]) * dy[i] / 2;
    }
    plan.run(OCTAVO_BACKWARD, backward);
    for (size_t i = 0; i < weight.size(); ++i) weight[i] -= 0.5F * dweight[i];
  }
  std::printf("loss %.3f -> %.3f in %d steps\n", losses.front(), losses.back(), kSteps);
  return losses.back() / losses.front();
}

}  // namespace

int main() {
  try {
    return train() < 0.01 ? EXIT_SUCCESS : EXIT_FAILURE;
  } catch (const octavo::Error& error) {
    std::fprintf(stderr, "%s\n", error.what());
    return EXIT_FAILURE;
  }
}
