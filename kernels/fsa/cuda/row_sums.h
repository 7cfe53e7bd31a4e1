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

// What a table's entries are multiplied by, for kCount sequences whose vectors lie `stride` apart.
// Without kWithOther the third factor is left out.
template <class Weight, int kCount = 1, bool kWithOther = true>
struct Factors {
  static constexpr int kSequences = kCount;
  const Weight* by_state;
  const Weight* by_other;
  int stride = 0;

  __device__ __forceinline__ Weight term(const Entry<Weight>& entry, int sequence) const {
    Weight weight = entry.weight;
    if constexpr (kWithOther) weight = times(weight, by_other[sequence * stride + entry.other]);
    return times(weight, by_state[sequence * stride + entry.state]);
  }
};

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

  template <class Factors>
  __device__ __forceinline__ Sum<Weight> sum(const Lane& lane, const Factors& factors,
                                             int sequence) const {
    Weight terms[kEntries];
    for (int k = 0; k < kEntries; ++k) terms[k] = factors.term(entries[k], sequence);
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

  // Calls use(sequence, row, sum) in each lane that names a row.
  template <class Factors, class Use>
  __device__ __forceinline__ void sum_row(const Factors& factors, Use use) const {
    Sum<Weight> sums[Factors::kSequences];
    NOPS_UNROLL_4
    for (int s = 0; s < Factors::kSequences; ++s) sums[s] = head.sum(lane, factors, s);
    const int step = Pack<Weight>::kEntries * lane.width;
    NOPS_KEEP_LOOP
    for (int first = lane.first + step; first < lane.end; first += step) {
      const Pack<Weight> pack(table, lane, first);
      NOPS_UNROLL_4
      for (int s = 0; s < Factors::kSequences; ++s) sums[s].add(pack.sum(lane, factors, s));
    }
    NOPS_UNROLL_4
    for (int s = 0; s < Factors::kSequences; ++s) {
      add_neighbours(sums[s], lane.width, widest);
      if (lane.row >= 0) use(s, lane.row, sums[s]);
    }
  }
};

// Calls use(sequence, row, sum) once for each. A whole block calls it, and it has no barrier.
template <class Weight, class Factors, class Use>
__device__ __forceinline__ void sum_rows(const Entry<Weight>* table, const Lane* lanes, int count,
                                         const Factors& factors, Use use) {
  if (thread_index() >= count) return;
  Lane next = lanes[thread_index()];
  NOPS_KEEP_LOOP
  for (int i = thread_index(); i < count; i += thread_count()) {
    const Lane lane = next;
    if (i + thread_count() < count) next = lanes[i + thread_count()];
    LoadedLane<Weight>(table, lane).sum_row(factors, use);
  }
}

}  // namespace nops::cuda
