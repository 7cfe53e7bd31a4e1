// The panel product for weights of any precision. For int8 the rows are quantised too, each with a
// scale of its own, once for all the panels that they multiply.
#pragma once

#include "kernels/core/cpu/panel_product.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

class LeftRows {
 public:
  // The most rows that it takes.
  static int64_t capacity(int64_t depth, Precision precision) {
    if (precision != Precision::kInt8 || depth == 0) return kBatchRows;
    return std::min(kBatchRows, kMostInt8Depth / pitch_for(depth));
  }

  LeftRows(const float* const* each, int64_t row_count, int64_t row_depth, Precision held)
      : rows(each), count(row_count), depth(row_depth), precision(held) {
    if (precision == Precision::kInt8) quantise();
  }

  // c[r][column + j] = the sum over k of rows[r][k] weights[k][j].
  void multiply(const Panel& panel, float* const* c, int64_t column) const {
    if (panel.precision == Precision::kInt8) return multiply_int8(panel, c, column);
    multiply_panel(rows, count, panel, c, column, false);
  }

  const float* const* const rows;
  const int64_t count;
  const int64_t depth;
  const Precision precision;  // of the weights that they multiply

 private:
  static int64_t pitch_for(int64_t depth) { return round_up(depth, 16); }
  void quantise();
  void multiply_int8(const Panel& panel, float* const* c, int64_t column) const;

  float scales_[kBatchRows];
  HWY_ALIGN uint8_t bytes_[kMostInt8Depth];
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
