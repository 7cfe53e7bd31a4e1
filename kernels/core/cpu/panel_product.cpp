#include "kernels/core/cpu/panel_product.h"

#include <array>
#include <utility>

#include "kernels/core/cpu/convert.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {
namespace {

// A tile's sums stay in registers: 6 x 4 of 32, or 3 x 4 of AVX2's 16.
constexpr int kTileRows = HWY_TARGET == HWY_AVX2 || HWY_TARGET == HWY_SCALAR ? 3 : 6;
// The rows of a panel that all tiles use before the next are fetched. AVX2's small tiles need them
// in the L1 cache; the others can stream them from L2.
constexpr int64_t kSlabDepth = HWY_TARGET == HWY_AVX2 ? 128 : 512;
constexpr int64_t kPrefetchBytes = 2048;

struct Slab {
  const void* weights;
  int64_t first;
  int64_t depth;
  int64_t column;
  bool accumulate;
};

HWY_INLINE Vec load_weights(const float* from) { return load(from); }
HWY_INLINE Vec load_weights(const uint16_t* from) {
  return load_widened({const_cast<uint16_t*>(from), Dtype::kFloat16}, 0);
}

template <int Rows, int Vectors, class Weight = float>
void multiply_tile(const float* const* a_rows, float* const* c, const Slab& slab) {
  Vec sum[Rows][Vectors];
  const float* a[Rows];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    a[r] = a_rows[r] + slab.first;
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) sum[r][j] = splat(0);
  }
  const auto* weights = static_cast<const Weight*>(slab.weights) + slab.first * Vectors * kLanes;
  const int64_t depth = slab.depth;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, weights += Vectors * kLanes) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      if (j * kLanes * sizeof(Weight) % 64 == 0 && kLanes == 16) {
        __builtin_prefetch(weights + kPrefetchBytes / sizeof(Weight) + j * kLanes);
      }
      const Vec w = load_weights(weights + j * kLanes);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) sum[r][j] = hn::MulAdd(splat(a[r][k]), w, sum[r][j]);
    }
  }
  const bool accumulate = slab.accumulate;
  const int64_t column = slab.column;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    float* out = c[r] + column;
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      store(accumulate ? sum[r][j] + load(out + j * kLanes) : sum[r][j], out + j * kLanes);
    }
  }
}

template <int... I>
constexpr auto tile_table(std::integer_sequence<int, I...> /*all*/) {
  return std::array{&multiply_tile<I / kPanelVectors + 1, I % kPanelVectors + 1>...};
}
constexpr auto kTiles = tile_table(std::make_integer_sequence<int, kTileRows * kPanelVectors>());
constexpr auto kFloat16Tiles = []<int... I>(std::integer_sequence<int, I...> /*all*/) {
  return std::array{&multiply_tile<I + 1, kPanelVectors, uint16_t>...};
}
(std::make_integer_sequence<int, kTileRows>());

// Unzipping the rows log2(N) times transposes them.
HWY_INLINE void transpose([[maybe_unused]] Vec* rows) {
#if HWY_TARGET != HWY_SCALAR
#pragma GCC unroll 4
  for (int64_t round = 1; round < kLanes; round *= 2) {
    Vec unzipped[kLanes];
#pragma GCC unroll 8
    for (int64_t i = 0; i < kLanes / 2; ++i) {
      unzipped[i] = hn::ConcatEven(Floats(), rows[2 * i + 1], rows[2 * i]);
      unzipped[i + kLanes / 2] = hn::ConcatOdd(Floats(), rows[2 * i + 1], rows[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < kLanes; ++i) rows[i] = unzipped[i];
  }
#endif
}

HWY_INLINE void pack_square(Matrix<const float> from, int64_t depth, int64_t columns, float* to,
                            int64_t stride) {
  Vec square[kLanes];
#pragma GCC unroll 16
  for (int64_t j = 0; j < kLanes; ++j) {
    square[j] = j < columns ? load_first(&from(0, j), depth) : splat(0);
  }
  transpose(square);
#pragma GCC unroll 16
  for (int64_t k = 0; k < kLanes; ++k) {
    if (k < depth) store(square[k], to + k * stride);
  }
}

}  // namespace

void multiply_panel(const float* const* a, int64_t rows, const Panel& panel, float* const* c,
                    int64_t column, bool accumulate) {
  if (rows == 0) return;
  // Tiles of nearly equal height: 8 rows are 4 + 4, since 2 would wait for their loads.
  const int64_t tiles = ceil_div(rows, kTileRows);
  const int64_t height = rows / tiles;
  const int64_t taller = rows % tiles;
  int64_t k = 0;
  do {
    const Slab slab = {panel.weights, k, std::min(kSlabDepth, panel.depth - k), column,
                       accumulate || k > 0};
    for (int64_t tile = 0, row = 0; tile < tiles; ++tile) {
      const int64_t tile_rows = height + (tile < taller ? 1 : 0);
      const auto multiply = panel.precision == Precision::kFloat16
                                ? kFloat16Tiles[tile_rows - 1]
                                : kTiles[(tile_rows - 1) * kPanelVectors + panel.vectors - 1];
      multiply(a + row, c + row, slab);
      row += tile_rows;
    }
    k += kSlabDepth;
  } while (k < panel.depth);
}

void pack_strip(Matrix<const float> from, int64_t depth, int64_t columns, float* to,
                int64_t stride) {
  if (from.column_stride == 1) {
    for (int64_t k = 0; k < depth; ++k) store(load_first(from.row(k), columns), to + k * stride);
    return;
  }
  int64_t k = 0;
  for (; columns >= kLanes && k + kLanes <= depth; k += kLanes) {
    pack_square(from.from(k, 0), kLanes, kLanes, to + k * stride, stride);
  }
  for (; k < depth; k += kLanes) {
    pack_square(from.from(k, 0), depth - k, columns, to + k * stride, stride);
  }
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
