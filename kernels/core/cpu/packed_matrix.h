// A matrix that is packed ahead of its calls. Users store these, so the layout is the same on every
// SIMD path, and must not change.
//
// Its columns are four blocks of equal width, such as an LSTM's gates. A *strip* has the same eight
// columns of each block, in stored_depth words of four bytes for each of these 32:
//
//   float32   [depth][32] floats
//   float16   [depth][32] halves
//   int8      [depth / 4][32][4] bytes, each 128 plus a level in -127..127; then each column's
//   scale
//             as a float; then -128 times the sum of its levels as an int32
//
// Padding holds weights of 0. In int8 a weight is its level times its column's scale times its
// row's factor.
#pragma once

#include "kernels/core/views.h"

namespace nops::cpu {

enum class Precision : int32_t { kFloat32, kFloat16, kInt8 };

inline constexpr int64_t kStripCells = 8;
inline constexpr int64_t kStripColumns = 4 * kStripCells;

// A quantised row fits on the stack, and its sum of products in an int32.
inline constexpr int64_t kMostInt8Depth = 32768;

constexpr int64_t stored_depth(int64_t depth, Precision precision) {
  if (precision == Precision::kInt8) return ceil_div(depth, 4) + 2;
  return precision == Precision::kFloat16 ? ceil_div(depth, 2) : depth;
}

struct PackedMatrix {
  float* strips = nullptr;       // an even number of them
  float* row_factors = nullptr;  // int8: powers of two, padded with zeros to a multiple of 32
  int64_t depth = 0;
  Precision precision = Precision::kFloat32;

  [[nodiscard]] int64_t strip_words() const {
    return stored_depth(depth, precision) * kStripColumns;
  }
};

}  // namespace nops::cpu
