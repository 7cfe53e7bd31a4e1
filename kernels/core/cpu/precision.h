// How a panel stores its weights. Each column takes stored_depth words of four bytes:
//
//   float32   [depth][columns] floats
//   float16   [depth][columns] halves
//   int8      [depth / 4][columns][4] bytes in -127..127, padded with zeros; then each column's
//             scale as a float; then -128 times its sum as an int32. A SIMD path with
//             unsigned weights adds 128 to them, except in padding and where the scale is 0 or NaN
#pragma once

#include "kernels/core/views.h"

namespace nops::cpu {

enum class Precision : int32_t { kFloat32, kFloat16, kInt8 };

// A quantised row fits on the stack, and its sum of products in an int32.
inline constexpr int64_t kMostInt8Depth = 32768;

constexpr int64_t stored_depth(int64_t depth, Precision precision) {
  if (precision == Precision::kInt8) return ceil_div(depth, 4) + 2;
  return precision == Precision::kFloat16 ? ceil_div(depth, 2) : depth;
}

}  // namespace nops::cpu
