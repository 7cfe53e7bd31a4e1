#include "python/shims/python_array.h"

#include <algorithm>

#include "python/shims/dlpack_abi.h"

namespace nops::shim::python {
namespace {

constexpr int32_t kMostAxes = 4;

// Null if there is none.
Object attribute(PyObject* object, PyObject* name) {
  if (PyObject* found = PyObject_GetAttr(object, name)) return Object(found);
  PyErr_Clear();
  return {};
}

int32_t dtype_of(dlpack::TypeCode code, int64_t bits) {
  if (code == dlpack::kFloat) return bits == 32 ? NOPS_FLOAT32 : bits == 16 ? NOPS_FLOAT16 : 0;
  if (code == dlpack::kInt) return bits == 32 ? NOPS_INT32 : bits == 64 ? kInt64 : 0;
  if (code == dlpack::kBfloat) return bits == 16 ? NOPS_BFLOAT16 : 0;
  return (code == dlpack::kUint || code == dlpack::kBool) && bits == 8 ? NOPS_UINT8 : 0;
}

// From a format of the struct module. Another byte order than the machine's gives nothing.
std::optional<dlpack::TypeCode> code_of(std::string_view format) {
  if (format.starts_with('=') || format.starts_with('@')) format.remove_prefix(1);
  if (format == "f" || format == "e") return dlpack::kFloat;
  if (format == "i" || format == "l" || format == "q") return dlpack::kInt;
  if (format == "B") return dlpack::kUint;
  return format == "?" ? std::optional(dlpack::kBool) : std::nullopt;
}

bool is_aligned(const void* data, int64_t bytes) {
  return reinterpret_cast<uintptr_t>(data) % bytes == 0;
}

const dlpack::ExchangeApi* exchange_api_of(PyObject* array) {
  static PyObject* const name = interned("__dlpack_c_exchange_api__");
  const Object capsule = attribute(reinterpret_cast<PyObject*>(Py_TYPE(array)), name);
  if (PyCapsule_IsValid(capsule.get(), "dlpack_exchange_api") == 0) return nullptr;
  const auto* api =
      static_cast<dlpack::ExchangeApi*>(PyCapsule_GetPointer(capsule.get(), "dlpack_exchange_api"));
  return api->major == 1 && api->view != nullptr ? api : nullptr;
}

// PyTorch may owe a tensor its minus sign, and DLPack does not say so.
bool is_lazily_negated(PyObject* array) {
  static PyObject* const name = interned("is_neg");
  PyObject* answer = PyObject_CallMethodObjArgs(array, name, nullptr);
  if (answer == nullptr) PyErr_Clear();  // it is no PyTorch tensor
  return answer != nullptr && Object(answer).get() == Py_True;
}

// PyTorch's gradients of zeros may have no memory. The address of a slice is then just its offset.
bool lacks_memory(PyObject* array, const void* data, int64_t item_bytes) {
  static PyObject* const name = interned("storage_offset");
  constexpr uintptr_t kAboveAnyOffset = uintptr_t{1} << 44;
  const auto address = reinterpret_cast<uintptr_t>(data);
  if (address == 0 || address >= kAboveAnyOffset) return address == 0;
  PyObject* offset = PyObject_CallMethodObjArgs(array, name, nullptr);
  if (offset == nullptr) PyErr_Clear();
  return offset != nullptr && PyLong_AsSize_t(Object(offset).get()) * item_bytes == address;
}

bool is_numpy_bfloat16(PyObject* array) {
  static PyObject* const name = interned("dtype");
  const Object dtype = attribute(array, name);
  return dtype.get() != nullptr && PyObject_HasAttrString(array, "__array_struct__") != 0 &&
         PyUnicode_CompareWithASCIIString(Object(PyObject_Str(dtype.get())).get(), "bfloat16") == 0;
}

}  // namespace

Object tuple_of(std::span<const int64_t> numbers) {
  Object tuple(PyTuple_New(std::ssize(numbers)));
  for (Py_ssize_t i = 0; i < std::ssize(numbers); ++i) {
    PyTuple_SetItem(tuple.get(), i, Object(PyLong_FromLongLong(numbers[i])).release());
  }
  return tuple;
}

std::optional<ArrayView> ArrayReader::read(PyObject* array) {
  keep(Object(Py_NewRef(array)));
  const std::optional<ArrayView> view =
      PyObject_CheckBuffer(array) != 0 ? read_buffer(array) : std::nullopt;
  return view ? view : read_dlpack(array);
}

std::optional<ArrayView> ArrayReader::read_buffer(PyObject* array) {
  Py_buffer& buffer = buffers_.at(buffer_count_);
  const bool is_bfloat16 = PyObject_GetBuffer(array, &buffer, PyBUF_RECORDS_RO) != 0;
  if (is_bfloat16) {  // or else it cannot be read: the buffer protocol has no format for bfloat16
    PyErr_Clear();
    if (!is_numpy_bfloat16(array)) return {};
    const Object bits(PyObject_CallMethod(array, "view", "s", "float16"));
    if (PyObject_GetBuffer(bits.get(), &buffer, PyBUF_RECORDS_RO) != 0) throw PythonError();
  }
  ++buffer_count_;
  if (buffer.format == nullptr || (buffer.strides == nullptr && buffer.ndim > 0)) return {};
  const auto code = is_bfloat16 ? dlpack::kBfloat : code_of(buffer.format);
  ArrayView view;
  nops_tensor& tensor = view.tensor;
  tensor.dtype = code ? dtype_of(*code, 8 * buffer.itemsize) : NOPS_ABSENT;
  tensor.data = buffer.buf;
  tensor.rank = buffer.ndim;
  if (tensor.dtype == NOPS_ABSENT || tensor.rank > kMostAxes) return {};
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    if (buffer.strides[axis] % buffer.itemsize != 0) return {};
    tensor.shape[axis] = buffer.shape[axis];
    tensor.strides[axis] = buffer.strides[axis] / buffer.itemsize;
  }
  return buffer.len == 0 || is_aligned(tensor.data, buffer.itemsize) ? std::optional(view)
                                                                     : std::nullopt;
}

