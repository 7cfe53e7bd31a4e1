#include "src/fsa/cpu/plan.h"

#include <array>
#include <numeric>
#include <utility>

#include "kernels/fsa/cpu/tape.h"
#include "src/core/cpu/threads.h"
#include "src/fsa/cpu/scratch.h"

namespace nops::cpu {
namespace {

constexpr int64_t kCacheLineBytes = 64;

struct Layout {
  int32_t* lengths;
  int32_t* longest_first;
  double* edge_totals;
  int64_t worker_bytes;
  char* workers;
};

Layout lay_out(Arena& arena, const FsaParams& p, const FsaPlan& plan) {
  Arena one_worker(kCacheLineBytes);
  take_worker(one_worker, p, plan);
  const bool sums_counts = p.shares_automaton() && p.d_weights.present;
  return {arena.take<int32_t>(p.sequences), arena.take<int32_t>(p.sequences),
          arena.take<double>(plan.groups, sums_counts ? p.bounds.edges : 0),
          one_worker.used_bytes(), arena.take<char>(plan.groups, one_worker.used_bytes())};
}

int64_t scratch_bytes(const FsaParams& p, const FsaPlan& plan) {
  Arena arena(kCacheLineBytes);
  lay_out(arena, p, plan);
  return arena.buffer_bytes();
}

int64_t fewest_records(const FsaParams& p) {
  return Tape::fewest_records(p.frames, p.sweeps_twice());
}

int64_t preferred_records(const FsaParams& p, int64_t lanes) {
  return Tape::preferred_records(p.frames, p.sweeps_twice(), record_floats(p, lanes));
}

// How many of `threads` one job can keep busy: with a frame's many labels, or its many edges.
int32_t group_size_for(const FsaParams& p, int32_t threads) {
  constexpr int64_t kFewestLabels = 128;  // with fewer, the sweeps take nearly all of the time
  constexpr int64_t kScoresPerThread = 1 << 15;
  if (p.semiring == Semiring::kBest) return 1;
  const int64_t by_labels = p.labels < kFewestLabels ? 1 : p.frames * p.labels / kScoresPerThread;
  const int64_t by_edges = extents_of(p).edges / kEdgesPerThread;
  return static_cast<int32_t>(std::clamp<int64_t>(std::max(by_labels, by_edges), 1, threads));
}

// The widest lanes that leave every thread a job. `simd_lanes` is 1 to keep sequences apart.
FsaPlan preferred_plan(const FsaParams& p, int32_t simd_lanes, int32_t threads) {
  // In edges and labels, times frames.
  constexpr double kWorkPerThread = 1 << 13;
  const Extents most = extents_of(p);
  const double work = static_cast<double>(p.frames * p.sequences) *
                      static_cast<double>(most.edges + most.states + p.labels + 64);
  FsaPlan plan;
  plan.groups = threads_for(work, kWorkPerThread, threads);
  plan.lanes = may_use_lanes(p) ? simd_lanes : 1;
  while (plan.lanes > kFewestLanes && 2 * p.sequences <= int64_t{plan.lanes} * plan.groups) {
    plan.lanes /= 2;
  }
  plan.groups =
      static_cast<int32_t>(std::clamp<int64_t>(ceil_div(p.sequences, plan.lanes), 1, plan.groups));
  plan.tape_records = preferred_records(p, plan.lanes);
  plan.group_size = group_size_for(p, threads / plan.groups);
  return plan;
}

// Gives up tape first, which costs at most one more sweep; then lanes; then groups.
FsaPlan plan_within(const FsaParams& p, FsaPlan plan, int32_t threads, int64_t bytes) {
  if (scratch_bytes(p, plan) <= bytes) return plan;
  plan.tape_records = fewest_records(p);
  plan.group_size = 1;
  while (plan.lanes > kFewestLanes && scratch_bytes(p, plan) > bytes) plan.lanes /= 2;
  while (plan.groups > 1 && scratch_bytes(p, plan) > bytes) --plan.groups;
  plan.group_size = group_size_for(p, threads / plan.groups);
  if (scratch_bytes(p, plan) > bytes) plan.group_size = 1;
  const int64_t spare = (bytes - scratch_bytes(p, plan)) / plan.groups;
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

// The kernels skip a sequence whose loss is NaN. Its gradient is NaN, and so is any sum with it.
void pass_nan_to_weights(const FsaParams& p) {
  for (int64_t b = 0; b < p.sequences; ++b) {
    if (!std::isnan(p.loss[b]) || (p.d_loss.present && p.d_loss[b] == 0)) continue;
    const FsaView automaton(p.fsa.data, p.shares_automaton() ? 0 : b);
    for (int64_t e = 0; e < automaton.edges; ++e) p.d_weights[automaton.out_edge[e]] = NAN;
  }
}

}  // namespace

ScratchSizes fsa_scratch_sizes(const FsaParams& params, const KernelTable& kernels,
                               int32_t threads) {
  const FsaPlan least = {1, may_use_lanes(params) ? kFewestLanes : 1, fewest_records(params)};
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
  const FsaPlan plan =
      plan_within(params, preferred_plan(params, is_banded ? 1 : kernels.lanes, threads), threads,
                  scratch.bytes);
  Arena arena(kCacheLineBytes, scratch.data);
  const Layout layout = lay_out(arena, params, plan);
  order_sequences(params, layout);

  std::atomic<int64_t> next_job = 0;
  const FsaWork work = {layout.lengths, layout.longest_first, plan.lanes, &next_job,
                        layout.edge_totals};
  std::array<Group::Task, kMaxGroups> tasks;
  run_team(plan.groups * plan.group_size, [&](const Team& team) {
    const Group group(team, plan.groups, tasks.data());
    const int64_t index = std::min(group.index, group.count - 1);
    Arena own(kCacheLineBytes, layout.workers + index * layout.worker_bytes);
    FsaWorker worker = take_worker(own, params, plan);
    worker.group = group;
    if (params.shares_automaton() && params.d_weights.present) {
      worker.edge_totals = layout.edge_totals + index * params.bounds.edges;
    }
    const bool is_best = params.semiring == Semiring::kBest;
    (is_best ? kernels.viterbi : kernels.fsa_sum)(params, work, worker, team);
  });
  if (params.d_weights.present) pass_nan_to_weights(params);
}

}  // namespace nops::cpu
