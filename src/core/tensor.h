// Facts about one nops_tensor, and its typed views.
#pragma once

#include <string>

#include "kernels/core/dtypes.h"
#include "nativeops/nativeops.h"

namespace nops {

inline constexpr int32_t kMaxRank = 4;

inline bool is_present(const nops_tensor& tensor) { return tensor.dtype != NOPS_ABSENT; }
inline bool is_dtype(int32_t dtype) { return dtype > NOPS_ABSENT && dtype < kDtypeCount; }
// For a tensor whose dtype is checked.
inline int64_t item_bytes(const nops_tensor& tensor) { return kDtypes[tensor.dtype].bytes; }
bool is_empty(const nops_tensor& tensor);

// "(2, 3)"
std::string tuple_text(const int64_t* values, int32_t count);
std::string dtype_text(int32_t dtype);

// Whether the element count and the addressed range are within kMaxBytes. The functions below
// need that, and a tensor that is not empty.
bool has_addressable_size(const nops_tensor& tensor);

// The addressed bytes, relative to `data`.
struct ByteRange {
  int64_t begin;
  int64_t end;
};
ByteRange byte_range(const nops_tensor& tensor);

// Both may say yes for exotic strides that in truth never meet. Slices of one array that
// interleave, such as the halves of a bidirectional output, are told apart.
bool may_overlap_itself(const nops_tensor& tensor);
bool may_overlap(const nops_tensor& a, const nops_tensor& b);

bool is_same_view(const nops_tensor& a, const nops_tensor& b);

template <class T>
Vector<T> as_vector(const nops_tensor& tensor) {
  return {static_cast<T*>(tensor.data), tensor.strides[0], is_present(tensor)};
}

template <class T>
Matrix<T> as_matrix(const nops_tensor& tensor) {
  return {static_cast<T*>(tensor.data), tensor.strides[0], tensor.strides[1], is_present(tensor)};
}

template <class T>
Frames<T> as_frames(const nops_tensor& tensor) {
  return {static_cast<T*>(tensor.data), tensor.strides[0], tensor.strides[1], is_present(tensor)};
}

inline AnyFrames as_any_frames(const nops_tensor& tensor) {
  return {static_cast<char*>(tensor.data), tensor.strides[0] * item_bytes(tensor),
          tensor.strides[1] * item_bytes(tensor), static_cast<Dtype>(tensor.dtype),
          is_present(tensor)};
}

inline Buffer as_buffer(const nops_tensor& tensor) {
  return {tensor.data, tensor.shape[0], is_present(tensor)};
}

}  // namespace nops
