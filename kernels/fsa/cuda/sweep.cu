// The time loop. One block takes alpha of one sequence forward, and a second takes beta backward at
// the same time:
//
//   next[row] = sum over the row's entries of weight * current[state] * p[t][slot]
//
// A frame costs one barrier. p is worked out a tile of frames ahead, off the chain from frame to
// frame. The two vectors and the tile are in shared memory where they fit, and in scratch where
// not; an automaton with no more lanes than threads also keeps its edges in registers.
#include "kernels/fsa/cuda/row_sums.h"

namespace nops::cuda {
namespace {

// Scores in a tile. More would take shared memory that serves better as a cache for the tables.
constexpr int64_t kTileScores = 2048;

struct Job {
  int32_t first_segment;
  int32_t end_segment;
  bool records;
  SweepMemory memory;
};

template <class Weight>
class Sweep {
 public:
  __device__ __forceinline__ Sweep(const FsaParams& params, const Workspace<Weight>& work,
                                   const Job& job, char* memory)
      : params_(params),
        work_(work),
        job_(job),
        states_(work.graph[member()]->states),
        slots_(work.graph[member()]->slots),
        current_(reinterpret_cast<Weight*>(memory)),
        next_(current_ + states_),
        tile_(next_ + states_) {}

  static __device__ __forceinline__ int member() { return static_cast<int>(blockIdx.x); }
  static __device__ __forceinline__ int32_t table() { return static_cast<int32_t>(blockIdx.y); }
  static __device__ __forceinline__ bool backward() { return table() == kBySource; }

  // sum_frame(current, p, use) calls use(state, sum) for every state.
  template <class SumFrame>
  __device__ __forceinline__ void run(int segment, SumFrame sum_frame) {
    const int frames = work_.frames_in(segment, work_.sequence[member()]->length);
    const Weight* from =
        backward() ? work_.latest_beta(member()) : work_.checkpoint(member(), segment);
    Record<Weight>* record = nullptr;
    if (job_.records) record = work_.record(member(), table(), backward() ? frames : 0);
    for (int state = thread_index(); state < states_; state += thread_count()) {
      current_[state] = from[state];
      if constexpr (!kIsViterbi<Weight>) {
        if (job_.records) record[state] = current_[state];
      }
    }

    for (int done = 0; done < frames;) {
      const int count = min(frames - done, job_.memory.tile_frames);
      load_tile(segment * work_.segment_frames + (backward() ? frames - 1 - done : done), count);
      done += count;
      NOPS_KEEP_LOOP
      for (const Weight* p = tile_; p != tile_ + count * slots_; p += slots_) {
        if (job_.records) record += backward() ? -work_.extents.states : work_.extents.states;
        sum_frame(current_, p, [&](int state, const Sum<Weight>& sum) {
          next_[state] = sum.weight();
          if (job_.records) record[state] = sum.record();
        });
        Weight* const written = next_;
        next_ = current_;
        current_ = written;
        __syncthreads();
      }
    }

    // Each thread stores the states that it loads, so this needs no barrier on either side.
    Weight* to = backward() ? work_.latest_beta(member()) : work_.checkpoint(member(), segment + 1);
    for (int state = thread_index(); state < states_; state += thread_count()) {
      to[state] = current_[state];
    }
  }

 private:
  // p for `count` frames from `first` on, in the order of the sweep. It ends with a barrier.
  __device__ __forceinline__ void load_tile(int64_t first, int count) {
    const int size = count * slots_;
    auto* log_scores = reinterpret_cast<float*>(tile_ + size);
    float* shifts = log_scores + size;
    const int32_t* labels = work_.labels[member()];
    const int64_t b = work_.first_sequence + member();
    const int direction = backward() ? -1 : 1;
    const bool logits = params_.kind == ScoreKind::kLogits;

    // The loads are kept apart from the stores, which the compiler may not move them past.
    constexpr int kLoads = 4;
    for (int first_load = thread_index(); first_load < size;
         first_load += kLoads * thread_count()) {
      float loaded[kLoads];
      for (int k = 0; k < kLoads; ++k) {
        const int i = min(first_load + k * thread_count(), size - 1);
        loaded[k] = log_score(params_.kind, params_.scores.row(first + i / slots_ * direction, b),
                              labels[i % slots_]);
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
        for (int slot = lane_index(); slot < slots_; slot += kWarp) {
          largest = fmaxf(largest, log_scores[frame * slots_ + slot]);
        }
        largest = warp_reduce(largest, Larger{});
        if (lane_index() == 0) shifts[frame] = shift_for(largest);
      }
      __syncthreads();
    }

    bool bad = false;
    for (int i = thread_index(); i < size; i += thread_count()) {
      const double cost = shifted_cost(log_scores[i], logits ? shifts[i / slots_] : 0.0F);
      tile_[i] = weight_of<Weight>(cost);
      bad |= is_bad_cost(cost);
    }
    if (bad) atomicMax(&work_.sequence[member()]->status, kNotFinite);
    __syncthreads();
  }

