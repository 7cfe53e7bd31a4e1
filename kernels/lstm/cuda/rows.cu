// The LSTM kernels that move rows between the caller's strided, padded tensors and the dense
// matrices of a span. Padding is replaced by zeros on the way in, so cuBLAS never sees it.
#include "kernels/lstm/cuda/kernels.h"

namespace nops::cuda {
namespace {

constexpr int kThreads = 256;
constexpr int kMostSumRows = 32;

// blockDim.x threads share a row.
template <class Visit>
__device__ __forceinline__ void for_each_row(int64_t rows, const Visit& visit) {
  const int64_t stride = int64_t{gridDim.x} * blockDim.y;
  for (int64_t row = int64_t{blockIdx.x} * blockDim.y + threadIdx.y; row < rows; row += stride) {
    visit(row);
  }
}

// Visits (row, visit, sequence).
template <class Visit>
__device__ __forceinline__ void for_each_row(const LstmParams& p, const LstmSpan& span,
                                             const Visit& visit) {
  for_each_row(span.visits * p.sequences,
               [&](int64_t row) { visit(row, span.first + row / p.sequences, row % p.sequences); });
}

// Writes zeros where `from` is null.
__device__ __forceinline__ void copy_row(float* __restrict__ to, const float* __restrict__ from,
                                         int64_t width) {
#pragma unroll 4
  for (int64_t j = threadIdx.x; j < width; j += blockDim.x)
    to[j] = from != nullptr ? from[j] : 0.0F;
}

// Only real frames search, each back to the one before: O(T) in all for a sequence.
__global__ void lstm_find_sources(LstmParams p, LstmSpan span) {
  for_each_row(p, span, [&](int64_t row, int64_t visit, int64_t sequence) {
    int64_t source = kSkipped;
    if (p.is_real(p.frame_of(visit), sequence)) {
      source = p.backward ? visit - 1 : kInitialState;
      while (source != kInitialState && !p.is_real(p.frame_of(source), sequence)) --source;
    }
    span.sources[row] = static_cast<int32_t>(source);
  });
}

__global__ void lstm_gather_x(LstmParams p, LstmSpan span, float* rows) {
  for_each_row(p, span, [&](int64_t row, int64_t visit, int64_t sequence) {
    const bool real = span.sources[row] != kSkipped;
    copy_row(rows + row * p.input_width, real ? p.x.row(p.frame_of(visit), sequence) : nullptr,
             p.input_width);
  });
}

__global__ void lstm_gather_h(LstmParams p, LstmSpan span, float* rows) {
  for_each_row(p, span, [&](int64_t row, int64_t /*visit*/, int64_t sequence) {
    const int32_t source = span.sources[row];
    const float* h = nullptr;
    if (source >= 0) h = p.y.row(p.frame_of(source), sequence);
    if (source == kInitialState && p.y0.present) h = p.y0.row(sequence);
    copy_row(rows + row * p.cells, h, p.cells);
  });
}

__global__ void lstm_scatter_d_x(LstmParams p, LstmSpan span, const float* rows) {
  for_each_row(p, span, [&](int64_t row, int64_t visit, int64_t sequence) {
    const bool real = span.sources[row] != kSkipped;
    copy_row(p.d_x.row(p.frame_of(visit), sequence), real ? rows + row * p.input_width : nullptr,
             p.input_width);
  });
}

__global__ void lstm_zero_unvisited(LstmParams p, Frames<float> frames, int64_t width) {
  for_each_row(p.frames * p.sequences, [&](int64_t row) {
    const int64_t t = row / p.sequences;
    if (!p.is_visited(t)) copy_row(frames.row(t, row % p.sequences), nullptr, width);
  });
}

__global__ void lstm_zero(Matrix<float> matrix, int64_t rows, int64_t columns) {
  for_each_row(rows, [&](int64_t row) { copy_row(matrix.row(row), nullptr, columns); });
}

// A block sums 32 columns, in an order that only its shape decides.
__global__ void __launch_bounds__(kWarp* kMostSumRows)
    lstm_sum_columns(const float* matrix, int64_t rows, int64_t columns, float* sums,
                     bool accumulate) {
  auto* parts = reinterpret_cast<float*>(shared_memory());
  const int64_t column = int64_t{blockIdx.x} * kWarp + threadIdx.x;
  float sum = 0.0F;
  if (column < columns) {
#pragma unroll 8
    for (int64_t row = threadIdx.y; row < rows; row += blockDim.y) {
      sum += matrix[row * columns + column];
    }
  }
  parts[threadIdx.y * kWarp + threadIdx.x] = sum;
  __syncthreads();
  if (threadIdx.y != 0 || column >= columns) return;
  for (unsigned part = 1; part < blockDim.y; ++part) sum += parts[part * kWarp + threadIdx.x];
  sums[column] = accumulate ? sums[column] + sum : sum;
}

template <class... Params>
void launch_rows(const LstmKernels& on, void (*kernel)(Params...), int64_t rows, int64_t width,
                 std::type_identity_t<Params>... args) {
  if (rows == 0 || width == 0) return;
  dim3 block(1);
  while (block.x < kThreads && int64_t{4} * block.x < width) block.x *= 2;
  block.y = static_cast<unsigned>(std::min<int64_t>(kThreads / block.x, rows));
  launch(kernel, strided_grid(on.device, rows, block.y), block, 0, on.stream, args...);
}

}  // namespace

void LstmKernels::find_sources(const LstmSpan& span) const {
  launch_rows(*this, lstm_find_sources, span.visits * params.sequences, 1, params, span);
}

void LstmKernels::gather_x(const LstmSpan& span, float* rows) const {
  launch_rows(*this, lstm_gather_x, span.visits * params.sequences, params.input_width, params,
              span, rows);
}

void LstmKernels::gather_h(const LstmSpan& span, float* rows) const {
  launch_rows(*this, lstm_gather_h, span.visits * params.sequences, params.cells, params, span,
              rows);
}

void LstmKernels::scatter_d_x(const LstmSpan& span, const float* rows) const {
  launch_rows(*this, lstm_scatter_d_x, span.visits * params.sequences, params.input_width, params,
              span, rows);
}

void LstmKernels::sum_d_b(const LstmSpan& span, bool accumulate) const {
  const int64_t rows = span.visits * params.sequences;
  const int64_t columns = 4 * params.cells;
  const auto parts = static_cast<unsigned>(std::min<int64_t>(ceil_div(rows, 8), kMostSumRows));
  launch(lstm_sum_columns, static_cast<unsigned>(ceil_div(columns, kWarp)), dim3(kWarp, parts),
         int64_t{parts} * kWarp * sizeof(float), stream, span.d_gates, rows, columns,
         params.d_b.data, accumulate);
}

void LstmKernels::zero_unvisited(Frames<float> frames, int64_t width) const {
  if (!frames.present || params.visits == params.frames) return;
  launch_rows(*this, lstm_zero_unvisited, params.frames * params.sequences, width, params, frames,
              width);
}

void LstmKernels::zero(Matrix<float> matrix, int64_t rows, int64_t columns) const {
  if (!matrix.present) return;
  if (matrix.column_stride != 1) {
    matrix = matrix.transposed();
    std::swap(rows, columns);
  }
  launch_rows(*this, lstm_zero, rows, columns, matrix, rows, columns);
}

}  // namespace nops::cuda
