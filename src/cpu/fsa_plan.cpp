#include "src/cpu/fsa_plan.h"

#include <array>
#include <numeric>
#include <utility>

#include "kernels/cpu/tape.h"
#include "src/arena.h"
#include "src/cpu/threads.h"

namespace nops::cpu {
namespace {

constexpr int64_t kCacheLineBytes = 64;
// A longer tape would leave the caches, and reading it back from memory is slower than recomputing.
constexpr int64_t kPreferredTapeBytes = 4 << 20;
// A shared automaton runs with the batch in the lanes from so many sequences up.
constexpr int32_t kFewestLanes = 4;

// Bounds for one automaton. For CTC, `states` counts positions in the target.
struct Extents {
  int64_t states;
  int64_t edges;
  int64_t slots;
  int64_t nodes;
};

Extents extents_of(const FsaParams& p) {
  if (p.operation == FsaOperation::kCtcLoss) {
    return {p.max_target_len + 1, 0, std::min(p.labels, p.max_target_len + 1), 0};
  }
  const int64_t states = std::max<int64_t>(p.bounds.states_each, 1);
  const int64_t edges = p.bounds.edges_each;
  const int64_t slots = std::min(p.bounds.labels, edges);
  return {states, edges, slots, std::min(edges, states * slots)};
}

// A job is one sequence, or `lanes` sequences of a shared automaton. A crew runs one at a time.
struct Plan {
  int32_t crews = 1;
  int32_t lanes = 1;
  int64_t tape_records = 0;
  int32_t crew_size = 1;
};

WideArray take_wide(Arena& arena, int64_t count, int64_t lanes = 1) {
  const int64_t floats = checked_product(round_up(count, kPad), lanes) + 2 * kPad;
  const WideArray array = {arena.take<float>(floats), arena.take<float>(floats)};
  return array.m == nullptr ? array : array + kPad;
}

void take_for_sums(Arena& arena, const FsaParams& p, int64_t lanes, FsaWorker& worker) {
  const Extents most = extents_of(p);
  const int64_t states = round_up(most.states, kPad);
  worker.slot_sums = take_wide(arena, most.slots, lanes);
  worker.slot_pairs = arena.take<float>(2, round_up(most.slots, kPad));
  worker.state_posteriors = take_wide(arena, states + most.nodes);
  worker.state_floats = arena.take<float>(states + most.nodes);
  if (p.operation == FsaOperation::kCtcLoss) {
    worker.returning[0].m = arena.take<float>(4, states);
    return;
  }
  worker.one_lane = take_wide(arena, most.slots);
  worker.out_weights = take_wide(arena, most.edges);
  worker.finals = take_wide(arena, states);
  worker.node_values = take_wide(arena, std::max(most.nodes, states), lanes);
  worker.plain_in_weights = arena.take<double>(round_up(most.edges, kPad));
  worker.plain_out_weights = arena.take<double>(round_up(most.edges, kPad));
  worker.plain_values = arena.take<double>(std::max(most.nodes, states), lanes);
  for (WideArray& row : worker.returning) row = take_wide(arena, states, lanes);
  worker.diagonal_weights = take_wide(arena, states + 2 * kPad, kMaxDiagonals);
  worker.irregular_targets = arena.take<int32_t>(states);
  worker.slot_share = arena.take<uint32_t>(most.nodes);
  if (p.d_weights.present) {
    worker.edge_counts = arena.take<float>(most.edges, lanes);
    worker.diagonal_counts = arena.take<float>(states, kMaxDiagonals);
  }
}

int64_t record_floats(const FsaParams& p, int64_t lanes) {
  const Extents most = extents_of(p);
  return record_shape(p.operation, most.states, most.slots, lanes).floats();
}

FsaWorker take_worker(Arena& arena, const FsaParams& p, const Plan& plan) {
  const Extents most = extents_of(p);
  const int64_t states = round_up(most.states, kPad);
  const int64_t slots = round_up(most.slots, kPad);
  const bool is_ctc = p.operation == FsaOperation::kCtcLoss;
  FsaWorker worker;
  worker.slot_label = arena.take<int32_t>(is_ctc ? states : slots);
  worker.slot_live = arena.take<float>(slots);
  worker.state_slot = arena.take<int32_t>(states);
  if (!is_ctc) {
    worker.in_weights = take_wide(arena, most.edges);
    worker.irregular = arena.take<int32_t>(states);
  }
  if (p.operation == FsaOperation::kViterbi) {
    worker.diagonal_costs = arena.take<double>(states, kMaxDiagonals);
  } else {
    take_for_sums(arena, p, plan.lanes, worker);
  }
  if (plan.crew_size > 1 && p.kind == ScoreKind::kLogits) {
    worker.frame_norms = arena.take<FrameNorm>(plan.lanes, p.frames);
  }
  worker.tape_floats = checked_product(plan.tape_records, record_floats(p, plan.lanes));
  worker.tape = arena.take<float>(worker.tape_floats);
  return worker;
}

struct Layout {
  int32_t* lengths;
  int32_t* longest_first;
  double* edge_totals;
  int64_t worker_bytes;
  char* workers;
};

Layout lay_out(Arena& arena, const FsaParams& p, const Plan& plan) {
  Arena one_worker(kCacheLineBytes);
  take_worker(one_worker, p, plan);
  const bool sums_counts = p.shares_automaton() && p.d_weights.present;
  return {arena.take<int32_t>(p.sequences), arena.take<int32_t>(p.sequences),
          arena.take<double>(plan.crews, sums_counts ? p.bounds.edges : 0), one_worker.used_bytes(),
          arena.take<char>(plan.crews, one_worker.used_bytes())};
}

int64_t scratch_bytes(const FsaParams& p, const Plan& plan) {
  Arena arena(kCacheLineBytes);
  lay_out(arena, p, plan);
  return arena.buffer_bytes();
}

bool may_use_lanes(const FsaParams& p) {
  return p.shares_automaton() && p.sequences >= kFewestLanes &&
         p.operation != FsaOperation::kViterbi;
}

int64_t fewest_records(const FsaParams& p) {
  return Tape::fewest_records(p.frames, p.sweeps_twice());
}

int64_t preferred_records(const FsaParams& p, int64_t lanes) {
  const int64_t cached = kPreferredTapeBytes / (4 * record_floats(p, lanes));
  return std::max(fewest_records(p), p.sweeps_twice() ? std::min(p.frames + 1, cached) : 0);
}

// How many of `threads` one job can keep busy: with a frame's many labels, or its many edges.
int32_t crew_size_for(const FsaParams& p, int32_t threads) {
  constexpr int64_t kFewestLabels = 128;  // with fewer, the sweeps take nearly all of the time
  constexpr int64_t kScoresPerThread = 1 << 15;
  if (p.operation == FsaOperation::kViterbi) return 1;
  const int64_t by_labels = p.labels < kFewestLabels ? 1 : p.frames * p.labels / kScoresPerThread;
  const int64_t by_edges = extents_of(p).edges / kEdgesPerThread;
  return static_cast<int32_t>(std::clamp<int64_t>(std::max(by_labels, by_edges), 1, threads));
}

// The widest lanes that leave every thread a job. `simd_lanes` is 1 to keep sequences apart.
Plan preferred_plan(const FsaParams& p, int32_t simd_lanes, int32_t threads) {
  // In edges and labels, times frames.
  constexpr double kWorkPerThread = 1 << 13;
  const Extents most = extents_of(p);
  const double work = static_cast<double>(p.frames * p.sequences) *
                      static_cast<double>(most.edges + most.states + p.labels + 64);
  Plan plan;
  plan.crews = threads_for(work, kWorkPerThread, threads);
  plan.lanes = may_use_lanes(p) ? simd_lanes : 1;
  while (plan.lanes > kFewestLanes && 2 * p.sequences <= int64_t{plan.lanes} * plan.crews) {
    plan.lanes /= 2;
  }
  plan.crews =
      static_cast<int32_t>(std::clamp<int64_t>(ceil_div(p.sequences, plan.lanes), 1, plan.crews));
  plan.tape_records = preferred_records(p, plan.lanes);
  plan.crew_size = crew_size_for(p, threads / plan.crews);
  return plan;
}

// Gives up tape first, which costs at most one more sweep; then lanes; then crews.
Plan plan_within(const FsaParams& p, Plan plan, int32_t threads, int64_t bytes) {
  if (scratch_bytes(p, plan) <= bytes) return plan;
  plan.tape_records = fewest_records(p);
  plan.crew_size = 1;
  while (plan.lanes > kFewestLanes && scratch_bytes(p, plan) > bytes) plan.lanes /= 2;
  while (plan.crews > 1 && scratch_bytes(p, plan) > bytes) --plan.crews;
  plan.crew_size = crew_size_for(p, threads / plan.crews);
  if (scratch_bytes(p, plan) > bytes) plan.crew_size = 1;
  const int64_t spare = (bytes - scratch_bytes(p, plan)) / plan.crews;
  plan.tape_records = std::min(plan.tape_records + spare / (4 * record_floats(p, plan.lanes)),
                               preferred_records(p, plan.lanes));
  return plan;
}

void order_sequences(const FsaParams& p, const Layout& layout) {
  int32_t* lengths = layout.lengths;
  for (int64_t b = 0; b < p.sequences; ++b) {
    lengths[b] = p.lengths.present ? p.lengths[b] : static_cast<int32_t>(p.frames);
    while (p.leading_ones.present && lengths[b] > 0 && p.leading_ones(lengths[b] - 1, b) == 0) {
      --lengths[b];
    }
  }
  std::iota(layout.longest_first, layout.longest_first + p.sequences, 0);
  std::sort(layout.longest_first, layout.longest_first + p.sequences, [&](int32_t a, int32_t b) {
    return std::pair(lengths[b], a) < std::pair(lengths[a], b);
  });
}

}  // namespace

ScratchSizes fsa_scratch_sizes(const FsaParams& params, const KernelTable& kernels,
                               int32_t threads) {
  const Plan least = {1, may_use_lanes(params) ? kFewestLanes : 1, fewest_records(params)};
  const int64_t minimum = scratch_bytes(params, least);
  const int64_t preferred = scratch_bytes(params, preferred_plan(params, kernels.lanes, threads));
  return {minimum, std::max(minimum, preferred)};
}

void run_fsa(const FsaParams& params, Buffer scratch, const KernelTable& kernels, int32_t threads) {
  // Sequences that add nothing, and edges that pad the bounds, are left at this.
  for (int64_t e = 0; e < params.bounds.edges && params.d_weights.present; ++e) {
    params.d_weights[e] = 0;
  }
  // A banded automaton is faster with its states in the lanes, shared or not.
  const bool is_banded = may_use_lanes(params) && fsa_records(params.fsa.data)->diagonals > 0;
  const Plan plan =
      plan_within(params, preferred_plan(params, is_banded ? 1 : kernels.lanes, threads), threads,
                  scratch.bytes);
  Arena arena(kCacheLineBytes, scratch.data);
  const Layout layout = lay_out(arena, params, plan);
  order_sequences(params, layout);

  std::atomic<int64_t> next_job = 0;
  const FsaWork work = {layout.lengths, layout.longest_first, plan.lanes, &next_job,
                        layout.edge_totals};
  std::array<Crew::Task, kMaxSubteams> tasks;
  run_team(plan.crews * plan.crew_size, [&](const Team& team) {
    const Crew crew(team, plan.crews, tasks.data());
    const int64_t index = std::min(crew.index, crew.count - 1);
    Arena own(kCacheLineBytes, layout.workers + index * layout.worker_bytes);
    FsaWorker worker = take_worker(own, params, plan);
    worker.crew = crew;
    if (params.shares_automaton() && params.d_weights.present) {
      worker.edge_totals = layout.edge_totals + index * params.bounds.edges;
    }
    const bool is_viterbi = params.operation == FsaOperation::kViterbi;
    (is_viterbi ? kernels.viterbi : kernels.fsa_sum)(params, work, worker, team);
  });
}

}  // namespace nops::cpu
