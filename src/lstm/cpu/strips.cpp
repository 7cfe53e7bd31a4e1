#include "src/lstm/cpu/strips.h"

#include <cmath>
#include <cstring>

#include "src/core/error.h"

namespace nops::cpu {
namespace {

template <class Float>
class Strip {
 public:
  Strip(const BlockMatrix<Float>& plain, const PackedMatrix& packed, int64_t index)
      : plain_(plain), words_(packed.strips + index * packed.strip_words()) {
    for (int64_t block = 0; block < 4; ++block) {
      columns_[block] = plain.columns_of(block, index * kStripCells);
    }
  }

  // Calls visit(weight, k, j) for each plain weight, with its row and its column in the strip.
  template <class Visit>
  void for_each(const Visit& visit) const {
    const Matrix<Float> values = plain_.values;
    // So many rows stay in the cache while their four blocks are visited.
    const int64_t run = values.column_stride == 1 ? 16 : 128;
    for (int64_t first = 0; first < plain_.depth; first += run) {
      const int64_t end = std::min(first + run, plain_.depth);
      for (int64_t block = 0; block < 4; ++block) {
        const Range columns = columns_[block];
        const auto visit_rows = [&](auto count) {
          for (int64_t k = first; k < end; ++k) {
            for (int64_t i = 0; i < count; ++i)
              visit(values(k, columns.begin + i), k, block * kStripCells + i);
          }
        };
        // A count that is known unrolls the inner loop.
        columns.size() < kStripCells ? visit_rows(columns.size())
                                     : visit_rows(std::integral_constant<int64_t, kStripCells>());
      }
    }
  }

  [[nodiscard]] float& single(int64_t k, int64_t j) const { return words_[k * kStripColumns + j]; }
  [[nodiscard]] uint16_t& half(int64_t k, int64_t j) const {
    return reinterpret_cast<uint16_t*>(words_)[k * kStripColumns + j];
  }
  [[nodiscard]] uint8_t& byte(int64_t k, int64_t j) const {
    return reinterpret_cast<uint8_t*>(&single(k / 4, j))[k % 4];
  }
  [[nodiscard]] int64_t quads() const { return ceil_div(plain_.depth, 4); }
  [[nodiscard]] float& scale(int64_t j) const { return single(quads(), j); }

 private:
  const BlockMatrix<Float>& plain_;
  float* words_;
  Range columns_[4];
};

// A row of unusually small weights goes with an unusually large input, which would leave the other
// inputs only a few levels; and the reverse. Moving that row's size into its input evens them out.
// Rows near the median keep the factor 1, since there the weights say little about the inputs.
void choose_row_factors(const BlockMatrix<const float>& from, const PackedMatrix& to) {
  constexpr double kUnusual = 4;
  float* sizes = to.row_factors;  // at first, the sum of each row's finite magnitudes
  for (int64_t index = 0; index < strips_for(from.cells()); ++index) {
    Strip(from, to, index).for_each([&](float weight, int64_t k, int64_t /*j*/) {
      sizes[k] += std::isfinite(weight) ? std::abs(weight) : 0;
    });
  }
  float* end = std::copy_if(sizes, sizes + from.depth, to.strips, [](float s) { return s > 0; });
  float* middle = to.strips + (end - to.strips) / 2;
  std::nth_element(to.strips, middle, end);
  const double median = end == to.strips ? 1 : *middle;
  for (int64_t k = 0; k < from.depth; ++k) {
    const double ratio = sizes[k] / median;
    const bool is_unusual = ratio <= 1 / kUnusual || ratio >= kUnusual;
    const double exponent = std::clamp(std::round(std::log2(ratio)), -60.0, 60.0);
    to.row_factors[k] = is_unusual ? static_cast<float>(std::exp2(exponent)) : 1;
  }
}

void pack_int8(const Strip<const float>& strip, const float* factors) {
  double largest[kStripColumns] = {};  // NaN for a column with a weight that is not finite
  strip.for_each([&](float weight, int64_t k, int64_t j) {
    const double size = std::abs(weight / factors[k]);
    largest[j] = std::isfinite(size) ? std::max(largest[j], size) : NAN;
  });
  int32_t sums[kStripColumns] = {};
  std::memset(&strip.byte(0, 0), 128, 4 * strip.quads() * kStripColumns);
  strip.for_each([&](float weight, int64_t k, int64_t j) {
    const double exact = largest[j] > 0 ? 127 / largest[j] * (weight / factors[k]) : 0;
    const auto level = static_cast<int32_t>(exact + std::copysign(0.5, exact));
    strip.byte(k, j) = static_cast<uint8_t>(128 + level);
    sums[j] -= 128 * level;
  });
  for (int64_t j = 0; j < kStripColumns; ++j) strip.scale(j) = static_cast<float>(largest[j] / 127);
  std::memcpy(&strip.scale(kStripColumns), sums, sizeof(sums));
}

}  // namespace

void check_range(const char* name, const BlockMatrix<const float>& matrix, Precision precision) {
  if (precision == Precision::kInt8 && matrix.depth > kMostInt8Depth) {
    fail(NOPS_ERROR_TOO_LARGE, name, " has ", matrix.depth, " rows, above int8's limit of ",
         kMostInt8Depth);
  }
  for (int64_t k = 0; k < matrix.depth && precision == Precision::kFloat16; ++k) {
    for (int64_t j = 0; j < matrix.columns; ++j) {
      const float weight = matrix.values(k, j);
      if (!std::isfinite(weight) || std::isfinite(from_float16(to_float16(weight)))) continue;
      fail(NOPS_ERROR_VALUE, name, "[", k, ", ", j, "] is ", weight,
           ", beyond the range of float16");
    }
  }
}

void pack_matrix(const BlockMatrix<const float>& from, const PackedMatrix& to) {
  if (to.precision == Precision::kInt8) choose_row_factors(from, to);
  for (int64_t index = 0; index < strips_for(from.cells()); ++index) {
    const Strip strip(from, to, index);
    if (to.precision == Precision::kInt8) {
      pack_int8(strip, to.row_factors);
    } else if (to.precision == Precision::kFloat16) {
      strip.for_each([&](float w, int64_t k, int64_t j) { strip.half(k, j) = to_float16(w); });
    } else {
      strip.for_each([&](float w, int64_t k, int64_t j) { strip.single(k, j) = w; });
    }
  }
}

void unpack_matrix(const PackedMatrix& from, const BlockMatrix<float>& to) {
  for (int64_t index = 0; index < strips_for(to.cells()) && to.values.present; ++index) {
    const Strip strip(to, from, index);
    strip.for_each([&](float& weight, int64_t k, int64_t j) {
      if (from.precision == Precision::kInt8) {
        weight = static_cast<float>(strip.byte(k, j) - 128) * strip.scale(j) * from.row_factors[k];
      } else {
        const bool is_half = from.precision == Precision::kFloat16;
        weight = is_half ? from_float16(strip.half(k, j)) : strip.single(k, j);
      }
    });
  }
}

}  // namespace nops::cpu
