// The matrix product that all of the LSTM's own arithmetic runs on: rows, given by pointers, times
// a packed panel of up to four vectors of columns.
#pragma once

#include "kernels/core/cpu/precision.h"
#include "kernels/core/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

inline constexpr int64_t kPanelVectors = 4;
inline constexpr int64_t kPanelColumns = kPanelVectors * kLanes;

// Enough rows to repay fetching a panel; few enough that they stay in the L2 cache meanwhile.
inline constexpr int64_t kBatchRows = 96;

// Whether int8 weights are stored with 128 added. See int8_product.cpp.
inline constexpr bool kHasUnsignedWeights = HWY_TARGET == HWY_AVX2;

struct Panel {
  const float* weights;  // [depth][vectors N], or as precision.h says
  int64_t depth;
  int64_t vectors = kPanelVectors;  // the other precisions always store and multiply four
  Precision precision = Precision::kFloat32;
};

// For each row r: c[r][column + j] = (or +=) the sum over k of a[r][k] weights[k][j].
// A row's result does not depend on which other rows come with it. For int8, see LeftRows.
void multiply_panel(const float* const* a, int64_t rows, const Panel& panel, float* const* c,
                    int64_t column, bool accumulate);

// Copies `columns` <= N columns of a row-major or column-major matrix to one vector per row, padded
// with zeros: to[k stride + j] = from(k, j).
void pack_strip(Matrix<const float> from, int64_t depth, int64_t columns, float* to,
                int64_t stride);

// The rows to pack from each strip before going to the next, so that `from` is read in long runs.
inline int64_t pack_depth(Matrix<const float> from, int64_t depth) {
  return from.column_stride == 1 ? 16 : depth;
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
