// Typed views of checked arguments, usable on the host and on the device.
#pragma once

#include <cstdint>

#if defined(__CUDACC__)
#define NOPS_HOST_DEVICE __host__ __device__
#else
#define NOPS_HOST_DEVICE
#endif

namespace nops {

// `present` is what says whether an argument was given: size queries and empty tensors have no
// data. Strides count elements, and may be negative or, for inputs, zero.

template <class T>
struct Vector {
  T* data = nullptr;
  int64_t stride = 0;
  bool present = false;
  NOPS_HOST_DEVICE T& operator[](int64_t i) const { return data[i * stride]; }
};

template <class T>
struct Matrix {
  T* data = nullptr;
  int64_t row_stride = 0;
  int64_t column_stride = 0;
  bool present = false;
  NOPS_HOST_DEVICE T* row(int64_t i) const { return data + i * row_stride; }
  NOPS_HOST_DEVICE T& operator()(int64_t i, int64_t j) const { return row(i)[j * column_stride]; }
  NOPS_HOST_DEVICE Matrix transposed() const { return {data, column_stride, row_stride, present}; }
  NOPS_HOST_DEVICE Matrix<const T> read_only() const {
    return {data, row_stride, column_stride, present};
  }
  NOPS_HOST_DEVICE Matrix from(int64_t i, int64_t j) const {
    return {&(*this)(i, j), row_stride, column_stride, present};
  }
};

// (T, B, width) with dense rows.
template <class T>
struct Frames {
  T* data = nullptr;
  int64_t frame_stride = 0;
  int64_t sequence_stride = 0;
  bool present = false;
  NOPS_HOST_DEVICE T* row(int64_t t, int64_t b) const {
    return data + t * frame_stride + b * sequence_stride;
  }
};

// 16-byte aligned.
struct Buffer {
  void* data = nullptr;
  int64_t bytes = 0;
  bool present = false;
};

NOPS_HOST_DEVICE constexpr int64_t ceil_div(int64_t n, int64_t d) {
  return n / d + (n % d != 0 ? 1 : 0);
}
NOPS_HOST_DEVICE constexpr int64_t round_up(int64_t n, int64_t d) { return ceil_div(n, d) * d; }

}  // namespace nops
