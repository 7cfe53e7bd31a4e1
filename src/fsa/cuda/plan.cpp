#include "src/fsa/cuda/plan.h"

#include <algorithm>
#include <cmath>

#include "kernels/fsa/cuda/workspace.h"
#include "kernels/fsa/format.h"
#include "src/core/arena.h"
#include "src/core/error.h"

namespace nops::cuda {
namespace {

constexpr int64_t kAlignment = 128;
// More sequences than any GPU sweeps at once, and few enough for a grid's y.
constexpr int64_t kMaxMembers = 2048;
// A call that could use more prefers checkpoints, which cost one more sweep.
constexpr int64_t kAmpleBytes = int64_t{1} << 30;
// The kernels number states, edges and lanes with int32.
constexpr int64_t kMaxRows = int64_t{1} << 30;

Extents extents_of(const FsaParams& params) {
  const FsaBounds& bounds = params.bounds;
  Extents extents{bounds.states_each, bounds.edges_each,
                  std::min(bounds.labels, bounds.edges_each)};
  if (params.form == GraphForm::kCtc) {
    const int64_t states = 2 * params.max_target_len + 1;
    extents = {states, 3 * states, std::min(params.labels, params.max_target_len + 1)};
  }
  if (extents.states > kMaxRows || extents.edges > kMaxRows) {
    fail(NOPS_ERROR_TOO_LARGE, "an automaton has up to ", extents.states, " states and ",
         extents.edges, " edges, but the limit on CUDA is ", kMaxRows, " of each");
  }
  constexpr int64_t kOne = 1;
  return {std::max(extents.states, kOne), std::max(extents.edges, kOne),
          std::max(extents.slots, kOne)};
}

// The largest value in least..most that fits, given that `least` does and that no value does above
// one that does not.
template <class Fits>
int64_t largest_that_fits(int64_t least, int64_t most, const Fits& fits) {
  while (least < most) {
    const int64_t middle = most - (most - least) / 2;
    if (fits(middle)) {
      least = middle;
    } else {
      most = middle - 1;
    }
  }
  return least;
}

// The same number of parts, made as equal as they can be.
int64_t evened(int64_t part, int64_t whole) { return ceil_div(whole, ceil_div(whole, part)); }

// How many sequences are in flight, and into how many segments time is cut.
struct Plan {
  int64_t members;
  int64_t segments;
};

template <class Weight>
class Planner {
 public:
  explicit Planner(const FsaParams& params)
      : params_(params),
        extents_(extents_of(params)),
        frames_(std::max<int64_t>(params.frames, 1)),
        most_members_(std::min(params.sequences, kMaxMembers)) {
    if (!params.sweeps_twice()) return;
    // A checkpoint is as large as a frame of alpha or of beta, or as two of Viterbi's.
    const double best = std::sqrt(static_cast<double>(frames_) * (kIsViterbi<Weight> ? 0.5 : 2));
    const int64_t segments = std::clamp<int64_t>(std::llround(best), 1, frames_);
    if (bytes({1, segments}) < bytes({1, 1})) most_segments_ = segments;
  }

  [[nodiscard]] ScratchSizes sizes() const {
    if (params_.sequences == 0) return {};
    const int64_t spared = largest_that_fits(0, most_segments_ - 1, [&](int64_t fewer) {
      return bytes({most_members_, most_segments_ - fewer}) < kAmpleBytes;
    });
    return {bytes({1, most_segments_}), bytes({most_members_, most_segments_ - spared})};
  }

  // Sequences in flight come first, until they fill the device: a second wave doubles the time,
  // while checkpoints add one sweep however many they are.
  [[nodiscard]] Plan plan(const Device& device, int64_t scratch_bytes) const {
    const auto members_with = [&](int64_t segments) {
      if (bytes({1, segments}) > scratch_bytes) return int64_t{0};
      return largest_that_fits(1, most_members_, [&](int64_t n) {
        return bytes({n, segments}) <= scratch_bytes;
      });
    };
    const int64_t unsegmented = members_with(1);
    if (unsegmented >= std::min<int64_t>(most_members_, device.multiprocessors)) {
      return {evened(unsegmented, params_.sequences), 1};
    }
    const int64_t members = evened(members_with(most_segments_), params_.sequences);
    const int64_t spared = largest_that_fits(0, most_segments_ - 1, [&](int64_t fewer) {
      return bytes({members, most_segments_ - fewer}) <= scratch_bytes;
    });
    return {members, most_segments_ - spared};
  }

