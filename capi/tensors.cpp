// The small constructors of nops_tensor.
#include <initializer_list>
#include <utility>

#include "nativeops/nativeops.h"
#include "src/core/tensor.h"

namespace {

nops_tensor dense(int32_t dtype, const void* data, std::initializer_list<int64_t> shape) {
  nops_tensor tensor{};
  tensor.data = const_cast<void*>(data);
  tensor.dtype = dtype;
  for (const int64_t extent : shape) tensor.shape[tensor.rank++] = extent;
  uint64_t stride = 1;  // may wrap, for a shape that every operation refuses
  for (int32_t axis = tensor.rank - 1; axis >= 0; --axis) {
    tensor.strides[axis] = static_cast<int64_t>(stride);
    stride *= static_cast<uint64_t>(tensor.shape[axis]);
  }
  return tensor;
}

bool has_axis(const nops_tensor& tensor, int32_t axis) {
  return axis >= 0 && axis < tensor.rank && tensor.rank <= nops::kMaxRank;
}

nops_tensor spoiled(nops_tensor tensor) {
  tensor.rank = -1;
  return tensor;
}

}  // namespace

nops_tensor nops_tensor1(int32_t dtype, const void* data, int64_t n0) {
  return dense(dtype, data, {n0});
}

nops_tensor nops_tensor2(int32_t dtype, const void* data, int64_t n0, int64_t n1) {
  return dense(dtype, data, {n0, n1});
}

nops_tensor nops_tensor3(int32_t dtype, const void* data, int64_t n0, int64_t n1, int64_t n2) {
  return dense(dtype, data, {n0, n1, n2});
}

nops_tensor nops_tensor4(int32_t dtype, const void* data, int64_t n0, int64_t n1, int64_t n2,
                         int64_t n3) {
  return dense(dtype, data, {n0, n1, n2, n3});
}

nops_tensor nops_bytes(const void* data, int64_t bytes) { return dense(NOPS_UINT8, data, {bytes}); }

nops_tensor nops_transposed(nops_tensor tensor, int32_t axis0, int32_t axis1) {
  if (!has_axis(tensor, axis0) || !has_axis(tensor, axis1)) return spoiled(tensor);
  std::swap(tensor.shape[axis0], tensor.shape[axis1]);
  std::swap(tensor.strides[axis0], tensor.strides[axis1]);
  return tensor;
}

nops_tensor nops_sliced(nops_tensor tensor, int32_t axis, int64_t first, int64_t count) {
  if (!has_axis(tensor, axis) || first < 0 || count < 0 || first > tensor.shape[axis] ||
      count > tensor.shape[axis] - first || !nops::has_addressable_size(tensor)) {
    return spoiled(tensor);
  }
  tensor.shape[axis] = count;
  if (tensor.data != nullptr && !nops::is_empty(tensor)) {
    const int64_t offset = first * tensor.strides[axis] * nops::item_bytes(tensor);
    tensor.data = static_cast<char*>(tensor.data) + offset;
  }
  return tensor;
}

nops_tensor nops_in_cuda(nops_tensor tensor) {
  tensor.memory = NOPS_MEMORY_CUDA;
  return tensor;
}
