// A general matrix product on the panel kernel, for wherever OpenBLAS is not used.
// It packs into about 130 KiB of stack, so the scratch size does not depend on the thread count.
#include "kernels/core/cpu/entry_points.h"
#include "kernels/core/cpu/panel_product.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {
namespace {

constexpr int64_t kBlockRows = 192;
constexpr int64_t kBlockDepth = 128;

// One block of `a`, whose rows are dense, times all of `b`.
void multiply_block(const float* const* a, const Product& block) {
  HWY_ALIGN float weights[kBlockDepth * kPanelColumns];
  float* c[kBlockRows];
  for (int64_t r = 0; r < block.rows; ++r) c[r] = block.c.row(r);
  const int64_t whole = block.columns / kLanes * kLanes;
  for (int64_t column = 0; column < whole; column += kPanelColumns) {
    const int64_t width = std::min(kPanelColumns, whole - column);
    for (int64_t j = 0; j < width; j += kLanes) {
      pack_strip(block.b.from(0, column + j), block.depth, kLanes, weights + j, width);
    }
    multiply_panel(a, block.rows, {weights, block.depth, width / kLanes}, c, column,
                   block.accumulate);
  }
  const int64_t rest = block.columns - whole;
  if (rest == 0) return;
  pack_strip(block.b.from(0, whole), block.depth, rest, weights, kLanes);
  HWY_ALIGN float last[kBlockRows][kLanes];
  for (int64_t r = 0; r < block.rows; ++r) {
    c[r] = last[r];
    if (block.accumulate) store(load_first(&block.c(r, whole), rest), last[r]);
  }
  multiply_panel(a, block.rows, {weights, block.depth, 1}, c, 0, block.accumulate);
  for (int64_t r = 0; r < block.rows; ++r) store_first(load(last[r]), &block.c(r, whole), rest);
}

}  // namespace

void gemm(const Product& product) {
  const Product& p = product;
  if (p.c.column_stride != 1) return gemm(p.transposed());
  HWY_ALIGN float a_block[kBlockRows * kBlockDepth];
  const float* a[kBlockRows];
  for (int64_t r = 0; r < kBlockRows; ++r) a[r] = a_block + r * kBlockDepth;
  for (int64_t row = 0; row < p.rows; row += kBlockRows) {
    const int64_t rows = std::min(kBlockRows, p.rows - row);
    for (int64_t k = 0; k < p.depth; k += kBlockDepth) {
      const int64_t depth = std::min(kBlockDepth, p.depth - k);
      for (int64_t j = 0; j < depth; j += kLanes) {
        pack_strip(p.a.from(row, k + j), rows, depth - j, a_block + j, kBlockDepth);
      }
      multiply_block(
          a, {rows, p.columns, depth, {}, p.b.from(k, 0), p.c.from(row, 0), p.accumulate || k > 0});
    }
  }
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
