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
  StripReader strips;
  int64_t first;
  int64_t depth;
  int64_t column;
  bool accumulate;
};

HWY_INLINE Vec load_weights(const float* from) { return load(from); }
HWY_INLINE Vec load_weights(const uint16_t* from) {
  return load_widened({const_cast<uint16_t*>(from), Dtype::kFloat16}, 0);
}

template <int Rows, int Vectors, class Weight = float, bool InStrips = false>
void multiply_tile(const float* const* a_rows, float* const* c, const Slab& slab) {
  Vec sum[Rows][Vectors];
  const float* a[Rows];
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    a[r] = a_rows[r] + slab.first;
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) sum[r][j] = splat(0);
  }
  constexpr int64_t kWidth = InStrips ? kStripColumns : Vectors * kLanes;
  const auto* weights = static_cast<const Weight*>(slab.weights) + slab.first * kWidth;
  const StripReader strips = slab.strips;
  const int64_t depth = slab.depth;
#pragma GCC unroll 2
  for (int64_t k = 0; k < depth; ++k, weights += kWidth) {
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      const Weight* at = weights + (InStrips ? strips.offset_of(j) : j * kLanes);
      if (j * kLanes * sizeof(Weight) % 64 == 0 && kLanes == 16) {
        __builtin_prefetch(at + kPrefetchBytes / sizeof(Weight));
      }
      const Vec w = load_weights(at);
#pragma GCC unroll 6
      for (int r = 0; r < Rows; ++r) sum[r][j] = hn::MulAdd(splat(a[r][k]), w, sum[r][j]);
    }
  }
  const bool accumulate = slab.accumulate;
  const int64_t column = slab.column;
#pragma GCC unroll 6
  for (int r = 0; r < Rows; ++r) {
    float* out = c[r] + column;
    if constexpr (InStrips) StripReader::sort_by_block(sum[r]);
#pragma GCC unroll 4
    for (int j = 0; j < Vectors; ++j) {
      store(accumulate ? sum[r][j] + load(out + j * kLanes) : sum[r][j], out + j * kLanes);
    }
  }
}

using Tile = void (*)(const float* const*, float* const*, const Slab&);
using Tiles = std::array<Tile, kTileRows>;  // by their number of rows

template <int Vectors, class Weight = float, bool InStrips = false>
constexpr Tiles kTiles = []<int... I>(std::integer_sequence<int, I...> /*all*/) {
  return Tiles{&multiply_tile<I + 1, Vectors, Weight, InStrips>...};
}
(std::make_integer_sequence<int, kTileRows>());

// `whole` has all of the panel's depth.
HWY_INLINE void multiply_tiles(const Tiles& tiles, const float* const* a, int64_t rows,
                               float* const* c, const Slab& whole) {
  if (rows == 0) return;
  // Tiles of nearly equal height: 8 rows are 4 + 4, since 2 would wait for their loads.
  const int64_t count = ceil_div(rows, kTileRows);
  const int64_t height = rows / count;
  const int64_t taller = rows % count;
  Slab slab = whole;
  do {
    slab.depth = std::min(kSlabDepth, whole.depth - slab.first);
    for (int64_t tile = 0, row = 0; tile < count; ++tile) {
      const int64_t tile_rows = height + (tile < taller ? 1 : 0);
      tiles[tile_rows - 1](a + row, c + row, slab);
      row += tile_rows;
    }
    slab.first += kSlabDepth;
    slab.accumulate = true;
  } while (slab.first < whole.depth);
}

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
  static constexpr Tiles kByVectors[] = {kTiles<1>, kTiles<2>, kTiles<3>, kTiles<4>};
  multiply_tiles(kByVectors[panel.vectors - 1], a, rows, c,
                 {panel.weights, {}, 0, panel.depth, column, accumulate});
}

void multiply_packed(const float* const* a, int64_t rows, const PackedMatrix& matrix,
                     int64_t vector, float* const* c, int64_t column) {
  const auto multiply = [&]<class Weight>(const Weight* weights) {
    const StripReader strips = {matrix.strip_words() * int64_t{4 / sizeof(Weight)}};
    multiply_tiles(kTiles<kPanelVectors, Weight, true>, a, rows, c,
                   {weights + strips.start_of(vector), strips, 0, matrix.depth, column, false});
  };
  if (matrix.precision == Precision::kFloat32) return multiply(matrix.strips);
  multiply(reinterpret_cast<const uint16_t*>(matrix.strips));
}

void pack_vectors(Matrix<const float> from, int64_t depth, int64_t columns, float* to,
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
