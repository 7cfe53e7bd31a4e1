// The buffer that nops_fsa_prepare writes, read on the host and on the device:
//
//   FsaHeader | FsaRecord per automaton | float weights[E], in the caller's order | arrays
//
// Within an automaton, states are numbered densely in the order of the caller's numbers, and so
// are its distinct labels ("slots"). Arrays named *_edge give indices into the caller's edge list.
// Dead edges are kept, since per-call weights may revive them.
//
// Sums over paths use the *oriented* graph: the automaton itself, or with `reversed` its mirror
// image, whose edges point backwards and whose frames are read last to first. A *node* is a
// distinct (source state, slot) pair of that graph, and the orientation is the one with fewer
// nodes. Scores and posteriors then cost one operation per node, not one per edge:
//
//   forward    v[node] = alpha[its state] p[its slot]
//              alpha'[s] = sum over in(s) of w v[in_node]
//   backward   u[node] = p[its slot] (sum over out(node) of w beta'[out_target])
//              beta[s] = sum of u over the nodes of s
//              posterior[slot] = sum over its nodes of alpha[their state] u[node] / total
//
// Here w is an edge's probability, p a label's in this frame, and a prime marks the next frame.
//
// Viterbi's tie rule needs the true direction, so `arrival` lists each state's incoming edges.
#pragma once

#include "kernels/core/views.h"

namespace nops {

inline constexpr uint64_t kFsaMagic = 0x3141534653504f4e;  // "NOPSFSA1"
inline constexpr int32_t kMaxDiagonals = 8;
inline constexpr int32_t kMaxDiagonalOffset = 16;

// The counts are the true ones, which a caller's padded bounds may exceed.
struct FsaHeader {
  uint64_t magic;
  int64_t used_bytes;
  int64_t sequences;
  int64_t edges;
  int64_t labels;
  int64_t states_each;
  int64_t edges_each;
  int64_t highest_label_edge;
};

struct FsaRecord {
  int64_t arrays_offset_bytes;
  int32_t states;  // at least 1
  int32_t edges;
  int32_t nodes;
  int32_t slots;
  int32_t start;
  int32_t reversed;
  // Non-zero where nearly every state has one node, whose edges lie on these few diagonals
  // (target - source in the oriented graph). See FsaView::is_regular.
  int32_t diagonals;
  int32_t reserved;
  int32_t diagonal_offsets[kMaxDiagonals];
};

// Word is const int32_t for readers. Each *_begin array has one more entry than it has rows.
template <class Word>
struct FsaArrays {
  Word* labels;          // [slots], ascending
  Word* final_bits;      // [states]: the bits of a float cost, +inf if not final
  Word* arrival_begin;   // by true target state, then by edge index
  Word* arrival_source;  // [edges]
  Word* arrival_slot;    // [edges]
  Word* arrival_edge;    // [edges]
  Word* node_begin;      // by state, then by slot
  Word* node_state;      // [nodes]
  Word* node_slot;       // [nodes]
  Word* out_begin;       // by node, then by target
  Word* out_target;      // [edges]
  Word* out_edge;        // [edges]
  Word* in_begin;        // by oriented target state, then by node
  Word* in_node;         // [edges]
  Word* in_edge;         // [edges]
  Word* slot_begin;      // by slot, then by node
  Word* slot_node;       // [nodes]
  Word* end;

  NOPS_HOST_DEVICE FsaArrays(Word* first, const FsaRecord& r)
      : labels(first),
        final_bits(labels + r.slots),
        arrival_begin(final_bits + r.states),
        arrival_source(arrival_begin + r.states + 1),
        arrival_slot(arrival_source + r.edges),
        arrival_edge(arrival_slot + r.edges),
        node_begin(arrival_edge + r.edges),
        node_state(node_begin + r.states + 1),
        node_slot(node_state + r.nodes),
        out_begin(node_slot + r.nodes),
        out_target(out_begin + r.nodes + 1),
        out_edge(out_target + r.edges),
        in_begin(out_edge + r.edges),
        in_node(in_begin + r.states + 1),
        in_edge(in_node + r.edges),
        slot_begin(in_edge + r.edges),
        slot_node(slot_begin + r.slots + 1),
        end(slot_node + r.nodes) {}

  // What the constructor lays out.
  static constexpr int64_t kWordsPerState = 4;
  static constexpr int64_t kWordsPerEdge = 7;
  static constexpr int64_t kWordsPerNode = 4;
  static constexpr int64_t kWordsPerSlot = 2;
  static constexpr int64_t kWordsPerAutomaton = 5;
};

NOPS_HOST_DEVICE inline const FsaHeader& fsa_header(const void* buffer) {
  return *static_cast<const FsaHeader*>(buffer);
}
NOPS_HOST_DEVICE inline const FsaRecord* fsa_records(const void* buffer) {
  return reinterpret_cast<const FsaRecord*>(&fsa_header(buffer) + 1);
}
NOPS_HOST_DEVICE inline const float* fsa_weights(const void* buffer) {
  return reinterpret_cast<const float*>(fsa_records(buffer) + fsa_header(buffer).sequences);
}

// One automaton of a prepared batch.
struct FsaView : FsaRecord, FsaArrays<const int32_t> {
  NOPS_HOST_DEVICE FsaView(const void* buffer, int64_t index)
      : FsaRecord(fsa_records(buffer)[index]),
        FsaArrays(reinterpret_cast<const int32_t*>(static_cast<const char*>(buffer) +
                                                   arrays_offset_bytes),
                  *this) {}

  NOPS_HOST_DEVICE float final_cost(int64_t state) const {
    return reinterpret_cast<const float*>(final_bits)[state];
  }

  // The index of a diagonal, or -1.
  NOPS_HOST_DEVICE int32_t diagonal_of(int32_t offset) const {
    for (int32_t k = 0; k < diagonals; ++k) {
      if (diagonal_offsets[k] == offset) return k;
    }
    return -1;
  }

  // Whether all edges out of an oriented state share a slot and lie on distinct diagonals.
  NOPS_HOST_DEVICE bool is_regular(int32_t state) const {
    if (node_begin[state + 1] - node_begin[state] > 1) return false;
    const int32_t first = out_begin[node_begin[state]];
    for (int32_t e = first; e < out_begin[node_begin[state + 1]]; ++e) {
      if (diagonal_of(out_target[e] - state) < 0) return false;
      if (e > first && out_target[e] == out_target[e - 1]) return false;
    }
    return true;
  }
};

}  // namespace nops
