// The C API: checks what a caller passes, and lets no exception out.
#include <octavo/octavo.h>

#include <algorithm>
#include <array>
#include <new>

#include "catalog/catalog.h"
#include "catalog/schema.h"
#include "ops/comm/exchange.h"
#include "runtime/installation.h"
#include "runtime/libraries.h"
#include "runtime/threads.h"

struct octavo_plan {
  std::shared_ptr<const octavo::Plan> plan;
};

namespace octavo {
namespace {

constexpr int64_t kMaxInputs = 1 << 20;

std::string& last_error() {
  thread_local std::string message;
  return message;
}

octavo_status report(octavo_status status, const char* subject, const char* message) noexcept {
  try {
    last_error().assign(subject).append(": ").append(message);
  } catch (const std::bad_alloc&) {
    last_error().clear();
  }
  return status;
}

template <class Body>
octavo_status guarded(const char* subject, const Body& body) noexcept {
  try {
    body();
    return OCTAVO_OK;
  } catch (const Error& error) {
    return report(error.status(), subject, error.what());
  } catch (const std::bad_alloc&) {
    return report(OCTAVO_OUT_OF_MEMORY, subject, "out of host memory");
  } catch (const std::exception& error) {
    return report(OCTAVO_FAILED, subject, error.what());
  } catch (...) {
    return report(OCTAVO_FAILED, subject, "unknown error");
  }
}

bool is_pass(int32_t pass) { return pass == OCTAVO_FORWARD || pass == OCTAVO_BACKWARD; }

const Program& program_of(const octavo_plan* plan, int32_t pass) {
  require(plan != nullptr, "plan must not be null");
  require(is_pass(pass), "pass must be OCTAVO_FORWARD or OCTAVO_BACKWARD, got ", pass);
  return plan->plan->passes.at(pass);
}

template <class Item>
const Item& item_at(const std::vector<Item>& items, int64_t index) {
  require(index >= 0 && index < std::ssize(items), "index must be below ", items.size(), ", got ", index);
  return items[index];
}

template <class Struct>
void check_size(const Struct* value, const char* name) {
  require(value != nullptr, name, " must not be null");
  require(value->size >= sizeof(Struct), name, "->size must be set to the struct's size, ", sizeof(Struct), ", got ",
          value->size);
}

// The elements of a caller's array. One that was built on a later header has longer ones.
template <class Struct>
std::vector<const Struct*> elements_of(const Struct* array, int64_t count, const char* name) {
  require(count > 0 && count <= kMaxInputs, "count must be from 1 to ", kMaxInputs, ", got ", count);
  check_size(array, name);
  require(array->size % alignof(Struct) == 0, name, "->size must be the struct's size, got ", array->size);
  std::vector<const Struct*> elements(count);
  for (int64_t index = 0; index < count; ++index) {
    elements[index] = reinterpret_cast<const Struct*>(reinterpret_cast<const char*>(array) + index * array->size);
  }
  return elements;
}

DLTensor describe(const Port& port, DLDevice device) {
  return {.device = device,
          .ndim = static_cast<int32_t>(port.shape.size()),
          .dtype = to_dlpack(port.dtype),
          .shape = const_cast<int64_t*>(port.shape.data()),
          .strides = const_cast<int64_t*>(port.strides.data())};
}

const char* role_name(int32_t role) {
  constexpr std::array kNames{"OCTAVO_INPUT",          "OCTAVO_OUTPUT", "OCTAVO_OUTPUT_GRADIENT",
                              "OCTAVO_INPUT_GRADIENT", "OCTAVO_SAVED",  "OCTAVO_WORKSPACE"};
  require(role >= 0 && role < std::ssize(kNames), "a binding's role must be an octavo_role, got ", role);
  return kNames.at(role);
}

// One tensor for each port of the pass.
std::vector<DLTensor> bind_by_name(const Plan& plan, int32_t pass, const std::vector<const octavo_binding*>& bindings) {
  const std::vector<Port>& ports = plan.passes.at(pass).ports;
  const std::vector<Port>& others = plan.passes.at(1 - pass).ports;
  std::vector<const DLTensor*> found(ports.size());
  for (const octavo_binding* binding : bindings) {
    require(binding->name != nullptr, "every binding must have a name");
    auto matches = [&](const Port& port) { return port.role == binding->role && port.name == binding->name; };
    const auto port = std::ranges::find_if(ports, matches);
    if (port == ports.end()) {
      require(std::ranges::any_of(others, matches), "neither pass has a port ", binding->name, " with the role ",
              role_name(binding->role));
      continue;
    }
    require(std::exchange(found[port - ports.begin()], &binding->tensor) == nullptr, "the port ", port->name,
            " with the role ", role_name(port->role), " is bound twice");
  }
  std::vector<DLTensor> tensors;
  for (size_t index = 0; index < ports.size(); ++index) {
    const Port& port = ports[index];
    require(found[index] != nullptr || count_elements(port.shape) == 0, "the port ", port.name, " with the role ",
            role_name(port.role), " must be bound");
    tensors.push_back(found[index] != nullptr ? *found[index] : describe(port, plan.target.device));
  }
  return tensors;
}

std::shared_ptr<const Plan> create(const char* op, const char* options, const octavo_input* inputs, int64_t count) {
  const std::vector<const octavo_input*> given = elements_of(inputs, count, "inputs");
  const std::string device = name_of(inputs->tensor.device);
  std::vector<Input> described;
  for (int64_t index = 0; index < count; ++index) {
    const octavo_input& input = *given[index];
    require(input.name != nullptr, "input ", index, " must have a name");
    require(name_of(input.tensor.device) == device, input.name, " must be on ", device, " like ", inputs->name,
            ", got ", name_of(input.tensor.device));
    const auto [shape, strides] = read_layout(input.tensor, input.name);
    described.push_back(
        {input.name, from_dlpack(input.tensor.dtype, input.name), shape, strides, input.wants_gradient != 0});
  }
  return make_plan(op, options != nullptr ? options : "", inputs->tensor.device, described);
}

}  // namespace
}  // namespace octavo

