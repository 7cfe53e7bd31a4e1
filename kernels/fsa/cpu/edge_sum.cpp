// Chooses the kernel that sums over an edge list's paths, and deals a shared automaton's batch out.
//
// Whether PlainGraph is tried depends on the call's arguments, and whether its result stands on one
// sequence's scores. So neither the threads nor the lanes change any bits.
#include "kernels/fsa/cpu/band_graph.h"
#include "kernels/fsa/cpu/plain_graph.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {
namespace {

using Sequences = std::span<const int32_t>;

// With fewer, PlainGraph does not repay the building of its blocks.
constexpr int64_t kFewestPlainFrames = 12;

// Calls body(graph) with the narrowest Graph that has so many lanes.
template <template <class> class Graph, int64_t Lanes = kLanes, class Body, class... More>
void with_graph(const FsaParams& p, const FsaWorker& worker, int64_t lanes, const Body& body,
                More... more) {
  if constexpr (Lanes > kFewestLanes) {
    if (lanes <= Lanes / 2) return with_graph<Graph, Lanes / 2>(p, worker, lanes, body, more...);
  }
  Graph<hn::CappedTag<float, Lanes>> graph(p, worker, FsaView(p.fsa.data, 0), more...);
  body(graph);
}

// The jobs are dealt out in a fixed order, back and forth, so that d_weights does not depend on
// timing.
void run_own_jobs(const FsaParams& p, const FsaWork& work, const FsaWorker& worker,
                  EdgeGraph& graph) {
  const Group& group = worker.group;
  for (int64_t first = 0; first < p.sequences; first += graph.lanes()) {
    const int64_t turn = first / graph.lanes() % (int64_t{2} * group.count);
    if (turn != group.index && turn != 2 * group.count - 1 - group.index) continue;
    const int64_t count = std::min(graph.lanes(), p.sequences - first);
    sweep(p, work, worker, graph, Sequences(work.longest_first + first, count));

    int32_t in_doubt[kLanes];
    int64_t doubts = 0;
    for (int64_t lane = 0; lane < count; ++lane) {
      if (graph.is_in_doubt(lane)) in_doubt[doubts++] = work.longest_first[first + lane];
    }
    if (doubts == 0) continue;
    const auto sum_again = [&](EdgeGraph& exact) {
      sweep(p, work, worker, exact, Sequences(in_doubt, doubts));
    };
    with_graph<SparseGraph>(p, worker, doubts, sum_again, worker.plain.graph.leaders);
  }
}

// Says whether PlainGraph suits the call. If not, nothing is summed.
bool run_in_plain_doubles(const FsaParams& p, const FsaWork& work, const FsaWorker& worker) {
  bool suits =
      is_dense(*fsa_records(p.fsa.data)) && p.sweeps_twice() && p.frames >= kFewestPlainFrames;
  if (!suits) return false;
  with_graph<PlainGraph>(p, worker, work.lanes, [&](auto& graph) {
    suits = graph.saves_work();
    if (suits) run_own_jobs(p, work, worker, graph);
  });
  return suits;
}

}  // namespace

void sum_own_automaton(const FsaParams& p, const FsaWork& work, const FsaWorker& worker,
                       int32_t sequence) {
  const FsaView automaton(p.fsa.data, sequence);
  if (automaton.diagonals > 0) {
    BandGraph graph(p, worker, automaton);
    return sweep(p, work, worker, graph, Sequences(&sequence, 1));
  }
  SparseGraph<OneFloat> graph(p, worker, automaton);
  sweep(p, work, worker, graph, Sequences(&sequence, 1));
}

void sum_shared_automaton(const FsaParams& p, const FsaWork& work, const FsaWorker& worker) {
  const FsaView automaton(p.fsa.data, 0);
  const auto run = [&](EdgeGraph& graph) { run_own_jobs(p, work, worker, graph); };
  if (automaton.diagonals > 0) {
    BandGraph graph(p, worker, automaton);
    run(graph);
  } else if (!may_use_lanes(p)) {
    SparseGraph<OneFloat> graph(p, worker, automaton);
    run(graph);
  } else if (!run_in_plain_doubles(p, work, worker)) {
    with_graph<SparseGraph>(p, worker, work.lanes, run);
  }
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
