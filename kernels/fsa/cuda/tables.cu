// Builds the tables of workspace.h, a block for each automaton: from a prepared buffer and the
// call's weights, or from CTC targets.
#include "kernels/fsa/cuda/ctc_graph.h"
#include "kernels/fsa/cuda/row_sums.h"
#include "kernels/fsa/format.h"

namespace nops::cuda {
namespace {

constexpr int kBuildThreads = 512;

// No states, and one slot that no edge uses.
template <class Weight>
__device__ void refuse_graph(const Workspace<Weight>& work, int member) {
  if (thread_index() != 0) return;
  *work.graph[member] = {kBadIndex, 0, 0, 1, 0, {0, 0, 0}, false};
  work.labels[member][0] = -1;
}

__device__ bool matches_stamp_and_bounds(const FsaParams& params) {
  const FsaHeader& header = fsa_header(params.fsa.data);
  const FsaBounds& bounds = params.bounds;
  return header.magic == kFsaMagic && header.used_bytes <= params.fsa.bytes &&
         header.sequences == bounds.sequences && header.edges <= bounds.edges &&
         header.labels <= bounds.labels && header.states_each <= bounds.states_each &&
         header.edges_each <= bounds.edges_each;
}

__device__ float cost_of_edge(const FsaParams& params, int32_t edge) {
  return params.weights.present ? params.weights[edge] : fsa_weights(params.fsa.data)[edge];
}

// Whether the graph is to be summed by state, and if so each state's slot. In a reversed graph a
// node is a target and a slot. The choice follows from the automaton alone.
__device__ __forceinline__ bool find_state_slots(const FsaView& fsa, int32_t* state_slots) {
  if (fsa.reversed == 0 || fsa.edges <= kMostRegisterEdges || fsa.edges / 4 < fsa.states)
    return false;
  bool mixed = false;
  for (int state = thread_index(); state < fsa.states; state += thread_count()) {
    const int nodes = fsa.node_begin[state + 1] - fsa.node_begin[state];
    state_slots[state] = nodes == 0 ? 0 : fsa.node_slot[fsa.node_begin[state]];
    mixed |= nodes > 1;
  }
  return __syncthreads_or(mixed) == 0;
}

// The rows by source and by slot. The buffer lists edges by node, in a graph that may be reversed.
__device__ __forceinline__ void build_backward_tables(const FsaParams& params,
                                                      const Workspace<Wide>& work, int member,
                                                      const FsaView& fsa, Graph& graph) {
  char* cells = shared_memory();
  Entry<Wide>* by_source = work.entries_of(member, kBySource);
  Entry<Wide>* by_slot = work.entries_of(member, kBySlot);
  const bool reversed = fsa.reversed != 0;

  int32_t* node_first = work.indices[member];
  block_scan(
      fsa.nodes,
      [&](int i) { return fsa.out_begin[fsa.slot_node[i] + 1] - fsa.out_begin[fsa.slot_node[i]]; },
      [&](int i, int before) { node_first[fsa.slot_node[i]] = before; }, cells);

  for (int i = thread_index(); i < fsa.edges; i += thread_count()) {
    const int node = row_holding(fsa.out_begin, fsa.nodes, i);
    const int32_t near = fsa.node_state[node];
    const int32_t far = fsa.out_target[i];
    const auto weight = weight_of<Wide>(cost_of_edge(params, fsa.out_edge[i]));
    if (!graph.by_state) {
      by_slot[node_first[node] + i - fsa.out_begin[node]] = {reversed ? far : near,
                                                             reversed ? near : far, weight};
    } else if (i < fsa.nodes) {
      const int32_t state = fsa.node_state[fsa.slot_node[i]];
      by_slot[i] = {state, state, certain<Wide>()};
    }
    if (reversed) {
      by_source[i] = {fsa.node_state[fsa.in_node[i]], fsa.node_slot[fsa.in_node[i]],
                      weight_of<Wide>(cost_of_edge(params, fsa.in_edge[i]))};
    } else {
      by_source[i] = {far, fsa.node_slot[node], weight};
    }
  }

  graph.lanes[kBySource] = assign_lanes(
      fsa.states,
      [&](int state) {
        return reversed ? fsa.in_begin[state] : fsa.out_begin[fsa.node_begin[state]];
      },
      work.lanes_of(member, kBySource), cells);
  graph.lanes[kBySlot] = assign_lanes(
      fsa.slots,
      [&](int slot) {
        if (graph.by_state) return fsa.slot_begin[slot];
        return slot < fsa.slots ? node_first[fsa.slot_node[fsa.slot_begin[slot]]] : fsa.edges;
      },
      work.lanes_of(member, kBySlot), cells);
}

template <class Weight>
__global__ void __launch_bounds__(kBuildThreads)
    tables_kernel(const FsaParams params, const Workspace<Weight> work) {
  const auto member = static_cast<int>(blockIdx.x);
  if (!matches_stamp_and_bounds(params)) return refuse_graph(work, member);
  const FsaView fsa(params.fsa.data, work.first_sequence + member);
  Graph graph{kOk, fsa.states, fsa.edges, max(fsa.slots, 1), fsa.start, {0, 0, 0}, false};

  int32_t* labels = work.labels[member];
  for (int slot = thread_index(); slot < graph.slots; slot += thread_count()) labels[slot] = -1;
  __syncthreads();

  bool bad = false;
  for (int state = thread_index(); state < fsa.states; state += thread_count()) {
    work.finals[member][state] = weight_of<Weight>(fsa.final_cost(state));
    bad |= is_bad_cost(fsa.final_cost(state));
  }
  for (int i = thread_index(); i < fsa.edges; i += thread_count()) {
    const float cost = cost_of_edge(params, fsa.arrival_edge[i]);
    const int32_t slot = fsa.arrival_slot[i];
    work.entries_of(member, kByTarget)[i] = {fsa.arrival_source[i], slot, weight_of<Weight>(cost)};
    if (cost <= kLargestCost) atomicMax(&labels[slot], fsa.labels[slot]);
    bad |= is_bad_cost(cost);
  }
  if (__syncthreads_or(bad) != 0) graph.status = kNotFinite;

  graph.lanes[kByTarget] = assign_lanes(
      fsa.states, [&](int state) { return fsa.arrival_begin[state]; },
      work.lanes_of(member, kByTarget), shared_memory());
  if constexpr (!kIsViterbi<Weight>) {
    graph.by_state = find_state_slots(fsa, work.state_slots[member]);
    if (work.directions == 2) build_backward_tables(params, work, member, fsa, graph);
  }
  if (thread_index() == 0) *work.graph[member] = graph;
}

__global__ void __launch_bounds__(kBuildThreads)
    ctc_tables_kernel(const FsaParams params, const Workspace<Wide> work) {
  const auto member = static_cast<int>(blockIdx.x);
  const int64_t sequence = work.first_sequence + member;
  const auto targets = [&](int i) { return params.targets(sequence, i); };
  const int length = params.target_lens.present ? params.target_lens[sequence]
                                                : static_cast<int>(params.max_target_len);
  if (length < 0 || length > params.max_target_len) return refuse_graph(work, member);
  bool bad = false;
  for (int i = thread_index(); i < length; i += thread_count()) {
    bad |= targets(i) < 0 || targets(i) >= params.labels || targets(i) == params.blank;
  }
  if (__syncthreads_or(bad) != 0) return refuse_graph(work, member);

  // Sorts the positions by label. Counting takes L^2 comparisons, and a path needs L frames.
  int32_t* sorted = work.indices[member];
  int32_t* slot_of_target = slots_of_targets(work, member, length);
  int32_t* slot_begin = slot_of_target + length;
  for (int i = thread_index(); i < length; i += thread_count()) {
    const int32_t label = targets(i);
    int rank = 0;
    for (int j = 0; j < length; ++j) rank += targets(j) < label + (j < i ? 1 : 0) ? 1 : 0;
    sorted[rank] = i;
  }
  __syncthreads();

  // The blank's row by slot has two entries a state, and the other rows three.
  const int blank_entries = 2 * (length + 1);
  int32_t* labels = work.labels[member];
  const auto opens_slot = [&](int rank) {
    return rank == 0 || targets(sorted[rank]) != targets(sorted[rank - 1]) ? 1 : 0;
  };
  const auto number_slot = [&](int rank, int opened_before) {
    const int slot = opened_before + opens_slot(rank);
    slot_of_target[sorted[rank]] = slot;
    if (slot == opened_before) return;
    labels[slot] = targets(sorted[rank]);
    slot_begin[slot] = blank_entries + 3 * rank;
  };
  const int slots = 1 + block_scan(length, opens_slot, number_slot, shared_memory());
  if (thread_index() == 0) {
    labels[0] = params.blank;
    slot_begin[0] = 0;
    slot_begin[slots] = blank_entries + 3 * length;
  }

  const CtcGraph ctc{2 * length + 1, params.label_loop, slot_of_target};
  const bool goes_back = work.directions == 2;
  for (int state = thread_index(); state < ctc.states; state += thread_count()) {
    work.finals[member][state] = state + 2 >= ctc.states ? certain<Wide>() : impossible<Wide>();
    const bool is_blank = state % 2 == 0;
    // An odd state's thread fills in the rows by slot for the target of its own rank.
    const int entered = is_blank ? state : 2 * sorted[state / 2] + 1;
    const int in_slot = is_blank ? state : blank_entries + 3 * (state / 2);
    for (int k = 0; k < 3; ++k) {
      work.entries_of(member, kByTarget)[3 * state + k] = ctc.entry(kByTarget, state - k, state);
      if (!goes_back) continue;
      work.entries_of(member, kBySource)[3 * state + k] = ctc.entry(kBySource, state, state + k);
      if (is_blank && k == 2) continue;
      work.entries_of(member, kBySlot)[in_slot + k] = ctc.entry(kBySlot, entered - k, entered);
    }
  }

  Graph graph{kOk, ctc.states, 3 * ctc.states, slots, 0, {0, 0, 0}, false};
  const auto state_begin = [](int state) { return 3 * state; };
  graph.lanes[kByTarget] =
      assign_lanes(ctc.states, state_begin, work.lanes_of(member, kByTarget), shared_memory());
  if (goes_back) {
    graph.lanes[kBySource] =
        assign_lanes(ctc.states, state_begin, work.lanes_of(member, kBySource), shared_memory());
    graph.lanes[kBySlot] = assign_lanes(
        slots, [&](int slot) { return slot_begin[slot]; }, work.lanes_of(member, kBySlot),
        shared_memory());
  }
  if (thread_index() == 0) *work.graph[member] = graph;
}

unsigned build_block(const Extents& extents) {
  return block_for(std::max(extents.states, extents.edges / 2), kBuildThreads);
}

}  // namespace

template <class Weight>
void build_tables(const FsaCall& call, const Workspace<Weight>& work) {
  const auto automata = static_cast<unsigned>(call.params.shares_automaton() ? 1 : work.members);
  launch(tables_kernel<Weight>, automata, build_block(work.extents), kBlockCellBytes, call.stream,
         call.params, work);
}
template void build_tables(const FsaCall&, const Workspace<Wide>&);
template void build_tables(const FsaCall&, const Workspace<double>&);

void build_ctc_tables(const FsaCall& call, const Workspace<Wide>& work) {
  launch(ctc_tables_kernel, static_cast<unsigned>(work.members), build_block(work.extents),
         kBlockCellBytes, call.stream, call.params, work);
}

}  // namespace nops::cuda
