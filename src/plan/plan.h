// A finished plan: for each pass, the tensors it takes and the kernels it runs on them.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <span>
#include <string>
#include <vector>

#include "plan/tensor.h"
#include "runtime/device.h"

namespace octavo {

struct Port {
  std::string name;
  octavo_role role = OCTAVO_INPUT;
  int64_t index = -1;
  DType dtype = DType::kUInt8;
  Shape shape, strides;
  int64_t alignment = 1;
  bool written = false;
};

// Says which address goes into one pointer of a kernel's arguments.
struct Relocation {
  size_t field;  // the pointer's offset in the arguments
  size_t port;
  int64_t offset;  // in bytes from the port's start
};

// What a pass is run on.
struct Frame {
  const Target& target;
  Stream& stream;
  std::span<std::byte* const> ports;
};

struct Step {
  using Launch = std::function<void(const Frame&, const std::vector<Relocation>&)>;

  std::string name, implementation, refusal;
  std::vector<Relocation> relocations;
  Launch launch;
  bool delayed = false;  // see plan/delay.h
};

struct Program {
  std::vector<Port> ports;
  std::vector<Step> steps;
};

struct Plan {
  std::string op;
  Target target;
  std::array<Program, 2> passes;

  // Takes one tensor per port, and checks them all before anything runs.
  void run(octavo_pass pass, const DLTensor* tensors, CUstream_st* stream) const;
};

// The shape and strides of a caller's tensor, checked. Strides that cannot matter are made dense.
std::pair<Shape, Shape> read_layout(const DLTensor& tensor, std::string_view name);

}  // namespace octavo
