// The matrix product that all of the LSTM's own arithmetic runs on: rows, given by pointers, times
// a packed panel of up to four vectors of columns.
#pragma once

#include "kernels/core/cpu/packed_matrix.h"
#include "kernels/core/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

inline constexpr int64_t kPanelVectors = 4;
inline constexpr int64_t kPanelColumns = kPanelVectors * kLanes;

// Enough rows to repay fetching a panel; few enough that they stay in the L2 cache meanwhile.
inline constexpr int64_t kBatchRows = 96;

struct Panel {
  const float* weights;  // [depth][vectors N]
  int64_t depth;
  int64_t vectors = kPanelVectors;
};

// For each row r: c[r][column + j] = (or +=) the sum over k of a[r][k] weights[k][j].
// A row's result does not depend on which other rows come with it.
void multiply_panel(const float* const* a, int64_t rows, const Panel& panel, float* const* c,
                    int64_t column, bool accumulate);

// The same for a panel that has one vector of each block of a matrix in float32 or float16.
void multiply_packed(const float* const* a, int64_t rows, const PackedMatrix& matrix,
                     int64_t vector, float* const* c, int64_t column);

// How a product reads such a panel, in strips of so many elements. A vector that is wider than a
// strip's part of a block holds the parts of two blocks, until `sort_by_block`.
struct StripReader {
  int64_t strip_elements;

  [[nodiscard]] int64_t start_of(int64_t vector) const {
    return vector * kLanes / kStripCells * strip_elements + vector * kLanes % kStripCells;
  }
  [[nodiscard]] HWY_INLINE int64_t offset_of(int64_t j) const {
    return kLanes > kStripCells ? j / 2 * strip_elements + j % 2 * kLanes : j * kStripCells;
  }
  static HWY_INLINE void sort_by_block([[maybe_unused]] Vec* v) {
#if HWY_TARGET != HWY_SCALAR
    if constexpr (kLanes > kStripCells) {
      const Vec read[] = {v[0], v[1], v[2], v[3]};
      v[0] = hn::ConcatLowerLower(Floats(), read[2], read[0]);
      v[1] = hn::ConcatUpperUpper(Floats(), read[2], read[0]);
      v[2] = hn::ConcatLowerLower(Floats(), read[3], read[1]);
      v[3] = hn::ConcatUpperUpper(Floats(), read[3], read[1]);
    }
#endif
  }
};

// Copies `columns` <= N columns of a row-major or column-major matrix to one vector per row, padded
// with zeros: to[k stride + j] = from(k, j).
void pack_vectors(Matrix<const float> from, int64_t depth, int64_t columns, float* to,
                  int64_t stride);

// The rows to pack from each vector of columns before going to the next, so that `from` is read in
// long runs.
inline int64_t pack_depth(Matrix<const float> from, int64_t depth) {
  return from.column_stride == 1 ? 16 : depth;
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
