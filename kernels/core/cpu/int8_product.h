// The panel product for weights of any precision. For int8 the rows are quantised too, each with a
// scale of its own, once for all the panels that they multiply.
#pragma once

#include "kernels/core/cpu/panel_product.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

// The second and fourth of a row's four values at k = 4 quad, where they are multiplied apart.
struct SplitQuad {
  uint16_t quad;
  uint8_t second;
  uint8_t fourth;
};

// What a row has besides its bytes.
struct QuantisedRow {
  float scale;
  // The rest serves only unsigned weights.
  int32_t first_sum;  // takes their added 128 out again
  const SplitQuad* splits_begin;
  const SplitQuad* splits_end;
};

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
  // Whole vectors of what reads or writes a row's bytes.
  static int64_t pitch_for(int64_t depth) { return round_up(depth, kHasUnsignedWeights ? 32 : 16); }
  void quantise();
  void multiply_int8(const Panel& panel, float* const* c, int64_t column) const;

  QuantisedRow quantised_[kBatchRows];
  SplitQuad splits_[kHasUnsignedWeights ? kMostInt8Depth / 4 : 1];
  HWY_ALIGN uint8_t bytes_[kMostInt8Depth];
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
