// An oriented graph (kernels/fsa/format.h), rearranged so that its edges cost fewer loads.
//
// States are *twins* if they start alike and have the same edges coming in, weights included. Their
// alphas are then equal on every frame, so one merged state serves: it has the incoming edges of
// one twin and the nodes of all, and its beta is the sum of theirs. A topology that gives a phone a
// first state and a looping state, as in lattice-free MMI, makes twins of the two.
//
// A *block* is a few nodes that have most of their targets in common, as those with one history do
// in an n-gram graph. Its weights are a dense matrix, [targets][nodes], with 0 for a missing edge,
// so a target's value is loaded once for all the nodes. A node that suits no other stays alone.
// A node whose only edge is a loop is in no block: it is kept with its merged state.
#pragma once

#include "kernels/fsa/format.h"

namespace nops::cpu {

inline constexpr int32_t kMostBlockNodes = 4;

struct BlockNode {
  int32_t number;  // in the automaton
  int32_t state;   // merged
  int32_t slot;
};

// A merged state's loop. Where it has none, the weight is 0 and the number is -1.
struct Loop {
  int32_t number = -1;
  int32_t slot = 0;
  double weight = 0;
};

struct BlockSize {
  int32_t nodes;
  int32_t targets;
};

// Each block's nodes, targets and weights follow those of the block before.
struct BlockedGraph {
  int32_t states = 0;  // merged
  int32_t blocks = 0;
  bool saves_work = false;      // a third of it or more, against taking the edges one by one
  int32_t* state_of = nullptr;  // [S]: the merged state of each of the automaton's
  int32_t* leaders = nullptr;   // [S]: the lowest of each state's twins, itself included
  Loop* loops = nullptr;        // [S]
  BlockSize* sizes = nullptr;   // [nodes]
  BlockNode* nodes = nullptr;   // [nodes]
  int32_t* targets = nullptr;   // [E]: merged states
  double* weights = nullptr;    // [kMostBlockNodes E]
  int32_t* scratch = nullptr;   // [2 S + 2 nodes]
};

// Fills the arrays of `memory`. `costs` are the call's weights by the caller's edge, and `weights`
// their probabilities in the order of the automaton's out arrays.
BlockedGraph block_graph(const FsaView& fsa, Vector<const float> costs, const double* weights,
                         const BlockedGraph& memory);

}  // namespace nops::cpu
