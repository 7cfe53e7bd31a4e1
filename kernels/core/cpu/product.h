// A large matrix product, for OpenBLAS or the built-in kernel.
#pragma once

#include "kernels/core/views.h"

namespace nops::cpu {

// Sizes are padded for the widest vector, so that they hold on every SIMD path.
inline constexpr int64_t kMaxLanes = 16;

// c = a b, or c += a b. Each matrix is row-major or column-major.
struct Product {
  int64_t rows = 0;
  int64_t columns = 0;
  int64_t depth = 0;
  Matrix<const float> a, b;
  Matrix<float> c;
  bool accumulate = false;

  // The same product, as c^T = b^T a^T.
  [[nodiscard]] Product transposed() const {
    return {columns, rows, depth, b.transposed(), a.transposed(), c.transposed(), accumulate};
  }
};

// A BLAS's product, on the calling thread. Where it returns false it has done nothing, and the
// built-in one takes over.
using ExternalMultiply = bool (*)(const Product&);

}  // namespace nops::cpu
