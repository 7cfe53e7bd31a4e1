#include "src/lstm/cpu/narrow.h"

#include <cmath>
#include <cstring>

#include "src/core/error.h"

namespace nops::cpu {
namespace {

// One column of a panel that has `width` columns, as kernels/core/cpu/precision.h lays it out.
void pack_column(Vector<const float> from, int64_t depth, Precision precision, float* panel,
                 int64_t column, int64_t width, bool is_unsigned) {
  auto* bytes = reinterpret_cast<char*>(panel);
  if (precision == Precision::kFloat16) {
    for (int64_t k = 0; k < depth; ++k) {
      const uint16_t half = to_float16(from[k]);
      std::memcpy(bytes + 2 * (k * width + column), &half, sizeof(half));
    }
    return;
  }
  double largest = 0;
  for (int64_t k = 0; k < depth && !std::isnan(largest); ++k) {
    largest = std::isfinite(from[k]) ? std::max<double>(largest, std::abs(from[k])) : NAN;
  }
  int32_t sum = 0;
  for (int64_t k = 0; k < depth && largest > 0; ++k) {
    const auto level = static_cast<int8_t>(std::lround(127 / largest * from[k]));
    bytes[4 * (k / 4 * width + column) + k % 4] =
        static_cast<char>(level + (is_unsigned ? 128 : 0));
    sum -= 128 * level;
  }
  float* scales = panel + ceil_div(depth, 4) * width;
  scales[column] = static_cast<float>(largest / 127);
  std::memcpy(scales + width + column, &sum, sizeof(sum));
}

}  // namespace

void check_range(const LstmWeights& weights, Precision precision) {
  const auto check = [](const char* name, Matrix<const float> w, int64_t rows, int64_t columns,
                        Precision held) {
    if (w.present && held == Precision::kInt8 && rows > kMostInt8Depth) {
      fail(NOPS_ERROR_TOO_LARGE, name, " has ", rows, " rows, above int8's limit of ",
           kMostInt8Depth);
    }
    for (int64_t i = 0; w.present && held == Precision::kFloat16 && i < rows; ++i) {
      for (int64_t j = 0; j < columns; ++j) {
        if (!std::isfinite(w(i, j)) || std::isfinite(from_float16(to_float16(w(i, j))))) continue;
        fail(NOPS_ERROR_VALUE, name, "[", i, ", ", j, "] is ", w(i, j),
             ", beyond the range of float16");
      }
    }
  };
  check("w", weights.w, weights.output_width, 4 * weights.cells, precision);
  check("w_in", weights.w_in, weights.input_width, 4 * weights.cells,
        w_in_precision(precision, weights.input_width, weights.output_width));
  check("w_proj", weights.w_proj, weights.cells, weights.output_width, precision);
}

void pack_narrow(const LstmWeights& weights, const LstmPanels& panels, const KernelTable& kernels) {
  const int64_t lanes = kernels.lanes;
  const int64_t width = 4 * lanes;
  // `place` counts the columns of all panels.
  const auto pack = [&](Matrix<const float> from, int64_t depth, int64_t column, float* to,
                        int64_t place, Precision precision) {
    if (!from.present || depth == 0) return;
    float* panel = to + place / width * width * stored_depth(depth, precision);
    pack_column({&from(0, column), from.row_stride}, depth, precision, panel, place % width, width,
                kernels.has_unsigned_weights);
  };
  const int32_t blocks[] = {weights.gates.g, weights.gates.i, weights.gates.f, weights.gates.o};
  for (int64_t gate = 0; gate < 4; ++gate) {
    for (int64_t cell = 0; cell < weights.cells; ++cell) {
      const int64_t column = blocks[gate] * weights.cells + cell;
      const int64_t place = cell / lanes * width + gate * lanes + cell % lanes;
      pack(weights.w, weights.output_width, column, panels.w, place, panels.precision);
      pack(weights.w_in, weights.input_width, column, panels.w_in, place, panels.w_in_precision);
      if (weights.b.present) panels.b[place] = weights.b[column];
    }
  }
  for (int64_t column = 0; column < weights.output_width; ++column) {
    pack(weights.w_proj, weights.cells, column, panels.w_proj, column, panels.precision);
  }
}

}  // namespace nops::cpu
