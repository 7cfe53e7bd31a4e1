// Sums over the rows of a table:
//
//   sum[row] = sum over the row's entries of weight * by_state[entry.state] * by_other[entry.other]
//
// A row gets 1, 2, 4, ... or 32 neighbouring lanes, by its length, so that the lanes of a warp have
// about equal work and read neighbouring entries. The order of a row's sum follows from its length
// alone. Lanes are listed widest first, which keeps each row within one warp.
#pragma once

#include "kernels/fsa/cuda/weights.h"

namespace nops::cuda {

inline constexpr int kLog2Warp = 5;

// The row r with begin[r] <= position < begin[r + 1].
__device__ __forceinline__ int row_holding(const int32_t* begin, int rows, int position) {
  int row = 0;
  for (int above = rows; above - row > 1;) {
    const int middle = row + (above - row) / 2;
    if (begin[middle] <= position) {
      row = middle;
    } else {
      above = middle;
    }
  }
  return row;
}

__device__ __forceinline__ int log2_width_for(int entries) {
  int log2_width = 0;
  while (log2_width < kLog2Warp && (kEntriesPerLane << log2_width) < entries) ++log2_width;
  return log2_width;
}

// Lists the lanes of a table whose row r holds entries begin_of(r) to begin_of(r + 1), and returns
// their number. A whole block calls it. Rows of one width come in any order, which no sum can see.
template <class BeginOf>
__device__ __forceinline__ int assign_lanes(int rows, BeginOf begin_of, Lane* lanes, char* cells) {
  int* next_of_width = reinterpret_cast<int*>(cells);
  int& used = next_of_width[kLog2Warp + 1];
  if (thread_index() <= kLog2Warp) next_of_width[thread_index()] = 0;
  __syncthreads();
  for (int row = thread_index(); row < rows; row += thread_count()) {
    const int log2_width = log2_width_for(begin_of(row + 1) - begin_of(row));
    atomicAdd(&next_of_width[log2_width], 1 << log2_width);
  }
  __syncthreads();
  if (thread_index() == 0) {
    used = 0;
    for (int log2_width = kLog2Warp; log2_width >= 0; --log2_width) {
      const int count = next_of_width[log2_width];
      next_of_width[log2_width] = used;
      used += count;
    }
  }
  __syncthreads();
  for (int row = thread_index(); row < rows; row += thread_count()) {
    const int begin = begin_of(row);
    const int end = begin_of(row + 1);
    const int log2_width = log2_width_for(end - begin);
    const int width = 1 << log2_width;
    Lane* own = lanes + atomicAdd(&next_of_width[log2_width], width);
    for (int k = 0; k < width; ++k) own[k] = {k == 0 ? row : -1, begin + k, end, width};
  }
  const auto padded = static_cast<int>(round_up(used, kWarp));
  if (used + thread_index() < padded) lanes[used + thread_index()] = {-1, 0, 0, 1};
  __syncthreads();
  return padded;
}

// Four entries of a lane, whose loads are in flight together. Past its end they are dead edges.
template <class Weight>
struct Pack {
  static constexpr int kEntries = 4;
  Entry<Weight> entries[kEntries];
  int first;

  __device__ __forceinline__ Pack(const Entry<Weight>* table, const Lane& lane, int first)
      : first(first) {
    for (int k = 0; k < kEntries; ++k) {
      const int position = first + k * lane.width;
      entries[k] = {0, 0, impossible<Weight>()};
      if (position < lane.end) entries[k] = table[position];
    }
  }

  __device__ __forceinline__ Sum<Weight> sum(const Lane& lane, const Weight* by_state,
                                             const Weight* by_other) const {
    Weight terms[kEntries];
    for (int k = 0; k < kEntries; ++k) {
      const Entry<Weight>& entry = entries[k];
      terms[k] = times(times(entry.weight, by_other[entry.other]), by_state[entry.state]);
    }
    return Sum<Weight>::of(terms, first, lane.width);
  }
};

// A lane with its first pack loaded. A whole warp makes each call.
template <class Weight>
struct LoadedLane {
  const Entry<Weight>* table;
  Lane lane;
  Pack<Weight> head;
  int widest;

  __device__ __forceinline__ LoadedLane(const Entry<Weight>* table, const Lane& lane)
      : table(table),
        lane(lane),
        head(table, lane, lane.first),
        widest(__shfl_sync(kAllLanes, lane.width, 0)) {}

  // Calls use(row, sum) in each lane that names a row.
  template <class Use>
  __device__ __forceinline__ void sum_row(const Weight* by_state, const Weight* by_other,
                                          Use use) const {
    Sum<Weight> sum = head.sum(lane, by_state, by_other);
    const int step = Pack<Weight>::kEntries * lane.width;
    NOPS_KEEP_LOOP
    for (int first = lane.first + step; first < lane.end; first += step) {
      sum.add(Pack<Weight>(table, lane, first).sum(lane, by_state, by_other));
    }
    add_neighbours(sum, lane.width, widest);
    if (lane.row >= 0) use(lane.row, sum);
  }
};

// Calls use(row, sum) once for each row. A whole block calls it, and it has no barrier.
template <class Weight, class Use>
__device__ __forceinline__ void sum_rows(const Entry<Weight>* table, const Lane* lanes, int count,
                                         const Weight* by_state, const Weight* by_other, Use use) {
  if (thread_index() >= count) return;
  Lane next = lanes[thread_index()];
  NOPS_KEEP_LOOP
  for (int i = thread_index(); i < count; i += thread_count()) {
    const Lane lane = next;
    if (i + thread_count() < count) next = lanes[i + thread_count()];
    LoadedLane<Weight>(table, lane).sum_row(by_state, by_other, use);
  }
}

}  // namespace nops::cuda
