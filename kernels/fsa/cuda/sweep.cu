// The time loop over an automaton's tables. One block takes alpha forward, and a second takes beta
// backward at the same time:
//
//   next[row] = sum over the row's entries of weight * current[state] * p[t][slot]
//
// A frame costs one barrier. The two vectors and a tile of p are in shared memory where they fit,
// and in scratch where not. An automaton with no more lanes than threads keeps its edges in
// registers. A larger one reads its table on every frame, so if it is shared, a block serves
// two sequences with each read.
#include "kernels/fsa/cuda/row_sums.h"
#include "kernels/fsa/cuda/score_tile.h"

namespace nops::cuda {
namespace {

// Which code a launch holds.
enum class Kind {
  kSmall,  // no automaton is large
  kLarge,
  kPaired,   // a large shared automaton, and two sequences a block
  kSpilled,  // the vectors are in scratch
};
// As many as leave each thread enough registers.
NOPS_HOST_DEVICE constexpr int most_threads(Kind kind) {
  return kind == Kind::kSmall ? 896 : kind == Kind::kPaired ? 640 : 768;
}

template <class Weight, int kSequences>
class Sweep {
 public:
  // Each sequence has `memory`'s layout, one after the other from `base` on.
  __device__ __forceinline__ Sweep(const FsaParams& params, const Workspace<Weight>& work,
                                   const SweepMemory& memory, bool records, char* base)
      : params_(params),
        work_(work),
        memory_(memory),
        records_(records),
        states_(work.graph[member(0)]->states),
        stride_(kSequences == 1 ? 0 : static_cast<int>(memory.bytes() / sizeof(Weight))),
        base_(reinterpret_cast<Weight*>(base)) {}

  static __device__ __forceinline__ int member(int s) {
    return static_cast<int>(blockIdx.x) * kSequences + s;
  }
  static __device__ __forceinline__ int32_t table() { return static_cast<int32_t>(blockIdx.y); }
  static __device__ __forceinline__ bool backward() { return table() == kBySource; }

  // sum_frame(factors, use) calls use(sequence, state, sum) for every state. The sequences take
  // their steps together, each from its own first frame, until it has had its own number.
  template <bool kByState, class SumFrame>
  __device__ __forceinline__ void run(int segment, SumFrame sum_frame) {
    int frames[kSequences];
    int steps = 0;
    NOPS_UNROLL_4
    for (int s = 0; s < kSequences; ++s) {
      frames[s] = exists(s) ? work_.frames_in(segment, work_.sequence[member(s)]->length) : 0;
      steps = max(steps, frames[s]);
      if (exists(s)) begin(s, segment, frames[s]);
    }

    const int slots = work_.graph[member(0)]->slots;
    const int32_t* state_slots = work_.state_slots[member(0)];
    Weight* const tile = base_ + 2 * states_;
    for (int step = 0; step < steps;) {
      NOPS_UNROLL_4
      for (int s = 0; s < kSequences; ++s) {
        if (step >= frames[s]) continue;
        const int first = backward() ? frames[s] - 1 - step : step;
        load_score_tile(params_, work_, member(s), segment * work_.segment_frames + first,
                        backward() ? -1 : 1, min(frames[s] - step, memory_.tile_frames),
                        tile + s * stride_);
      }
      const int end = step + min(steps - step, memory_.tile_frames);
      NOPS_KEEP_LOOP
      for (const Weight* p = tile; step < end; ++step, p += slots) {
        if (kByState && backward()) {
          NOPS_UNROLL_4
          for (int s = 0; s < kSequences; ++s) {
            if (step < frames[s]) weigh(vector(s, step), p + s * stride_, state_slots);
          }
          __syncthreads();
        }
        const Factors<Weight, kSequences, !kByState> factors{vector(0, step), p, stride_};
        sum_frame(factors, [&](int s, int state, const Sum<Weight>& sum) {
          if (step >= frames[s]) return;
          Weight weight = sum.weight();
          if (kByState && !backward()) weight = times(weight, p[s * stride_ + state_slots[state]]);
          vector(s, step + 1)[state] = weight;
          if (!records_) return;
          if constexpr (kIsViterbi<Weight>) {
            record(s, frames[s], step + 1)[state] = sum.position;
          } else {
            record(s, frames[s], step + 1)[state] = weight;
          }
        });
        __syncthreads();
      }
    }

    NOPS_UNROLL_4
    for (int s = 0; s < kSequences; ++s) {
      if (exists(s)) finish(s, segment, frames[s]);
    }
  }

 private:
  [[nodiscard]] __device__ __forceinline__ bool exists(int s) const {
    return s == 0 || member(s) < work_.members;
  }
  // A sequence's vector, and its record, after so many steps.
  [[nodiscard]] __device__ __forceinline__ Weight* vector(int s, int steps) const {
    return base_ + s * stride_ + (steps & 1) * states_;
  }
  [[nodiscard]] __device__ __forceinline__ Record<Weight>* record(int s, int frames,
                                                                  int steps) const {
    return work_.record(member(s), table(), backward() ? frames - steps : steps);
  }

