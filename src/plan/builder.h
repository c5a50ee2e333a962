// Records the kernels of a forward and a backward pass, and turns them into a plan.
//
// Ops and blocks record everything they could compute. finish() drops what no output needs, keeps for the backward
// pass exactly the buffers that it reads, and packs the rest into the workspace by lifetime.
#pragma once

#include <cstring>
#include <string>
#include <utility>
#include <vector>

#include "plan/recording.h"

namespace octavo {

class Builder {
 public:
  explicit Builder(const Target& target) : target_(target) {}

  [[nodiscard]] const Target& target() const { return target_; }

  Tensor input(const std::string& name, DType dtype, const Shape& shape, const Shape& strides);
  // Lets an input that kernels touch one element at a time start at any element.
  void allow_any_address(const Tensor& input) { buffers_.at(input.buffer).port.alignment = size_of(input.dtype); }
  Tensor temporary(DType dtype, const Shape& shape);
  // A small temporary that starts as zeros. One call clears all of a pass's, so none may outlive its pass.
  Tensor zeros(DType dtype, const Shape& shape);

  // Whether `tensor` is a whole temporary, which can become an output or a gradient with no copy.
  [[nodiscard]] bool can_export(const Tensor& tensor) const;
  void output(const std::string& name, const Tensor& tensor);
  void input_gradient(const Tensor& input, const Tensor& gradient);
  Tensor output_gradient(const std::string& name, DType dtype, const Shape& shape);

  // Says that the step just recorded takes the amax of all of a temporary. A later write to it makes that void.
  void note_amax(const Tensor& tensor, const Tensor& amax) { buffers_.at(tensor.buffer).amax = amax; }
  // Absent unless `tensor` is the whole of such a temporary.
  [[nodiscard]] Tensor noted_amax(const Tensor& tensor) const;

  void begin_backward();
  void record(Recording recording);
  // These two are about the step just recorded. See plan/side_jobs.h.
  void offer_side_job(SideJob job) { recordings_.at(pass_).back().side_job = std::move(job); }
  void offer_to_carry(Carrier carrier) { recordings_.at(pass_).back().carrier = std::move(carrier); }
  Plan finish(const std::string& op);
  // Moves the steps whose names end in "wgrad" to the end of the backward pass. See plan/delay.h.
  void delay_wgrad();

  // Prefixes the names of the steps recorded while it lives.
  class Scope {
   public:
    Scope(Builder& builder, const std::string& name) : builder_(builder), size_(builder.prefix_.size()) {
      if (!name.empty()) builder.prefix_ += name + '.';
    }
    ~Scope() { builder_.prefix_.resize(size_); }
    Scope(const Scope&) = delete;
    Scope& operator=(const Scope&) = delete;

   private:
    Builder& builder_;
    size_t size_;
  };

 private:
  struct Buffer {
    Port port;  // a temporary's role is OCTAVO_WORKSPACE or OCTAVO_SAVED
    int64_t bytes = 0;
    bool zeroed = false;
    std::array<bool, 2> used{};
    int64_t place = 0;  // a temporary's offset in its port
    Tensor amax;
  };

  Tensor add(Port port);
  void export_as(const Tensor& tensor, const std::string& name, octavo_role role, int64_t index);
  void prune();
  int64_t place_saved();
  int64_t place_workspace(octavo_pass pass, int64_t& zeroed_bytes);
  Program link(octavo_pass pass, int64_t saved_bytes);

  Target target_;
  octavo_pass pass_ = OCTAVO_FORWARD;
  std::string prefix_;
  int64_t inputs_ = 0, outputs_ = 0;
  std::vector<Buffer> buffers_;
  std::array<std::vector<Recording>, 2> recordings_;
};

// One kernel launch. Fill in its arguments, tie each pointer to a tensor, and record it. The pointer of an absent
// tensor stays null.
template <class Args>
class Kernel {
 public:
  Args* operator->() { return &args_; }
  Args& operator*() { return args_; }

  template <class T>
  void read(const T*& pointer, const Tensor& tensor) {
    bind(&pointer, tensor, Access::kRead);
  }
  template <class T>
  void write(T*& pointer, const Tensor& tensor) {
    bind(&pointer, tensor, Access::kWrite);
  }
  template <class T>
  void offer(T*& pointer, const Tensor& tensor) {
    bind(&pointer, tensor, Access::kOffer);
  }
  template <class T>
  void update(T*& pointer, const Tensor& tensor) {
    bind(&pointer, tensor, Access::kUpdate);
  }

  Step step(std::string name, std::string implementation = "octavo", std::string refusal = "") const {
    auto launch = [planned = args_](const Frame& frame, const std::vector<Relocation>& relocations) {
      Args args = planned;
      for (const Relocation& relocation : relocations) {
        const std::byte* address = frame.ports[relocation.port] + relocation.offset;
        std::memcpy(reinterpret_cast<std::byte*>(&args) + relocation.field, &address, sizeof address);
      }
      if constexpr (kWithCuda) {
        if (frame.target.is_cuda()) return run(Cuda{frame.stream, frame.target.multiprocessors}, args);
      }
      if constexpr (requires { run(Cpu{}, args); }) run(Cpu{}, args);
    };
    return {std::move(name), std::move(implementation), std::move(refusal), {}, launch};
  }

  template <class... Description>
  void record(Builder& builder, const Description&... description) const {
    builder.record({step(description...), uses_});
  }

  [[nodiscard]] SideJob as_side_job(int64_t size) const {
    static_assert(std::is_trivially_copyable_v<Args>);
    const Argument bytes = bytes_of(args_);
    return {{bytes.begin(), bytes.end()}, uses_, size};
  }

  // `job` is the member that takes a side job's arguments.
  template <class Job>
  [[nodiscard]] Carrier as_carrier(Job Args::* job, int64_t capacity) const {
    auto launch_with = [kernel = *this, job](Argument bytes) mutable {
      std::memcpy(&(kernel.args_.*job), bytes.data(), sizeof(Job));
      return kernel.step("").launch;
    };
    return {offset_of(&(args_.*job)), capacity, launch_with};
  }

 private:
  size_t offset_of(const void* member) const {
    return static_cast<size_t>(static_cast<const std::byte*>(member) - reinterpret_cast<const std::byte*>(&args_));
  }

  void bind(const void* pointer, const Tensor& tensor, Access access) {
    if (tensor) uses_.push_back({offset_of(pointer), tensor.buffer, tensor.offset * size_of(tensor.dtype), access});
  }

  Args args_{};
  std::vector<Use> uses_;
};

}  // namespace octavo
