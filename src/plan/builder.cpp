#include "plan/builder.h"

#include <algorithm>
#include <limits>
#include <numeric>

#include "contracts/copy.h"
#include "plan/side_jobs.h"
#include "runtime/error.h"

namespace octavo {
namespace {

constexpr int64_t kBufferAlignment = 256;  // what cuBLASLt asks of a workspace
constexpr int64_t kVectorAlignment = 16;

bool is_temporary(const Port& port) { return port.role == OCTAVO_WORKSPACE || port.role == OCTAVO_SAVED; }

struct Lifetime {
  size_t buffer;
  size_t first = std::numeric_limits<size_t>::max(), last = 0;
  int64_t place = 0, bytes = 0;
};

// Largest first, each at the lowest offset that is free for its whole life. Returns the end of the highest.
int64_t pack(std::vector<Lifetime>& lifetimes, int64_t start) {
  std::ranges::stable_sort(lifetimes, std::greater{}, &Lifetime::bytes);
  std::vector<const Lifetime*> placed;  // by offset
  int64_t end = start;
  for (Lifetime& next : lifetimes) {
    next.place = start;
    for (const Lifetime* other : placed) {
      if (other->last < next.first || next.last < other->first) continue;
      if (next.place + next.bytes <= other->place) break;
      next.place = std::max(next.place, other->place + other->bytes);
    }
    placed.insert(std::ranges::upper_bound(placed, next.place, {}, &Lifetime::place), &next);
    end = std::max(end, next.place + next.bytes);
  }
  return end;
}

}  // namespace

Tensor Builder::add(Port port) {
  Tensor tensor{static_cast<int>(buffers_.size()), port.dtype, port.shape, port.strides};
  port.alignment = target_.is_cuda() ? kVectorAlignment : size_of(port.dtype);
  buffers_.push_back({std::move(port), round_up(tensor.elements() * size_of(tensor.dtype), kBufferAlignment)});
  return tensor;
}

Tensor Builder::input(const std::string& name, DType dtype, const Shape& shape, const Shape& strides) {
  return add({name, OCTAVO_INPUT, inputs_++, dtype, shape, strides});
}

Tensor Builder::temporary(DType dtype, const Shape& shape) {
  return add({"", OCTAVO_WORKSPACE, -1, dtype, shape, dense_strides(shape)});
}

Tensor Builder::zeros(DType dtype, const Shape& shape) {
  Tensor tensor = temporary(dtype, shape);
  buffers_.back().zeroed = true;
  return tensor;
}

bool Builder::can_export(const Tensor& tensor) const {
  const Buffer& buffer = buffers_.at(tensor.buffer);
  return is_temporary(buffer.port) && !buffer.zeroed && tensor.is_dense() &&
         tensor.elements() == count_elements(buffer.port.shape);
}

void Builder::export_as(const Tensor& tensor, const std::string& name, octavo_role role, int64_t index) {
  if (!can_export(tensor)) fail(OCTAVO_FAILED, name, " is not a whole temporary");
  Port& port = buffers_.at(tensor.buffer).port;
  port = {name, role, index, tensor.dtype, tensor.shape, dense_strides(tensor.shape), port.alignment};
}

void Builder::output(const std::string& name, const Tensor& tensor) {
  export_as(tensor, name, OCTAVO_OUTPUT, outputs_++);
}

void Builder::input_gradient(const Tensor& input, const Tensor& gradient) {
  const Port port = buffers_.at(input.buffer).port;
  export_as(gradient, port.name, OCTAVO_INPUT_GRADIENT, port.index);
}

Tensor Builder::output_gradient(const std::string& name, DType dtype, const Shape& shape) {
  const auto output = std::ranges::find_if(
      buffers_, [&](const Buffer& buffer) { return buffer.port.role == OCTAVO_OUTPUT && buffer.port.name == name; });
  const int64_t index = output == buffers_.end() ? -1 : output->port.index;
  return add({name, OCTAVO_OUTPUT_GRADIENT, index, dtype, shape, dense_strides(shape)});
}

Tensor Builder::noted_amax(const Tensor& tensor) const {
  return can_export(tensor) ? buffers_.at(tensor.buffer).amax : Tensor{};
}

void Builder::begin_backward() {
  pass_ = OCTAVO_BACKWARD;
  for (Buffer& buffer : buffers_) buffer.amax = {};  // it does not outlive its pass
}

void Builder::record(Recording recording) {
  for (const Use& use : recording.uses) {
    if (use.access != Access::kRead) buffers_.at(use.buffer).amax = {};
  }
  recording.step.name.insert(0, prefix_);
  recordings_.at(pass_).push_back(std::move(recording));
}

// Walks back from the last step, so a buffer is known to be needed by the time its writers are reached.
void Builder::prune() {
  std::vector<bool> needed(buffers_.size());
  for (size_t index = 0; index < buffers_.size(); ++index) needed[index] = !is_temporary(buffers_[index].port);
  for (const octavo_pass pass : {OCTAVO_BACKWARD, OCTAVO_FORWARD}) {
    std::vector<Recording>& recordings = recordings_.at(pass);
    for (auto recording = recordings.end(); recording != recordings.begin();) {
      std::vector<Use>& uses = (--recording)->uses;
      std::erase_if(uses, [&](const Use& use) { return use.access == Access::kOffer && !needed[use.buffer]; });
      const bool matters = std::ranges::any_of(uses, [&](const Use& use) {
        return (use.access == Access::kWrite || use.access == Access::kOffer) && needed[use.buffer];
      });
      if (!matters) {
        recording = recordings.erase(recording);
        continue;
      }
      for (const Use& use : uses) {
        if (use.access == Access::kRead) needed[use.buffer] = true;
      }
    }
  }
}

int64_t Builder::place_saved() {
  int64_t end = 0;
  for (Buffer& buffer : buffers_) {
    if (!is_temporary(buffer.port) || !buffer.used[OCTAVO_FORWARD] || !buffer.used[OCTAVO_BACKWARD]) continue;
    if (buffer.zeroed) fail(OCTAVO_FAILED, "a zeroed temporary outlives its pass");
    buffer.port.role = OCTAVO_SAVED;
    buffer.place = std::exchange(end, end + buffer.bytes);
  }
  return end;
}

int64_t Builder::place_workspace(octavo_pass pass, int64_t& zeroed_bytes) {
  std::vector<Lifetime> lifetimes(buffers_.size());
  for (size_t index = 0; index < buffers_.size(); ++index) lifetimes[index].buffer = index;
  const std::vector<Recording>& recordings = recordings_.at(pass);
  for (size_t step = 0; step < recordings.size(); ++step) {
    for (const Use& use : recordings[step].uses) {
      Lifetime& lifetime = lifetimes[use.buffer];
      lifetime.first = std::min(lifetime.first, step);
      lifetime.last = step;
      lifetime.bytes = buffers_[use.buffer].bytes;
    }
  }
  std::erase_if(lifetimes, [&](const Lifetime& lifetime) {
    const Buffer& buffer = buffers_[lifetime.buffer];
    return buffer.port.role != OCTAVO_WORKSPACE || !buffer.used.at(pass) || buffer.zeroed;
  });
  for (Buffer& buffer : buffers_) {
    if (buffer.zeroed && buffer.used.at(pass)) buffer.place = std::exchange(zeroed_bytes, zeroed_bytes + buffer.bytes);
  }
  const int64_t end = pack(lifetimes, zeroed_bytes);
  for (const Lifetime& lifetime : lifetimes) buffers_[lifetime.buffer].place = lifetime.place;
  return end;
}

Program Builder::link(octavo_pass pass, int64_t saved_bytes) {
  int64_t zeroed_bytes = 0;
  const int64_t workspace_bytes = place_workspace(pass, zeroed_bytes);

  std::vector<size_t> order(buffers_.size());
  std::iota(order.begin(), order.end(), 0);
  std::ranges::stable_sort(
      order, {}, [&](size_t index) { return std::pair(buffers_[index].port.role, buffers_[index].port.index); });
  // Without tokens nothing may read an output's gradient, not even a scalar loss's. But a framework learns from its
  // port that the output is differentiable.
  auto is_gradient = [](const Port& port) { return port.role == OCTAVO_OUTPUT_GRADIENT && port.index >= 0; };
  const bool empty = std::ranges::any_of(
      buffers_, [&](const Buffer& buffer) { return is_gradient(buffer.port) && buffer.bytes == 0; });
  Program program;
  std::vector<size_t> port_of(buffers_.size());
  for (const size_t index : order) {
    const Port& port = buffers_[index].port;
    const bool empty_gradient = empty && is_gradient(port);
    const bool always =
        pass == OCTAVO_FORWARD ? port.role <= OCTAVO_OUTPUT : port.role == OCTAVO_INPUT_GRADIENT || empty_gradient;
    if (is_temporary(port) || !(always || buffers_[index].used.at(pass))) continue;
    port_of[index] = program.ports.size();
    program.ports.push_back(port);
  }
  const size_t saved = program.ports.size();
  const size_t workspace = saved + 1;
  const int64_t alignment = target_.is_cuda() ? kBufferAlignment : kVectorAlignment;
  program.ports.push_back({"saved", OCTAVO_SAVED, -1, DType::kUInt8, {saved_bytes}, {1}, alignment});
  program.ports.push_back({"workspace", OCTAVO_WORKSPACE, -1, DType::kUInt8, {workspace_bytes}, {1}, alignment});

  if (zeroed_bytes > 0) {
    Kernel<ClearArgs> clear;
    clear->bytes = zeroed_bytes;
    program.steps.push_back(clear.step("clear"));
    program.steps.back().relocations = {{offsetof(ClearArgs, data), workspace, 0}};
  }
  for (Recording& recording : recordings_.at(pass)) {
    for (const Use& use : recording.uses) {
      const Buffer& buffer = buffers_[use.buffer];
      const octavo_role role = buffer.port.role;
      const size_t port = role == OCTAVO_SAVED ? saved : (role == OCTAVO_WORKSPACE ? workspace : port_of[use.buffer]);
      recording.step.relocations.push_back(
          {use.field, port, (is_temporary(buffer.port) ? buffer.place : 0) + use.offset});
      program.ports[port].written |= use.access != Access::kRead;
    }
    // Beside an empty axis the others may be huge, and a kernel would loop over them for nothing.
    const bool has_result = std::ranges::any_of(recording.uses, [&](const Use& use) {
      return (use.access == Access::kWrite || use.access == Access::kOffer) && buffers_[use.buffer].bytes > 0;
    });
    if (has_result) program.steps.push_back(std::move(recording.step));
  }
  return program;
}

Plan Builder::finish(const std::string& op) {
  prune();
  for (const octavo_pass pass : {OCTAVO_FORWARD, OCTAVO_BACKWARD}) {
    hand_out_side_jobs(recordings_.at(pass));
    for (const Recording& recording : recordings_.at(pass)) {
      for (const Use& use : recording.uses) buffers_[use.buffer].used.at(pass) = true;
    }
  }
  const int64_t saved_bytes = place_saved();
  return {op, target_, {link(OCTAVO_FORWARD, saved_bytes), link(OCTAVO_BACKWARD, saved_bytes)}};
}

}  // namespace octavo
