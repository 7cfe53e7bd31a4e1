#include "src/core/tensor.h"

#include <algorithm>
#include <cstdlib>

#include "src/core/error.h"
#include "src/core/limits.h"

namespace nops {
namespace {

int64_t address(const nops_tensor& tensor) {
  return static_cast<int64_t>(reinterpret_cast<uintptr_t>(tensor.data) % (uint64_t{1} << 62));
}

// The width of the window, modulo `period` bytes, in which all of a tensor's bytes lie. It starts
// at the tensor's lowest address.
int64_t window_bytes(const nops_tensor& tensor, int64_t period) {
  int64_t width = item_bytes(tensor);
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]) * item_bytes(tensor);
    width += (tensor.shape[axis] - 1) * (stride % period);
  }
  return width;
}

// Whether one of a's strides is a period in which the two tensors keep to windows of their own.
bool interleave(const nops_tensor& a, const nops_tensor& b) {
  const int64_t distance = address(b) + byte_range(b).begin - address(a) - byte_range(a).begin;
  for (int32_t axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] == 1 || a.strides[axis] == 0) continue;
    const int64_t period = std::abs(a.strides[axis]) * item_bytes(a);
    const int64_t b_begin = (distance % period + period) % period;
    if (window_bytes(a, period) <= b_begin && b_begin + window_bytes(b, period) <= period) {
      return true;
    }
  }
  return false;
}

}  // namespace

bool is_empty(const nops_tensor& tensor) {
  return std::find(tensor.shape, tensor.shape + tensor.rank, 0) != tensor.shape + tensor.rank;
}

std::string tuple_text(const int64_t* values, int32_t count) {
  std::string text = "(";
  for (int32_t i = 0; i < count; ++i) text += concat(i == 0 ? "" : ", ", values[i]);
  return text + ")";
}

std::string dtype_text(int32_t dtype) {
  return is_dtype(dtype) ? kDtypes[dtype].name : concat(dtype, " (unknown)");
}

bool has_addressable_size(const nops_tensor& tensor) {
  if (is_empty(tensor)) return true;
  // Doubles cannot overflow here, and the limit leaves int64 room for their rounding.
  auto bytes = static_cast<double>(item_bytes(tensor));
  double span = 0;
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    const auto extent = static_cast<double>(tensor.shape[axis]);
    bytes *= extent;
    span += (extent - 1) * std::abs(static_cast<double>(tensor.strides[axis]));
  }
  span *= static_cast<double>(item_bytes(tensor));
  return std::max(bytes, span) <= static_cast<double>(kMaxBytes);
}

ByteRange byte_range(const nops_tensor& tensor) {
  ByteRange range = {0, item_bytes(tensor)};
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    const int64_t reach = (tensor.shape[axis] - 1) * tensor.strides[axis] * item_bytes(tensor);
    (reach < 0 ? range.begin : range.end) += reach;
  }
  return range;
}

bool may_overlap_itself(const nops_tensor& tensor) {
  // Each axis must step over everything that the axes of no larger stride reach.
  for (int32_t axis = 0; axis < tensor.rank; ++axis) {
    if (tensor.shape[axis] == 1) continue;
    const int64_t stride = std::abs(tensor.strides[axis]);
    int64_t reach = 0;
    for (int32_t other = 0; other < tensor.rank; ++other) {
      if (other == axis || tensor.shape[other] == 1) continue;
      const int64_t other_stride = std::abs(tensor.strides[other]);
      if (other_stride <= stride) reach += (tensor.shape[other] - 1) * other_stride;
    }
    if (stride <= reach) return true;
  }
  return false;
}

bool may_overlap(const nops_tensor& a, const nops_tensor& b) {
  const ByteRange in_a = byte_range(a);
  const ByteRange in_b = byte_range(b);
  const int64_t distance = address(b) - address(a);
  if (distance + in_b.begin >= in_a.end || distance + in_b.end <= in_a.begin) return false;
  return !interleave(a, b) && !interleave(b, a);
}

bool is_same_view(const nops_tensor& a, const nops_tensor& b) {
  if (a.data != b.data || a.dtype != b.dtype || a.rank != b.rank) return false;
  for (int32_t axis = 0; axis < a.rank; ++axis) {
    if (a.shape[axis] != b.shape[axis]) return false;
    if (a.shape[axis] > 1 && a.strides[axis] != b.strides[axis]) return false;
  }
  return true;
}

}  // namespace nops