  Workspace<Weight> carve(Plan plan, Arena& arena) const {
    Workspace<Weight> work;
    work.extents = extents_;
    work.members = plan.members;
    work.segment_frames = ceil_div(frames_, plan.segments);
    work.segments = ceil_div(frames_, work.segment_frames);
    work.records_frames = params_.sweeps_twice();
    work.directions = work.records_frames && !kIsViterbi<Weight> ? 2 : 1;

    const auto each = [&]<class T>(Each<T>& array, auto... counts) {
      array = {arena.take<T>(plan.members, counts...), checked_product(counts...)};
    };
    const auto each_automaton = [&]<class T>(Each<T>& array, auto... counts) {
      if (!params_.shares_automaton()) return each(array, counts...);
      array = {arena.take<T>(counts...), 0};
    };
    const int64_t tables = work.directions == 2 ? 3 : 1;
    each_automaton(work.graph, 1);
    each_automaton(work.labels, extents_.slots);
    if (!kIsViterbi<Weight>) each_automaton(work.state_slots, extents_.states);
    each_automaton(work.finals, extents_.states);
    each_automaton(work.entries, tables, extents_.edges);
    each_automaton(work.lanes, tables, extents_.lanes());
    each_automaton(work.indices, extents_.edges);
    each(work.sequence, 1);
    each(work.checkpoints, work.segments + work.directions, extents_.states);
    each(work.spilled, work.directions, spilled_sweep_memory(extents_).bytes());
    if (work.records_frames) {
      each(work.records, work.directions, work.segment_frames + 1, extents_.states);
    }
    if (params_.kind == ScoreKind::kLogits && params_.d_scores.is_narrow())
      each(work.softmax, frames_);
    if (params_.d_weights.present) {
      each(work.slot_factors, work.segment_frames, extents_.slots);
      each(work.counts, extents_.edges);
      if (params_.shares_automaton()) each_automaton(work.shared_counts, extents_.edges);
    }
    return work;
  }

 private:
  [[nodiscard]] int64_t bytes(Plan plan) const {
    Arena arena(kAlignment);
    carve(plan, arena);
    return arena.buffer_bytes();
  }

  const FsaParams& params_;
  Extents extents_;
  int64_t frames_;
  int64_t most_members_;
  int64_t most_segments_ = 1;
};

// Only the size is known on the host. The kernels check what the buffer holds.
void check_prepared_size(const FsaParams& params) {
  const int64_t least =
      int64_t{sizeof(FsaHeader)} + params.bounds.sequences * int64_t{sizeof(FsaRecord)};
  if (params.fsa.bytes < least) {
    fail(NOPS_ERROR_BUFFER, "fsa.buffer is too small: it has ", params.fsa.bytes,
         " bytes, and its automata take more than ", least);
  }
}

void use_segment(const FsaCall& call, const Workspace<Wide>& work, int64_t segment) {
  add_posteriors(call, work, segment);
  if (!call.params.d_weights.present) return;
  count_edges(call, work, segment);
  if (segment == 0) write_weight_gradient(call, work);
}

void use_segment(const FsaCall& call, const Workspace<double>& work, int64_t segment) {
  trace_back(call, work, segment);
}

template <class Weight>
void sweep(const FsaCall& call, const Workspace<Weight>& work, Segments segments, Report& report) {
  if constexpr (!kIsViterbi<Weight>) {
    const int pairs = call.params.form == GraphForm::kCtc ? sweep_ctc(call, work, segments) : 0;
    if (pairs > 0) {
      return report.set("ctc wave=%d segments=%d targets_per_thread=%d", work.members,
                        work.segments, pairs);
    }
  }
  const int sequences = sweep_tables(call, work, segments);
  report.set("tables wave=%d segments=%d on_chip=%d sequences_per_block=%d", work.members,
             work.segments, sequences > 0, std::max(sequences, 1));
}

template <class Weight>
void run_wave(const FsaCall& call, const Workspace<Weight>& work, Report& report) {
  if (call.params.form == GraphForm::kCtc) {
    if constexpr (!kIsViterbi<Weight>) build_ctc_tables(call, work);
  } else if (work.first_sequence == 0 || !call.params.shares_automaton()) {
    build_tables(call, work);
  }
  open_sequences(call, work);

  const auto last = static_cast<int32_t>(work.segments - 1);
  if (last > 0) sweep(call, work, {0, last, false}, report);
  for (int32_t segment = last; segment >= 0; --segment) {
    sweep(call, work, {segment, segment + 1, work.records_frames}, report);
    if (segment == last) close_sequences(call, work);
    if (work.records_frames) use_segment(call, work, segment);
  }
}

template <class Weight>
void run_waves(const FsaCall& call, Buffer scratch, Report& report) {
  const Planner<Weight> planner(call.params);
  const Plan plan = planner.plan(call.device, std::min(scratch.bytes, planner.sizes().preferred));
  Arena arena(kAlignment, scratch.data);
  Workspace<Weight> work = planner.carve(plan, arena);
  for (; work.first_sequence < call.params.sequences; work.first_sequence += plan.members) {
    work.members = std::min(plan.members, call.params.sequences - work.first_sequence);
    run_wave(call, work, report);
  }
}

}  // namespace

ScratchSizes fsa_scratch_sizes(const FsaParams& params) {
  return params.semiring == Semiring::kBest ? Planner<double>(params).sizes()
                                            : Planner<Wide>(params).sizes();
}

void run_fsa(const Device& device, const FsaParams& params, Buffer scratch, cudaStream_t stream,
             Report& report) {
  if (params.form != GraphForm::kCtc) check_prepared_size(params);
  const FsaCall call{device, params, stream};
  if (params.d_weights.present) clear_weight_gradient(call);
  if (params.sequences == 0) return;
  if (params.semiring == Semiring::kBest) {
    run_waves<double>(call, scratch, report);
  } else {
    run_waves<Wide>(call, scratch, report);
  }
}

}  // namespace nops::cuda
