// Reads a tree of Python objects into one key, fast enough to do so on every call of a layer.
#pragma once

#include <Python.h>

namespace octavo::python {

// octavo._core.flatten, which python/octavo/_core.pyi describes.
PyObject* flatten(PyObject* arguments);

}  // namespace octavo::python