  const FsaParams& params_;
  const Workspace<Weight>& work_;
  const Job& job_;
  int states_;
  int slots_;
  Weight* current_;
  Weight* next_;
  Weight* tile_;
};

template <class Weight, bool kOnChip>
__global__ void __launch_bounds__(kMaxThreads)
    sweep_kernel(const FsaParams params, const Workspace<Weight> work, const Job job) {
  const int member = Sweep<Weight>::member();
  const int32_t table = Sweep<Weight>::table();
  Sweep<Weight> sweep(
      params, work, job,
      kOnChip ? shared_memory() : work.spilled[member] + table * job.memory.bytes());
  const Entry<Weight>* entries = work.entries_of(member, table);
  const Lane* lanes = work.lanes_of(member, table);
  const int lane_count = work.graph[member]->lanes[table];

  if (kOnChip && lane_count <= thread_count()) {
    const bool has_lane = thread_index() < lane_count;
    const LoadedLane<Weight> own(entries, has_lane ? lanes[thread_index()] : Lane{-1, 0, 0, 1});
    for (int segment = job.first_segment; segment < job.end_segment; ++segment) {
      sweep.run(segment, [&](const Weight* current, const Weight* p, auto use) {
        if (has_lane) own.sum_row(current, p, use);
      });
    }
    return;
  }
  for (int segment = job.first_segment; segment < job.end_segment; ++segment) {
    sweep.run(segment, [&](const Weight* current, const Weight* p, auto use) {
      sum_rows(entries, lanes, lane_count, current, p, use);
    });
  }
}

template <class Weight>
void launch_sweep(const FsaCall& call, const Workspace<Weight>& work, Job job, int directions) {
  const Extents& extents = work.extents;
  const int64_t tile_frames = std::clamp<int64_t>(kTileScores / extents.slots, 1,
                                                  std::min(kMaxTileFrames, work.segment_frames));
  job.memory = {extents, static_cast<int32_t>(tile_frames)};
  const bool on_chip = job.memory.bytes() <= call.device.shared_bytes_per_block;
  if (!on_chip) job.memory = spilled_sweep_memory(extents);

  const int64_t threads =
      std::max({extents.states, extents.edges / 4, job.memory.tile_frames * extents.slots / 8});
  launch(on_chip ? sweep_kernel<Weight, true> : sweep_kernel<Weight, false>,
         dim3(static_cast<unsigned>(work.members), directions), block_for(threads, kMaxThreads),
         on_chip ? job.memory.bytes() : 0, call.stream, call.params, work, job);
}

}  // namespace

template <class Weight>
void sweep_ahead(const FsaCall& call, const Workspace<Weight>& work, int64_t segments) {
  if (segments > 0) launch_sweep(call, work, {0, static_cast<int32_t>(segments), false, {}}, 1);
}
template void sweep_ahead(const FsaCall&, const Workspace<Wide>&, int64_t);
template void sweep_ahead(const FsaCall&, const Workspace<double>&, int64_t);

template <class Weight>
void sweep_segment(const FsaCall& call, const Workspace<Weight>& work, int64_t segment) {
  const auto first = static_cast<int32_t>(segment);
  launch_sweep(call, work, {first, first + 1, work.records_frames, {}}, work.directions);
}
template void sweep_segment(const FsaCall&, const Workspace<Wide>&, int64_t);
template void sweep_segment(const FsaCall&, const Workspace<double>&, int64_t);

}  // namespace nops::cuda
