#include "bindings/python_flatten.h"

#include <algorithm>
#include <array>
#include <cstring>
#include <vector>

#include "bindings/python_objects.h"

namespace octavo::python {
namespace {

// Enough for a layer with hundreds of experts. They bound the time that is lost on a tree with a user's data in it.
constexpr size_t kMaxBytes = size_t{32} << 10;
constexpr size_t kMaxLeaves = 1024;
constexpr int kMaxDepth = 24;

enum class Tag : uint8_t { kNone, kFalse, kTrue, kInt, kFloat, kStr, kTuple, kList, kDict, kEnd, kSet, kLeaf, kSeen };

PyTypeObject* ordered_dict() {
  static PyObject* type = nullptr;  // the interpreter's lock guards it, where a static's own lock could deadlock
  if (type == nullptr) {
    const Owned collections(checked(PyImport_ImportModule("collections")));
    type = checked(PyObject_GetAttrString(collections.get(), "OrderedDict"));
  }
  return reinterpret_cast<PyTypeObject*>(type);
}

// Each `add` gives false once the tree is too large.
class Flattener {
 public:
  // NOLINTNEXTLINE(cppcoreguidelines-pro-type-member-init): the arrays are filled as they are used
  explicit Flattener(PyTypeObject* opened) : opened_(opened) {}

  bool add(PyObject* value, int depth) {
    if (value == Py_None) return write(Tag::kNone);
    if (value == Py_False) return write(Tag::kFalse);
    if (value == Py_True) return write(Tag::kTrue);
    const PyTypeObject* type = Py_TYPE(value);
    if (type == &PyUnicode_Type) return add_text(value);
    if (type == &PyFloat_Type) return write(Tag::kFloat, PyFloat_AsDouble(value));
    if (type == &PyLong_Type) {
      int overflow = 0;
      const int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
      return overflow == 0 && write(Tag::kInt, number);
    }
    if (depth >= kMaxDepth) return false;
    // Python may collect garbage during the walk, and a finalizer may then drop what is being walked.
    const Owned held(Py_NewRef(value));
    if (type == &PyDict_Type || type == ordered_dict_) return add_entries(value, depth + 1);
    if (type == &PyTuple_Type) return write(Tag::kTuple) && add_items<PyTuple_Size, PyTuple_GetItem>(value, depth + 1);
    if (type == &PyList_Type) return write(Tag::kList) && add_items<PyList_Size, PyList_GetItem>(value, depth + 1);
    if (type == &PySet_Type && PySet_Size(value) == 0) return write(Tag::kSet);
    return add_leaf(value, depth + 1);
  }

  [[nodiscard]] PyObject* result() const {
    const Owned key(checked(PyBytes_FromStringAndSize(bytes_.data(), static_cast<Py_ssize_t>(size_))));
    return PyTuple_Pack(2, key.get(), leaves_.get());
  }

 private:
  bool append(const void* data, size_t count) {
    if (count > kMaxBytes - size_) return false;
    std::memcpy(bytes_.data() + size_, data, count);
    size_ += count;
    return true;
  }

  template <class... Values>
  bool write(Values... values) {
    return (append(&values, sizeof values) && ...);
  }

  bool add_text(PyObject* text) {
    Py_ssize_t size = 0;
    const char* data = PyUnicode_AsUTF8AndSize(text, &size);
    if (data == nullptr) PyErr_Clear();  // it has a lone surrogate
    static_assert(kMaxBytes <= UINT16_MAX);
    return data != nullptr && write(Tag::kStr, static_cast<uint16_t>(size)) && append(data, size);
  }

  bool add_entries(PyObject* dict, int depth) {
    if (!write(Tag::kDict)) return false;
    PyObject *key = nullptr, *value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(dict, &place, &key, &value) != 0;) {
      const Owned held(Py_NewRef(value));
      if (!add(key, depth) || !add(value, depth)) return false;
    }
    return write(Tag::kEnd);
  }

  template <Py_ssize_t (*kSize)(PyObject*), PyObject* (*kItem)(PyObject*, Py_ssize_t)>
  bool add_items(PyObject* sequence, int depth) {
    for (Py_ssize_t index = 0; index < kSize(sequence); ++index) {
      if (!add(kItem(sequence, index), depth)) return false;
    }
    return write(Tag::kEnd);
  }

  bool add_leaf(PyObject* leaf, int depth) {
    const auto place = static_cast<size_t>(std::find(seen_.data(), seen_.data() + count_, leaf) - seen_.data());
    if (place < count_) return write(Tag::kSeen, place);
    if (count_ == kMaxLeaves || !write(Tag::kLeaf, reinterpret_cast<uintptr_t>(Py_TYPE(leaf)))) return false;
    if (PyList_Append(leaves_.get(), leaf) != 0) throw Raised{};
    seen_.at(count_++) = leaf;
    if (PyTuple_Check(leaf)) return add_items<PyTuple_Size, PyTuple_GetItem>(leaf, depth);
    if (PyType_IsSubtype(Py_TYPE(leaf), opened_) == 0) return true;
    const Owned attributes(checked(PyObject_GenericGetDict(leaf, nullptr)));
    return add(attributes.get(), depth);
  }

  PyTypeObject* opened_;
  PyTypeObject* ordered_dict_ = ordered_dict();
  Owned leaves_{checked(PyList_New(0))};
  size_t size_ = 0, count_ = 0;
  std::array<PyObject*, kMaxLeaves> seen_;
  std::array<char, kMaxBytes> bytes_;
};

}  // namespace

PyObject* flatten(PyObject* arguments) {
  PyObject *root = nullptr, *opened = nullptr;
  parse(arguments, "OO!", &root, &PyType_Type, &opened);
  Flattener flattener(reinterpret_cast<PyTypeObject*>(opened));
  return flattener.add(root, 0) ? flattener.result() : Py_NewRef(Py_None);
}

PyObject* attribute_addresses(PyObject* arguments) {
  PyObject* classes = nullptr;
  parse(arguments, "O!", &PyList_Type, &classes);
  std::vector<const void*> addresses;
  addresses.reserve(kMaxLeaves);
  for (Py_ssize_t index = 0; index < PyList_Size(classes); ++index) {
    PyObject* kind = PyList_GetItem(classes, index);
    // A built-in class cannot change, and keeps its attributes elsewhere.
    if (!PyType_Check(kind) || !PyType_HasFeature(reinterpret_cast<PyTypeObject*>(kind), Py_TPFLAGS_HEAPTYPE)) continue;
    const Owned attributes(checked(PyObject_GenericGetDict(kind, nullptr)));
    PyObject *name = nullptr, *value = nullptr;
    for (Py_ssize_t place = 0; PyDict_Next(attributes.get(), &place, &name, &value) != 0;) {
      addresses.push_back(name);
      addresses.push_back(value);
    }
    addresses.push_back(kind);
  }
  return PyBytes_FromStringAndSize(reinterpret_cast<const char*>(addresses.data()),
                                   static_cast<Py_ssize_t>(addresses.size() * sizeof(void*)));
}

}  // namespace octavo::python