  __device__ __forceinline__ void begin(int s, int segment, int frames) {
    const Weight* from =
        backward() ? work_.latest_beta(member(s)) : work_.checkpoint(member(s), segment);
    for (int state = thread_index(); state < states_; state += thread_count()) {
      vector(s, 0)[state] = from[state];
      if constexpr (!kIsViterbi<Weight>) {
        if (records_) record(s, frames, 0)[state] = from[state];
      }
    }
  }

  // Each thread stores the states that it loads in `begin`, so this needs no barrier after it.
  __device__ __forceinline__ void finish(int s, int segment, int frames) {
    Weight* to =
        backward() ? work_.latest_beta(member(s)) : work_.checkpoint(member(s), segment + 1);
    for (int state = thread_index(); state < states_; state += thread_count()) {
      to[state] = vector(s, frames)[state];
    }
  }

  __device__ __forceinline__ void weigh(Weight* beta, const Weight* p, const int32_t* state_slots) {
    for (int state = thread_index(); state < states_; state += thread_count()) {
      beta[state] = times(beta[state], p[state_slots[state]]);
    }
  }

  const FsaParams& params_;
  const Workspace<Weight>& work_;
  const SweepMemory& memory_;
  bool records_;
  int states_;
  int stride_;
  Weight* base_;
};

template <class Weight, Kind kKind>
__global__ void __launch_bounds__(most_threads(kKind))
    sweep_kernel(const FsaParams params, const Workspace<Weight> work, const Segments segments,
                 const SweepMemory memory) {
  using Block = Sweep<Weight, kKind == Kind::kPaired ? 2 : 1>;
  const int member = Block::member(0);
  const int32_t table = Block::table();
  Block sweep(
      params, work, memory, segments.records,
      kKind != Kind::kSpilled ? shared_memory() : work.spilled[member] + table * memory.bytes());
  const Entry<Weight>* entries = work.entries_of(member, table);
  const Lane* lanes = work.lanes_of(member, table);
  const int lane_count = work.graph[member]->lanes[table];
  const auto from_table = [&](const auto& factors, auto use) {
    sum_rows(entries, lanes, lane_count, factors, use);
  };

  if (!kIsViterbi<Weight> && kKind != Kind::kSmall && work.graph[member]->by_state) {
    for (int segment = segments.first; segment < segments.end; ++segment) {
      sweep.template run<!kIsViterbi<Weight>>(segment, from_table);
    }
  } else if (kKind == Kind::kSmall && lane_count <= thread_count()) {
    const bool has_lane = thread_index() < lane_count;
    const LoadedLane<Weight> own(entries, has_lane ? lanes[thread_index()] : Lane{-1, 0, 0, 1});
    for (int segment = segments.first; segment < segments.end; ++segment) {
      sweep.template run<false>(segment, [&](const auto& factors, auto use) {
        if (has_lane) own.sum_row(factors, use);
      });
    }
  } else {
    for (int segment = segments.first; segment < segments.end; ++segment) {
      sweep.template run<false>(segment, from_table);
    }
  }
}

}  // namespace

template <class Weight>
int sweep_tables(const FsaCall& call, const Workspace<Weight>& work, Segments segments) {
  const Extents& extents = work.extents;
  const int directions = segments.records ? work.directions : 1;
  SweepMemory memory{extents, tile_frames_for(kTileScores, extents.slots, work.segment_frames)};
  Kind kind = extents.edges > kMostRegisterEdges ? Kind::kLarge : Kind::kSmall;
  auto kernel = kind == Kind::kLarge ? sweep_kernel<Weight, Kind::kLarge>
                                     : sweep_kernel<Weight, Kind::kSmall>;
  int sequences = 1;
  if (memory.bytes() > call.device.shared_bytes_per_block) {
    memory = spilled_sweep_memory(extents);
    kind = Kind::kSpilled;
    kernel = sweep_kernel<Weight, Kind::kSpilled>;
    sequences = 0;
  } else if (kind == Kind::kLarge && call.params.shares_automaton() &&
             2 * memory.bytes() <= call.device.shared_bytes_per_block &&
             // While a multiprocessor is idle, a block of its own serves a sequence sooner.
             work.members * directions > call.device.multiprocessors) {
    kind = Kind::kPaired;
    kernel = sweep_kernel<Weight, Kind::kPaired>;
    sequences = 2;
  }
  const int64_t threads =
      std::max({extents.states, extents.edges / 4, memory.tile_frames * extents.slots / 8});
  const auto blocks = static_cast<unsigned>(ceil_div(work.members, std::max(sequences, 1)));
  launch(kernel, dim3(blocks, directions), block_for(threads, most_threads(kind)),
         sequences * memory.bytes(), call.stream, call.params, work, segments, memory);
  return sequences;
}
template int sweep_tables(const FsaCall&, const Workspace<Wide>&, Segments);
template int sweep_tables(const FsaCall&, const Workspace<double>&, Segments);

}  // namespace nops::cuda
