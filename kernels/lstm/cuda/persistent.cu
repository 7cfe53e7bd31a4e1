// The LSTM's time loop in one launch, with w in shared memory.
//
// Block (x, y) owns cell tile x of every gridDim.y-th tile of `rows` sequences. At each visit it
// multiplies their rows by its part of w, and finishes its cells:
//
//   forward    h (rows, H) times the 4 gate columns of each of its cells
//   backward   d_gates (rows, 4H) of the visit after, times its cells' rows of w, transposed
//
// Rows pass between blocks through global memory, with one grid barrier per visit. Splitting the
// batch as well as the cells keeps that traffic to a few rows per block. With a single cell tile,
// blocks share nothing, and the launch is an ordinary one.
//
// Each thread computes 4 output columns, for all the rows. The inner dimension is split among
// `slices` threads, 4 elements (a quad) at a time. Shared memory holds float4s, laid out so that a
// warp's reads are consecutive or broadcast:
//
//   weights    (4, quads, column_quads)       element k of the sum is at (k % 4, k / 4)
//   inputs     (rows, quads)
//   partials   (rows, slices + 1, column_quads)     the spare slice staggers the rows over the
//   banks
#include <cooperative_groups.h>

#include "kernels/lstm/cuda/cell.h"

namespace nops::cuda {
namespace {

// Loads that a thread has in flight while it stages the inputs.
constexpr int kStagingDepth = 8;

struct Tile {
  float4* weights;
  float4* inputs;
  float4* partials;
  int partial_pitch;
};

__device__ __forceinline__ Tile tile_of(const PersistentPlan& plan) {
  auto* weights = reinterpret_cast<float4*>(shared_memory());
  float4* inputs = weights + 4 * plan.quads * plan.column_quads;
  return {weights, inputs, inputs + plan.rows * plan.quads, (plan.slices + 1) * plan.column_quads};
}

template <bool kBackward>
__device__ __forceinline__ void load_weights(const LstmParams& p, const PersistentPlan& plan,
                                             const Tile& tile) {
  const int first_cell = static_cast<int>(blockIdx.x) * plan.tile_cells;
  const auto w = [&](int64_t row, int64_t column, bool exists) {
    return exists ? __ldg(&p.w(row, column)) : 0.0F;
  };
#pragma unroll 4
  for (int i = threadIdx.x; i < 4 * plan.quads * plan.column_quads; i += plan.threads) {
    const int k = i / plan.column_quads;
    const int column_quad = i % plan.column_quads;
    float4 value;
    if constexpr (kBackward) {
      const int cell = first_cell + 4 * column_quad;
      value = {w(cell, k, cell < p.cells), w(cell + 1, k, cell + 1 < p.cells),
               w(cell + 2, k, cell + 2 < p.cells), w(cell + 3, k, cell + 3 < p.cells)};
    } else {
      const int cell = first_cell + column_quad;
      const bool exists = k < p.cells && cell < p.cells;
      value = {w(k, p.gates.g * p.cells + cell, exists), w(k, p.gates.i * p.cells + cell, exists),
               w(k, p.gates.f * p.cells + cell, exists), w(k, p.gates.o * p.cells + cell, exists)};
    }
    tile.weights[(k % 4 * plan.quads + k / 4) * plan.column_quads + column_quad] = value;
  }
}

// Other blocks wrote the rows, so they are read from L2.
__device__ __forceinline__ void stage(const float* rows, int count, int threads, float4* inputs) {
  const auto* from = reinterpret_cast<const float4*>(rows);
  for (int first = threadIdx.x; first < count; first += kStagingDepth * threads) {
    float4 values[kStagingDepth];
#pragma unroll
    for (int i = 0; i < kStagingDepth; ++i) {
      values[i] = first + i * threads < count ? __ldcg(from + first + i * threads) : float4{};
    }
#pragma unroll
    for (int i = 0; i < kStagingDepth; ++i) {
      if (first + i * threads < count) inputs[first + i * threads] = values[i];
    }
  }
}

__device__ __forceinline__ void add_product(float4& sum, float input, float4 weights) {
  sum.x += input * weights.x;
  sum.y += input * weights.y;
  sum.z += input * weights.z;
  sum.w += input * weights.w;
}

// Leaves the partial sums of the first `count` rows, for the whole block to read. The other rows
// are computed from whatever shared memory holds, and never used.
template <int kRows>
__device__ __forceinline__ void multiply(const PersistentPlan& plan, const Tile& tile, int slice,
                                         const float* rows, int count) {
  stage(rows, count * plan.quads, plan.threads, tile.inputs);
  __syncthreads();
  if (slice < plan.slices) {
    const int plane = plan.quads * plan.column_quads;
    const float4* weights = tile.weights + threadIdx.x;
    float4 sums[kRows] = {};
#pragma unroll 2
    for (int quad = slice; quad < plan.quads; quad += plan.slices) {
      const float4 w0 = weights[0];
      const float4 w1 = weights[plane];
      const float4 w2 = weights[2 * plane];
      const float4 w3 = weights[3 * plane];
      weights += plan.slices * plan.column_quads;
#pragma unroll
      for (int row = 0; row < kRows; ++row) {
        const float4 input = tile.inputs[row * plan.quads + quad];
        add_product(sums[row], input.x, w0);
        add_product(sums[row], input.y, w1);
        add_product(sums[row], input.z, w2);
        add_product(sums[row], input.w, w3);
      }
    }
#pragma unroll
    for (int row = 0; row < kRows; ++row) {
      tile.partials[row * tile.partial_pitch + threadIdx.x] = sums[row];
    }
  }
  __syncthreads();
}

// The sum over the slices of the Value at `column` of a row.
template <class Value>
__device__ __forceinline__ Value total(const PersistentPlan& plan, const Tile& tile, int row,
                                       int column) {
  const auto* parts = reinterpret_cast<const Value*>(tile.partials + row * tile.partial_pitch);
  Value sum{};
#pragma unroll 8
  for (int slice = 0; slice < plan.slices; ++slice) {
    const Value part = parts[slice * plan.tile_cells + column];
    if constexpr (std::is_same_v<Value, float>) {
      sum += part;
    } else {
      add_product(sum, 1.0F, part);
    }
  }
  return sum;
}

// Backward makes one more round than it has visits: the first has no product, the last no cells.
template <int kRows, bool kBackward>
__global__ void __launch_bounds__(kMostPersistentThreads, 1)
    lstm_persistent(LstmParams p, LstmSpan span, PersistentPlan plan) {
  const Tile tile = tile_of(plan);
  load_weights<kBackward>(p, plan, tile);
  const int slice = static_cast<int>(threadIdx.x) / plan.column_quads;
  const int row = static_cast<int>(threadIdx.x) / plan.tile_cells;
  const int column = static_cast<int>(threadIdx.x) % plan.tile_cells;
  const int cell = static_cast<int>(blockIdx.x) * plan.tile_cells + column;

  const int rounds = span.visits + (kBackward ? 1 : 0);
  for (int round = 0; round < rounds; ++round) {
    if (round > 0) {
      if (gridDim.x > 1) {
        cooperative_groups::this_grid().sync();
      } else {
        __syncthreads();
      }
    }
    const int v = kBackward ? span.visits - 1 - round : round;
    for (int64_t first = blockIdx.y * kRows; first < p.sequences; first += gridDim.y * kRows) {
      const auto count = static_cast<int>(min(p.sequences - first, int64_t{kRows}));
      const bool owns = row < count && cell < p.cells;
      const Cell at{v, static_cast<int32_t>(first + row), cell};
      if constexpr (kBackward) {
        BackwardStep step{};
        if (owns && v >= 0) step.load(p, span, at);
        if (round > 0) {
          const float* d_gates = span.d_gates + ((v + 1) * p.sequences + first) * 4 * p.cells;
          multiply<kRows>(plan, tile, slice, d_gates, count);
        }
        if (!owns) continue;
        const float recurrent = round > 0 ? total<float>(plan, tile, row, column) : 0.0F;
        if (v >= 0) {
          step.finish(p, span, at, recurrent);
        } else {
          span.h[at.in_h(p)] += recurrent;
        }
      } else {
        ForwardStep step{};
        if (owns) step.load(p, span, at);
        multiply<kRows>(plan, tile, slice, h_before(p, span, v) + first * h_pitch(p), count);
        if (!owns) continue;
        const auto sum = total<float4>(plan, tile, row, column);
        step.finish(p, span, at, {sum.x, sum.y, sum.z, sum.w});
      }
    }
  }
}

auto kernel_for(int rows, bool backward) {
  if (rows == 1) return backward ? lstm_persistent<1, true> : lstm_persistent<1, false>;
  if (rows == 4) return backward ? lstm_persistent<4, true> : lstm_persistent<4, false>;
  return backward ? lstm_persistent<8, true> : lstm_persistent<8, false>;
}

}  // namespace

int64_t LstmKernels::resident_persistent_blocks(const PersistentPlan& plan) const {
  return resident_blocks(device, kernel_for(plan.rows, params.backward), plan.threads,
                         plan.shared_bytes);
}

void LstmKernels::run_persistent(const PersistentPlan& plan, const LstmSpan& span) const {
  const auto kernel = kernel_for(plan.rows, params.backward);
  const dim3 grid(plan.cell_tiles, plan.sequence_tiles);
  if (plan.cell_tiles > 1) {
    launch_cooperative(kernel, grid, plan.threads, plan.shared_bytes, stream, params, span, plan);
  } else {
    launch(kernel, grid, plan.threads, plan.shared_bytes, stream, params, span, plan);
  }
}

}  // namespace nops::cuda
