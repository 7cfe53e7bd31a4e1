// Python objects in C++: references, and arrays of any library as nops_tensor.
#pragma once

#include <Python.h>
#include <unistd.h>

#include <optional>
#include <utility>

#include "python/shims/call.h"

namespace nops::shim::python {

// Python's own error is set.
struct PythonError {};

// Owns a reference.
class Object {
 public:
  Object() = default;
  // Takes over the result of a function that gives null on failure.
  explicit Object(PyObject* result) : object_(result) {
    if (result == nullptr) throw PythonError();
  }
  Object(Object&& other) noexcept : object_(other.release()) {}
  Object& operator=(Object&& other) noexcept {
    std::swap(object_, other.object_);
    return *this;
  }
  ~Object() { Py_XDECREF(object_); }

  [[nodiscard]] PyObject* get() const { return object_; }
  PyObject* release() { return std::exchange(object_, nullptr); }

 private:
  PyObject* object_ = nullptr;
};

// A string that lives for good, and is quick to look up.
inline PyObject* interned(const char* text) {
  return Object(PyUnicode_InternFromString(text)).release();
}

// For code that may take the GIL. While Python exits, that ends a daemon thread by unwinding its
// stack, where our destructors would run without the GIL. So the thread waits for the exit instead.
template <class Body>
auto waiting_at_exit(const Body& body) {
  try {
    return body();
  } catch (...) {
    for (;;) pause();
  }
}

template <class... Arguments>
Object call_method(PyObject* self, PyObject* name, Arguments... arguments) {
  return Object(waiting_at_exit(
      [&] { return PyObject_CallMethodObjArgs(self, name, arguments..., nullptr); }));
}

Object tuple_of(std::span<const int64_t> numbers);

// The library has no such dtype, but indices often come in it.
inline constexpr int32_t kInt64 = 31;

struct ArrayView {
  nops_tensor tensor{};  // booleans count as uint8
  int32_t gpu = -1;
};

// Keeps what it has read alive.
class ArrayReader {
 public:
  // For an array that it cannot read directly, it calls place.export(array) for a DLPack capsule.
  explicit ArrayReader(PyObject* place) : place_(place) { kept_.reserve(32); }
  ArrayReader(const ArrayReader&) = delete;
  ArrayReader& operator=(const ArrayReader&) = delete;
  ~ArrayReader() {
    for (Py_buffer& buffer : std::span(buffers_.data(), buffer_count_)) PyBuffer_Release(&buffer);
  }

  // Nothing unless it is an array of at most four axes whose memory holds its values, aligned and
  // in one of those dtypes.
  std::optional<ArrayView> read(PyObject* array);
  PyObject* keep(Object object) { return kept_.emplace_back(std::move(object)).get(); }

 private:
  std::optional<ArrayView> read_buffer(PyObject* array);
  std::optional<ArrayView> read_dlpack(PyObject* array);

  PyObject* place_;
  std::vector<Object> kept_;
  // While a buffer is held, its memory stays in place. An argument is read at most twice.
  static constexpr size_t kMostBuffers = 80;
  std::array<Py_buffer, kMostBuffers> buffers_;
  size_t buffer_count_ = 0;
};

}  // namespace nops::shim::python