using octavo::guarded;
using octavo::require;

const char* octavo_version(void) { return OCTAVO_VERSION; }

const char* octavo_last_error(void) { return octavo::last_error().c_str(); }

int64_t octavo_op_count(void) {
  int64_t count = 0;
  guarded(__func__, [&] { count = std::ssize(octavo::schemas()); });
  return count;
}

octavo_status octavo_op_at(int64_t index, octavo_op* op) {
  return guarded(__func__, [&] {
    const octavo::Schema& found = octavo::item_at(octavo::schemas(), index);
    octavo::check_size(op, "op");
    *op = {op->size, found.name, found.summary, found.is_block ? 1 : 0, std::ssize(found.fields)};
  });
}

octavo_status octavo_op_field(int64_t op_index, int64_t index, octavo_field* field) {
  return guarded(__func__, [&] {
    const octavo::Field& found = octavo::item_at(octavo::item_at(octavo::schemas(), op_index).fields, index);
    octavo::check_size(field, "field");
    *field = {field->size,  found.name.c_str(), found.kind,   found.required ? 1 : 0,
              found.values, found.fallback,     found.summary};
  });
}

octavo_status octavo_plan_create(const char* op, const char* options, const octavo_input* inputs, int64_t count,
                                 octavo_plan** plan) {
  return guarded(op != nullptr ? octavo::label_of(op) : __func__, [&] {
    require(plan != nullptr, "plan must not be null");
    *plan = nullptr;
    require(op != nullptr, "op must not be null");
    *plan = new octavo_plan{octavo::create(op, options, inputs, count)};
  });
}

void octavo_plan_destroy(octavo_plan* plan) { delete plan; }

int64_t octavo_plan_port_count(const octavo_plan* plan, int32_t pass) {
  return plan != nullptr && octavo::is_pass(pass) ? std::ssize(plan->plan->passes[pass].ports) : 0;
}

octavo_status octavo_plan_port(const octavo_plan* plan, int32_t pass, int64_t index, octavo_port* port) {
  return guarded(__func__, [&] {
    const octavo::Port& found = octavo::item_at(octavo::program_of(plan, pass).ports, index);
    octavo::check_size(port, "port");
    const DLTensor tensor = octavo::describe(found, plan->plan->target.device);
    *port = {port->size, found.name.c_str(), found.role, found.written ? 1 : 0, found.index, found.alignment, tensor};
  });
}

int64_t octavo_plan_step_count(const octavo_plan* plan, int32_t pass) {
  return plan != nullptr && octavo::is_pass(pass) ? std::ssize(plan->plan->passes[pass].steps) : 0;
}

octavo_status octavo_plan_step(const octavo_plan* plan, int32_t pass, int64_t index, octavo_step* step) {
  return guarded(__func__, [&] {
    const octavo::Step& found = octavo::item_at(octavo::program_of(plan, pass).steps, index);
    octavo::check_size(step, "step");
    *step = {step->size, found.name.c_str(), found.implementation.c_str(), found.refusal.c_str()};
  });
}

octavo_status octavo_run(const octavo_plan* plan, int32_t pass, const DLTensor* tensors, int64_t count, void* stream) {
  return guarded(plan != nullptr ? plan->plan->op.c_str() : __func__, [&] {
    const auto ports = std::ssize(octavo::program_of(plan, pass).ports);
    require(count == ports, "this pass takes ", ports, " tensors, got ", count);
    require(tensors != nullptr, "tensors must not be null");
    plan->plan->run(static_cast<octavo_pass>(pass), tensors, static_cast<CUstream_st*>(stream));
  });
}

octavo_status octavo_run_named(const octavo_plan* plan, int32_t pass, const octavo_binding* bindings, int64_t count,
                               void* stream) {
  return guarded(plan != nullptr ? plan->plan->op.c_str() : __func__, [&] {
    octavo::program_of(plan, pass);
    const std::vector<DLTensor> tensors =
        octavo::bind_by_name(*plan->plan, pass, octavo::elements_of(bindings, count, "bindings"));
    plan->plan->run(static_cast<octavo_pass>(pass), tensors.data(), static_cast<CUstream_st*>(stream));
  });
}

octavo_status octavo_set_exchange(octavo_exchange_function function, void* context) {
  return guarded(__func__, [&] { octavo::set_exchange(function, context); });
}

octavo_status octavo_set_threads(int32_t count) {
  return guarded(__func__, [&] {
    require(count >= 1 && count <= 4096, "count must be from 1 to 4096, got ", count);
    octavo::set_threads(count);
  });
}

octavo_status octavo_add_package_folder(const char* folder) {
  return guarded(__func__, [&] {
    require(folder != nullptr, "folder must not be null");
    octavo::add_package_folder(folder);
  });
}

octavo_status octavo_limit_capability(int32_t capability) {
  return guarded(__func__, [&] { octavo::limit_capability(capability); });
}

octavo_status octavo_describe(const char** json) {
  return guarded(__func__, [&] {
    require(json != nullptr, "json must not be null");
    thread_local std::string description;
    description = octavo::describe_installation();
    *json = description.c_str();
  });
}
