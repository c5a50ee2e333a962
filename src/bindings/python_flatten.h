// Reads a tree of Python objects into one key, fast enough to do so on every call of a layer.
#pragma once

#include <Python.h>

namespace octavo::python {

// Functions of octavo._core, which python/octavo/_core.pyi describes.
PyObject* flatten(PyObject* arguments);
PyObject* attribute_addresses(PyObject* arguments);

}  // namespace octavo::python
