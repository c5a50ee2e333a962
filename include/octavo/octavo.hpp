// Octavo's C API for C++17 and later: a plan frees itself, and a failure throws. octavo.h describes the calls.
#ifndef OCTAVO_OCTAVO_HPP_
#define OCTAVO_OCTAVO_HPP_

#include <octavo/octavo.h>

#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace octavo {
// Keeps these names apart from the core's own in a program that links both.
inline namespace v0 {

class Error : public std::runtime_error {
 public:
  explicit Error(octavo_status status) : std::runtime_error(octavo_last_error()), status_(status) {}
  [[nodiscard]] octavo_status status() const { return status_; }

 private:
  octavo_status status_;
};

inline void check(octavo_status status) {
  if (status != OCTAVO_OK) throw Error(status);
}

// The name and the tensor's shape and strides must live until the plan is made.
inline octavo_input input(const char* name, const DLTensor& tensor, bool wants_gradient = false) {
  return {sizeof(octavo_input), name, tensor, wants_gradient ? 1 : 0};
}

// The name and the tensor's shape and strides must live until the pass has been started.
inline octavo_binding bind(octavo_role role, const char* name, const DLTensor& tensor) {
  return {sizeof(octavo_binding), role, name, tensor};
}

// Copies share one plan.
class Plan {
 public:
  Plan(const std::string& op, const std::string& options, const std::vector<octavo_input>& inputs) {
    octavo_plan* plan = nullptr;
    check(octavo_plan_create(op.c_str(), options.c_str(), inputs.data(), static_cast<int64_t>(inputs.size()), &plan));
    plan_.reset(plan, octavo_plan_destroy);
  }

  // Their strings and arrays live as long as the plan.
  [[nodiscard]] std::vector<octavo_port> ports(octavo_pass pass) const {
    return list(pass, octavo_plan_port_count, octavo_plan_port);
  }
  [[nodiscard]] std::vector<octavo_step> steps(octavo_pass pass) const {
    return list(pass, octavo_plan_step_count, octavo_plan_step);
  }

  void run(octavo_pass pass, const std::vector<DLTensor>& tensors, void* stream = nullptr) const {
    check(octavo_run(get(), pass, tensors.data(), static_cast<int64_t>(tensors.size()), stream));
  }

  void run_named(octavo_pass pass, const std::vector<octavo_binding>& bindings, void* stream = nullptr) const {
    check(octavo_run_named(get(), pass, bindings.data(), static_cast<int64_t>(bindings.size()), stream));
  }

  [[nodiscard]] const octavo_plan* get() const { return plan_.get(); }

 private:
  template <class Item>
  std::vector<Item> list(octavo_pass pass, int64_t (*count)(const octavo_plan*, int32_t),
                         octavo_status (*read)(const octavo_plan*, int32_t, int64_t, Item*)) const {
    std::vector<Item> items(static_cast<size_t>(count(get(), pass)));
    int64_t index = 0;
    for (Item& item : items) {
      item.size = sizeof item;
      check(read(get(), pass, index++, &item));
    }
    return items;
  }

  std::shared_ptr<octavo_plan> plan_;
};

}  // namespace v0
}  // namespace octavo

#endif  // OCTAVO_OCTAVO_HPP_
