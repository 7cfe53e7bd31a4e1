// Reductions and prefix sums over a warp or a block. Every thread of the warp or block must make
// the call, and blocks are whole warps along x.
#pragma once

#include "kernels/core/cuda/launch.h"
#include "kernels/core/dtypes.h"

// Before a loop: unroll it four times, to have its loads in flight together; or not at all.
#if defined(__CUDACC__)
#define NOPS_UNROLL_4 _Pragma("unroll 4")
#define NOPS_KEEP_LOOP _Pragma("unroll 1")
#else
#define NOPS_UNROLL_4
#define NOPS_KEEP_LOOP
#endif

namespace nops::cuda {

inline constexpr int kMaxThreads = 1024;
// The shared memory that block_reduce and block_scan work in: 8 bytes for each warp.
inline constexpr int64_t kBlockCellBytes = int64_t{8} * (kMaxThreads / kWarp);

// A block with about so many threads.
inline unsigned block_for(int64_t threads, int64_t most) {
  return static_cast<unsigned>(std::clamp<int64_t>(round_up(threads, kWarp), kWarp, most));
}

__device__ __forceinline__ int thread_index() { return static_cast<int>(threadIdx.x); }
__device__ __forceinline__ int thread_count() { return static_cast<int>(blockDim.x); }
__device__ __forceinline__ int lane_index() { return thread_index() % kWarp; }
__device__ __forceinline__ int warp_index() { return thread_index() / kWarp; }
__device__ __forceinline__ int warp_count() { return thread_count() / kWarp; }

// Does nothing for an absent output.
__device__ __forceinline__ void fill_row(const AnyFrames& output, int64_t t, int64_t sequence,
                                         int64_t labels, float value) {
  if (!output.present) return;
  const AnyRow row = output.row(t, sequence);
  for (int64_t d = thread_index(); d < labels; d += thread_count()) row.set(d, value);
}

struct Plus {
  template <class T>
  __device__ T operator()(T a, T b) const {
    return a + b;
  }
};

// Ignores NaN.
struct Larger {
  __device__ float operator()(float a, float b) const { return fmaxf(a, b); }
};

// Every lane gets the result.
template <class T, class Combine>
__device__ __forceinline__ T warp_reduce(T value, Combine combine) {
  for (int offset = kWarp / 2; offset > 0; offset /= 2) {
    value = combine(value, __shfl_xor_sync(kAllLanes, value, offset));
  }
  return value;
}

// Every thread gets the result. Do not count on it as a barrier: a single warp needs none.
template <class T, class Combine>
__device__ __forceinline__ T block_reduce(T value, Combine combine, char* cells) {
  value = warp_reduce(value, combine);
  if (warp_count() == 1) return value;
  T* of_warp = reinterpret_cast<T*>(cells);
  if (lane_index() == 0) of_warp[warp_index()] = value;
  __syncthreads();
  value = of_warp[0];
  for (int warp = 1; warp < warp_count(); ++warp) value = combine(value, of_warp[warp]);
  __syncthreads();
  return value;
}

// Calls use(i, sum of size_of(j) for j < i) for each i below count, and returns the whole sum.
// What `use` wrote is then visible to the block.
template <class SizeOf, class Use>
__device__ __forceinline__ int block_scan(int count, SizeOf size_of, Use use, char* cells) {
  int* of_warp = reinterpret_cast<int*>(cells);
  int total = 0;
  for (int first = 0; first < count; first += thread_count()) {
    const int i = first + thread_index();
    const int size = i < count ? size_of(i) : 0;
    int through = size;
    for (int offset = 1; offset < kWarp; offset *= 2) {
      const int below = __shfl_up_sync(kAllLanes, through, offset);
      if (lane_index() >= offset) through += below;
    }
    if (lane_index() == kWarp - 1) of_warp[warp_index()] = through;
    __syncthreads();
    for (int warp = 0; warp < warp_count(); ++warp) {
      if (warp == warp_index() && i < count) use(i, total + through - size);
      total += of_warp[warp];
    }
    __syncthreads();
  }
  return total;
}

}  // namespace nops::cuda
