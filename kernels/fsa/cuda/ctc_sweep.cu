// The time loop of CTC, with the states in registers. A thread holds kPairs neighbouring pairs of a
// blank and the target after it, and gets one value a frame from the thread before, through shared
// memory. For a state s, and the up to three states r with an edge into it:
//
//   forward    alpha[t+1][s] = sum over r of p[t][s] alpha[t][r]
//   backward   beta[t][s]    = sum over r of p[t][r] beta[t+1][r], in the mirror image of the graph
//
// The terms and their order are those of the tables, so sweep.cu gives the same bits.
#include "kernels/fsa/cuda/ctc_graph.h"
#include "kernels/fsa/cuda/score_tile.h"

namespace nops::cuda {
namespace {

template <int kPairs, bool kBackward>
__device__ __forceinline__ void sweep(const FsaParams& params, const Workspace<Wide>& work,
                                      Segments segments, int tile_frames) {
  constexpr int kStates = 2 * kPairs;
  const auto member = static_cast<int>(blockIdx.x);
  const int states = work.graph[member]->states;
  const int slots = work.graph[member]->slots;
  const CtcGraph ctc{states, params.label_loop, slots_of_targets(work, member, states / 2)};
  // The thread's k-th state, if it exists.
  const auto exists = [&](int k) { return kStates * thread_index() + k < states; };
  const auto state = [&](int k) {
    return kBackward ? states - 1 - (kStates * thread_index() + k) : kStates * thread_index() + k;
  };

  Wide values[kStates];
  int target_slots[kPairs];
  unsigned skips = 0;  // bit j: pair j's target can be reached past the blank before it
  const Wide* from = kBackward ? work.latest_beta(member) : work.checkpoint(member, segments.first);
#pragma unroll
  for (int k = 0; k < kStates; ++k) {
    values[k] = exists(k) ? from[state(k)] : impossible<Wide>();
    if (k % 2 == 0) continue;
    target_slots[k / 2] = exists(k) ? ctc.slot_of(state(k)) : 0;
    const int source = kBackward ? state(k) : state(k) - 2;
    if (exists(k) && ctc.has_edge(source, source + 2)) skips |= 1U << (k / 2);
  }
  const auto store = [&](Wide* to) {
#pragma unroll
    for (int k = 0; k < kStates; ++k) {
      if (exists(k)) to[state(k)] = values[k];
    }
  };

  // Two rows of the threads' last values, taken in turn, so that a frame needs only one barrier.
  auto* const handed = reinterpret_cast<Wide*>(shared_memory());
  Wide* const tile = handed + 2 * thread_count();
  const auto step = [&](const Wide* p, int turn) {
    const auto weighed = [&](int k, Wide value) {
      return times(p[k % 2 == 0 ? 0 : target_slots[k / 2]], value);
    };
    if constexpr (kBackward) {
#pragma unroll
      for (int k = 0; k < kStates; ++k) values[k] = weighed(k, values[k]);
    }
    Wide* const own = handed + (turn & 1) * thread_count() + thread_index();
    *own = values[kStates - 1];
    __syncthreads();
    const Wide before = thread_index() > 0 ? own[-1] : impossible<Wide>();
    // Last to first, so that the values below are still the old ones.
#pragma unroll
    for (int k = kStates - 1; k >= 0; --k) {
      const auto term = [&](int back) {
        const Wide value = k >= back ? values[max(k - back, 0)] : before;
        return kBackward ? value : weighed(k, value);
      };
      if (k % 2 == 0) {
        const Wide terms[] = {term(0), term(1)};
        values[k] = Sum<Wide>::of(terms, 0, 0).weight();
      } else {
        const Wide terms[] = {params.label_loop ? term(0) : impossible<Wide>(), term(1),
                              (skips >> (k / 2) & 1) != 0 ? term(2) : impossible<Wide>()};
        values[k] = Sum<Wide>::of(terms, 0, 0).weight();
      }
    }
  };

  for (int segment = segments.first; segment < segments.end; ++segment) {
    const int frames = work.frames_in(segment, work.sequence[member]->length);
    const auto record = [&](int steps) {
      if (!segments.records) return;
      store(work.record(member, kBackward ? kBySource : kByTarget,
                        kBackward ? frames - steps : steps));
    };
    record(0);
    for (int done = 0; done < frames;) {
      const int count = min(frames - done, tile_frames);
      const int64_t first = segment * work.segment_frames + (kBackward ? frames - 1 - done : done);
      load_score_tile(params, work, member, first, kBackward ? -1 : 1, count, tile);
      NOPS_KEEP_LOOP
      for (const Wide* p = tile; p != tile + count * slots; p += slots) {
        step(p, done);
        record(++done);
      }
      __syncthreads();  // before the next tile replaces this one
    }
    store(kBackward ? work.latest_beta(member) : work.checkpoint(member, segment + 1));
  }
}

// Eight pairs need the registers of half a block.
NOPS_HOST_DEVICE constexpr int most_threads(int pairs) {
  return pairs == 8 ? kMaxThreads / 2 : kMaxThreads;
}

template <int kPairs>
__global__ void __launch_bounds__(most_threads(kPairs))
    ctc_sweep_kernel(const FsaParams params, const Workspace<Wide> work, const Segments segments,
                     const int tile_frames) {
  if (blockIdx.y == kBySource) return sweep<kPairs, true>(params, work, segments, tile_frames);
  sweep<kPairs, false>(params, work, segments, tile_frames);
}

}  // namespace

int sweep_ctc(const FsaCall& call, const Workspace<Wide>& work, Segments segments) {
  const int64_t all_pairs = call.params.max_target_len + 1;
  if (all_pairs > int64_t{4} * kMaxThreads) return 0;
  const int pairs = all_pairs <= kMaxThreads ? 1 : all_pairs <= int64_t{2} * kMaxThreads ? 2 : 8;
  const int64_t slots = work.extents.slots;
  const int32_t tile_frames = tile_frames_for(kTileScores, slots, work.segment_frames);
  const unsigned threads =
      block_for(std::max(ceil_div(all_pairs, pairs), tile_frames * slots / 8), most_threads(pairs));
  // The handed values take the place of the two state vectors.
  const int64_t bytes = SweepMemory{{threads, 1, slots}, tile_frames}.bytes();
  if (bytes > call.device.shared_bytes_per_block) return 0;
  launch(pairs == 1   ? ctc_sweep_kernel<1>
         : pairs == 2 ? ctc_sweep_kernel<2>
                      : ctc_sweep_kernel<8>,
         dim3(static_cast<unsigned>(work.members), segments.records ? work.directions : 1), threads,
         bytes, call.stream, call.params, work, segments, tile_frames);
  return pairs;
}

}  // namespace nops::cuda
