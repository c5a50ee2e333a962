// References and errors of Python's stable ABI, for the files of octavo._core.
#pragma once

#include <Python.h>

#include <exception>
#include <memory>

namespace octavo::python {

// Thrown once a Python exception is set.
struct Raised : std::exception {};

struct Release {
  void operator()(PyObject* object) const { Py_DECREF(object); }
};
using Owned = std::unique_ptr<PyObject, Release>;

template <class T>
T* checked(T* result) {
  if (result == nullptr) throw Raised{};
  return result;
}

template <class... Targets>
void parse(PyObject* arguments, const char* format, Targets... targets) {
  if (PyArg_ParseTuple(arguments, format, targets...) == 0) throw Raised{};
}

}  // namespace octavo::python
