// p, the weight of each slot, for a tile of frames. A sweep works it out ahead, off the chain from
// frame to frame.
#pragma once

#include "kernels/fsa/cuda/weights.h"

namespace nops::cuda {

// Scores in a tile. More would take shared memory that serves better as a cache for the tables.
inline constexpr int64_t kTileScores = 2048;

inline int32_t tile_frames_for(int64_t scores, int64_t slots, int64_t segment_frames) {
  return static_cast<int32_t>(
      std::clamp<int64_t>(scores / slots, 1, std::min(kMaxTileFrames, segment_frames)));
}

// Fills tile[frame][slot] for `count` frames from `first` on, in steps of `direction`. A whole
// block calls it, and it ends with a barrier. It uses the memory behind the tile too: see
// SweepMemory.
template <class Weight>
__device__ __forceinline__ void load_score_tile(const FsaParams& params,
                                                const Workspace<Weight>& work, int member,
                                                int64_t first, int direction, int count,
                                                Weight* tile) {
  const int slots = work.graph[member]->slots;
  const int size = count * slots;
  auto* log_scores = reinterpret_cast<float*>(tile + size);
  float* shifts = log_scores + size;
  const int32_t* labels = work.labels[member];
  const int64_t b = work.first_sequence + member;
  const bool logits = params.kind == ScoreKind::kLogits;

  // The loads are kept apart from the stores, which the compiler may not move them past.
  constexpr int kLoads = 4;
  for (int first_load = thread_index(); first_load < size; first_load += kLoads * thread_count()) {
    float loaded[kLoads];
    for (int k = 0; k < kLoads; ++k) {
      const int i = min(first_load + k * thread_count(), size - 1);
      loaded[k] = log_score(params.kind, params.scores.row(first + i / slots * direction, b),
                            labels[i % slots]);
    }
    for (int k = 0; k < kLoads; ++k) {
      const int i = first_load + k * thread_count();
      if (i < size) log_scores[i] = loaded[k];
    }
  }

  if (logits) {
    __syncthreads();
    for (int frame = warp_index(); frame < count; frame += warp_count()) {
      float largest = -INFINITY;
      for (int slot = lane_index(); slot < slots; slot += kWarp) {
        largest = fmaxf(largest, log_scores[frame * slots + slot]);
      }
      largest = warp_reduce(largest, Larger{});
      if (lane_index() == 0) shifts[frame] = shift_for(largest);
    }
    __syncthreads();
  }

  bool bad = false;
  for (int i = thread_index(); i < size; i += thread_count()) {
    const double cost = shifted_cost(log_scores[i], logits ? shifts[i / slots] : 0.0F);
    tile[i] = weight_of<Weight>(cost);
    bad |= is_bad_cost(cost);
  }
  if (bad) atomicMax(&work.sequence[member]->status, kNotFinite);
  __syncthreads();
}

}  // namespace nops::cuda