std::optional<ArrayView> ArrayReader::read_dlpack(PyObject* array) {
  static PyObject* const export_name = interned("export");
  dlpack::Tensor given{};
  if (const dlpack::ExchangeApi* api = exchange_api_of(array)) {
    if (api->view(array, &given) != 0) {
      PyErr_Clear();
      return {};
    }
  } else {
    // The capsule is only borrowed, so it frees its tensor itself.
    PyObject* capsule =
        PyCapsule_CheckExact(array) ? array : keep(call_method(place_, export_name, array));
    if (PyCapsule_IsValid(capsule, "dltensor") == 0) return {};
    given = *static_cast<dlpack::Tensor*>(PyCapsule_GetPointer(capsule, "dltensor"));
  }
  const int32_t dtype = given.lanes == 1 ? dtype_of(given.code, given.bits) : NOPS_ABSENT;
  const bool on_gpu = given.device_type == dlpack::kCuda;
  const bool on_host = given.device_type == dlpack::kCpu || given.device_type == dlpack::kCudaHost;
  if (dtype == NOPS_ABSENT || given.rank > kMostAxes || !(on_gpu || on_host)) return {};

  const std::span<const int64_t> shape(given.shape, given.rank);
  ArrayView view = {dense_tensor(dtype, static_cast<char*>(given.data) + given.byte_offset, shape),
                    on_gpu ? given.device : -1};
  if (given.strides != nullptr) std::copy_n(given.strides, given.rank, view.tensor.strides);
  if (on_gpu) view.tensor = nops_in_cuda(view.tensor);
  if (std::ranges::count(shape, 0) > 0) return view;
  if (lacks_memory(array, view.tensor.data, given.bits / 8) ||
      !is_aligned(view.tensor.data, given.bits / 8))
    return {};
  return is_lazily_negated(array) ? std::nullopt : std::optional(view);
}

}  // namespace nops::shim::python
