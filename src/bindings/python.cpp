// octavo._core: the C API for Python, on the stable ABI. Tensors come through DLPack; python/octavo/_core.pyi
// describes the functions.
#include <Python.h>
#include <octavo/octavo.h>

#include <cstring>
#include <new>
#include <string>
#include <vector>

#include "bindings/python_flatten.h"
#include "bindings/python_objects.h"
#include "bindings/xla.h"

namespace {

using octavo::python::checked;
using octavo::python::Owned;
using octavo::python::parse;
using octavo::python::Raised;

constexpr const char* kPlanCapsule = "octavo_plan";

[[noreturn]] void raise(PyObject* type, const char* message) {
  // A message may quote a caller's bytes, which need not be UTF-8.
  const Owned text(checked(PyUnicode_DecodeUTF8(message, static_cast<Py_ssize_t>(strlen(message)), "replace")));
  PyErr_SetObject(type, text.get());
  throw Raised{};
}

void check(octavo_status status) {
  if (status != OCTAVO_OK && PyErr_Occurred() != nullptr) throw Raised{};  // by a collective
  switch (status) {
    case OCTAVO_OK:
      return;
    case OCTAVO_INVALID_ARGUMENT:
      raise(PyExc_ValueError, octavo_last_error());
    case OCTAVO_INVALID_DTYPE:
      raise(PyExc_TypeError, octavo_last_error());
    case OCTAVO_MISALIGNED:
      raise(PyExc_BufferError, octavo_last_error());
    case OCTAVO_UNSUPPORTED:
      raise(PyExc_NotImplementedError, octavo_last_error());
    case OCTAVO_OUT_OF_MEMORY:
      raise(PyExc_MemoryError, octavo_last_error());
    default:
      raise(PyExc_RuntimeError, octavo_last_error());
  }
}

// Views of a list of tensors. `exporter` is a framework's DLPack exchange table, or a function that gives a capsule.
// If it is None, the list holds descriptions of tensors that have no data.
class Views {
 public:
  Views(PyObject* exporter, PyObject* list) {
    const Py_ssize_t count = PyList_Size(list);
    if (count < 0) throw Raised{};
    tensors_.resize(count);
    const auto* exchange = static_cast<const DLPackExchangeAPI*>(
        PyCapsule_CheckExact(exporter) ? checked(PyCapsule_GetPointer(exporter, "dlpack_exchange_api")) : nullptr);
    for (Py_ssize_t index = 0; index < count; ++index) {
      PyObject* tensor = checked(PyList_GetItem(list, index));
      if (exporter == Py_None) {
        tensors_[index] = describe(tensor);
        continue;
      }
      if (exchange != nullptr) {
        if (exchange->dltensor_from_py_object_no_sync(tensor, &tensors_[index]) != 0) throw Raised{};
        continue;
      }
      PyObject* capsule = checked(PyObject_CallFunctionObjArgs(exporter, tensor, nullptr));
      capsules_.emplace_back(capsule);
      int code = -1;
      if (PyTuple_Check(capsule) && PyArg_ParseTuple(capsule, "Oi", &capsule, &code) == 0) throw Raised{};
      tensors_[index] = static_cast<DLManagedTensor*>(checked(PyCapsule_GetPointer(capsule, "dltensor")))->dl_tensor;
      if (code >= 0) tensors_[index].dtype.code = code;
    }
    // A framework calls pinned memory a device of its own.
    for (DLTensor& tensor : tensors_) {
      if (tensor.device.device_type == kDLCUDAHost) tensor.device = {kDLCPU, 0};
    }
  }

  [[nodiscard]] const std::vector<DLTensor>& tensors() const { return tensors_; }

 private:
  int64_t* read_sizes(PyObject* tuple, Py_ssize_t rank) {
    std::vector<int64_t>& sizes = sizes_.emplace_back(rank);
    for (Py_ssize_t axis = 0; axis < rank; ++axis)
      sizes[axis] = PyLong_AsLongLong(checked(PyTuple_GetItem(tuple, axis)));
    if (PyErr_Occurred() != nullptr) throw Raised{};
    return sizes.data();
  }

  DLTensor describe(PyObject* description) {
    DLTensor tensor{.dtype = {.lanes = 1}};
    PyObject *shape = nullptr, *strides = nullptr;
    parse(description, "iibbO!O!", &tensor.device.device_type, &tensor.device.device_id, &tensor.dtype.code,
          &tensor.dtype.bits, &PyTuple_Type, &shape, &PyTuple_Type, &strides);
    tensor.ndim = static_cast<int32_t>(PyTuple_Size(shape));
    tensor.shape = read_sizes(shape, tensor.ndim);
    tensor.strides = read_sizes(strides, tensor.ndim);
    return tensor;
  }

  std::vector<DLTensor> tensors_;
  std::vector<std::vector<int64_t>> sizes_;
  std::vector<Owned> capsules_;
};

template <class Body>
octavo_status without_interpreter_lock(const Body& body) {
  PyThreadState* state = PyEval_SaveThread();
  const octavo_status status = body();
  PyEval_RestoreThread(state);
  return status;
}

const octavo_plan* plan_of(PyObject* capsule) {
  return static_cast<const octavo_plan*>(checked(PyCapsule_GetPointer(capsule, kPlanCapsule)));
}

template <class Make>
PyObject* make_list(int64_t count, const Make& make) {
  Owned list(checked(PyList_New(count)));
  for (int64_t index = 0; index < count; ++index) PyList_SetItem(list.get(), index, checked(make(index)));
  return list.release();
}

PyObject* signature(PyObject* arguments) {
  PyObject *exporter = nullptr, *list = nullptr;
  parse(arguments, "OO", &exporter, &list);
  const Views views(exporter, list);
  std::vector<int64_t> words;
  words.reserve(views.tensors().size() * 12);
  for (const DLTensor& tensor : views.tensors()) {
    words.insert(words.end(), {tensor.device.device_type, tensor.device.device_id, tensor.dtype.code, tensor.dtype.bits,
                               tensor.strides != nullptr ? tensor.ndim : -1 - tensor.ndim});
    words.insert(words.end(), tensor.shape, tensor.shape + tensor.ndim);
    if (tensor.strides != nullptr) words.insert(words.end(), tensor.strides, tensor.strides + tensor.ndim);
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(words.data()),
                                   static_cast<Py_ssize_t>(words.size() * sizeof(int64_t)));
}

PyObject* plan(PyObject* arguments) {
  const char *op = nullptr, *options = nullptr;
  PyObject *names = nullptr, *exporter = nullptr, *list = nullptr, *wants_gradient = nullptr;
  parse(arguments, "ssOOOO", &op, &options, &names, &exporter, &list, &wants_gradient);
  const Views views(exporter, list);
  std::vector<octavo_input> inputs;
  for (const DLTensor& tensor : views.tensors()) {
    const Py_ssize_t index = std::ssize(inputs);
    const char* name = checked(PyUnicode_AsUTF8AndSize(checked(PyTuple_GetItem(names, index)), nullptr));
    const bool wanted = checked(PyTuple_GetItem(wants_gradient, index)) == Py_True;
    inputs.push_back({sizeof(octavo_input), name, tensor, wanted ? 1 : 0});
  }
  octavo_plan* made = nullptr;
  check(without_interpreter_lock(
      [&] { return octavo_plan_create(op, options, inputs.data(), std::ssize(inputs), &made); }));
  PyObject* capsule = PyCapsule_New(made, kPlanCapsule, [](PyObject* self) {
    octavo_plan_destroy(static_cast<octavo_plan*>(PyCapsule_GetPointer(self, kPlanCapsule)));
  });
  if (capsule == nullptr) octavo_plan_destroy(made);
  return capsule;
}

PyObject* ports(PyObject* arguments) {
  PyObject* capsule = nullptr;
  int pass = 0;
  parse(arguments, "Oi", &capsule, &pass);
  return make_list(octavo_plan_port_count(plan_of(capsule), pass), [&](int64_t index) {
    octavo_port port{sizeof port};
    check(octavo_plan_port(plan_of(capsule), pass, index, &port));
    auto by_axis = [&](const int64_t* values) {
      return Owned(make_list(port.tensor.ndim, [&](int64_t axis) { return PyLong_FromLongLong(values[axis]); }));
    };
    return Py_BuildValue("siL(ii)OOLO", port.name, port.role, static_cast<long long>(port.index),
                         port.tensor.dtype.code, port.tensor.dtype.bits, by_axis(port.tensor.shape).get(),
                         by_axis(port.tensor.strides).get(), static_cast<long long>(port.alignment),
                         port.written != 0 ? Py_True : Py_False);
  });
}

PyObject* steps(PyObject* arguments) {
  PyObject* capsule = nullptr;
  int pass = 0;
  parse(arguments, "Oi", &capsule, &pass);
  return make_list(octavo_plan_step_count(plan_of(capsule), pass), [&](int64_t index) {
    octavo_step step{sizeof step};
    check(octavo_plan_step(plan_of(capsule), pass, index, &step));
    return Py_BuildValue("sss", step.name, step.implementation, step.refusal);
  });
}

PyObject* run(PyObject* arguments) {
  PyObject *capsule = nullptr, *exporter = nullptr, *list = nullptr, *address = nullptr;
  int pass = 0;
  parse(arguments, "OiOOO", &capsule, &pass, &exporter, &list, &address);
  const octavo_plan* planned = plan_of(capsule);
  const Views views(exporter, list);
  void* stream = PyLong_AsVoidPtr(address);
  if (PyErr_Occurred() != nullptr) throw Raised{};
  check(without_interpreter_lock(
      [&] { return octavo_run(planned, pass, views.tensors().data(), std::ssize(views.tensors()), stream); }));
  return Py_NewRef(Py_None);
}

PyObject* set_exchange(PyObject* arguments) {
  PyObject* function = nullptr;
  parse(arguments, "O", &function);
  auto call = [](const octavo_exchange* exchange, void* context) -> int32_t {
    const PyGILState_STATE lock = PyGILState_Ensure();
    const int gpu = exchange->device.device_type == kDLCUDA ? exchange->device.device_id : -1;
    const bool done =
        Owned(PyObject_CallFunction(
            static_cast<PyObject*>(context), "iLLsNLNLiN", exchange->collective, exchange->group, exchange->distance,
            exchange->dtype, PyLong_FromVoidPtr(exchange->from), exchange->from_bytes, PyLong_FromVoidPtr(exchange->to),
            exchange->to_bytes, gpu, PyLong_FromVoidPtr(exchange->stream))) != nullptr;
    PyGILState_Release(lock);
    return done ? 0 : 1;
  };
  check(octavo_set_exchange(call, Py_NewRef(function)));  // kept for good, since a running pass may be calling it
  return Py_NewRef(Py_None);
}

PyObject* ops(PyObject* /*arguments*/) {
  return make_list(octavo_op_count(), [](int64_t op_index) {
    octavo_op op{sizeof op};
    check(octavo_op_at(op_index, &op));
    const Owned fields(make_list(op.field_count, [&](int64_t index) {
      octavo_field field{sizeof field};
      check(octavo_op_field(op_index, index, &field));
      return Py_BuildValue("siOsss", field.name, field.kind, field.required != 0 ? Py_True : Py_False, field.values,
                           field.fallback, field.summary);
    }));
    return Py_BuildValue("ssOO", op.name, op.summary, op.is_block != 0 ? Py_True : Py_False, fields.get());
  });
}

PyObject* set_threads(PyObject* arguments) {
  int count = 0;
  parse(arguments, "i", &count);
  check(octavo_set_threads(count));
  return Py_NewRef(Py_None);
}

PyObject* add_package_folder(PyObject* arguments) {
  const char* folder = nullptr;
  parse(arguments, "y", &folder);
  check(octavo_add_package_folder(folder));
  return Py_NewRef(Py_None);
}

PyObject* limit_capability(PyObject* arguments) {
  int capability = 0;
  parse(arguments, "i", &capability);
  check(octavo_limit_capability(capability));
  return Py_NewRef(Py_None);
}

PyObject* describe(PyObject* /*arguments*/) {
  const char* json = nullptr;
  check(without_interpreter_lock([&] { return octavo_describe(&json); }));
  return PyUnicode_DecodeFSDefault(json);
}

PyObject* xla_handlers(PyObject* /*arguments*/) {
#if OCTAVO_WITH_JAX
  auto capsule = [](bool cuda) { return Owned(checked(PyCapsule_New(octavo::xla_handler(cuda), nullptr, nullptr))); };
  return Py_BuildValue("{sOsO}", "cpu", capsule(false).get(), "CUDA", capsule(true).get());
#else
  return PyDict_New();
#endif
}

PyObject* version(PyObject* /*arguments*/) { return PyUnicode_FromString(octavo_version()); }

template <PyObject* (*kFunction)(PyObject*)>
constexpr PyMethodDef method(const char* name) noexcept {
  auto guarded = [](PyObject* /*module*/, PyObject* arguments) -> PyObject* {
    try {
      return kFunction(arguments);
    } catch (const Raised&) {
      return nullptr;
    } catch (const std::bad_alloc&) {
      return PyErr_NoMemory();
    }
  };
  return {name, guarded, METH_VARARGS, nullptr};
}

}  // namespace

PyMODINIT_FUNC PyInit__core() {  // NOLINT(bugprone-reserved-identifier): Python fixes the name
  static PyMethodDef methods[] = {method<signature>("signature"),
                                  method<octavo::python::flatten>("flatten"),
                                  method<octavo::python::attribute_addresses>("attribute_addresses"),
                                  method<plan>("plan"),
                                  method<ports>("ports"),
                                  method<steps>("steps"),
                                  method<run>("run"),
                                  method<ops>("ops"),
                                  method<set_exchange>("set_exchange"),
                                  method<set_threads>("set_threads"),
                                  method<xla_handlers>("xla_handlers"),
                                  method<version>("version"),
                                  method<describe>("describe"),
                                  method<add_package_folder>("add_package_folder"),
                                  method<limit_capability>("limit_capability"),
                                  {}};
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "octavo._core", nullptr, 0, methods};
  return PyModule_Create(&definition);
}
