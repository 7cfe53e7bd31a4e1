// The automaton kernels, and the scratch arrays that they hand to each other.
//
// alpha[t] is the weight of reaching each state before frame t, beta[t] that of finishing from it,
// and p[t] the weight of each slot (a distinct label). Three sums run over the same edges:
//
//   by target   alpha[t+1][target] = sum of w alpha[t][source] p[t][slot]
//   by source   beta[t][source]    = sum of w beta[t+1][target] p[t][slot]
//   by slot     posterior[slot]    = p[t][slot] / total *
//                                    sum of w alpha[t][source] beta[t+1][target]
//
// So an automaton becomes three tables, and one routine (row_sums.h) sums the rows of any of them.
// Viterbi is the first sum with (min, +) in place of (+, *).
//
// In a large graph whose every state is entered by one label only, sums are taken *by state*: p is
// applied once a state, and posterior[slot] = sum over its states of alpha[t+1] beta[t+1] / total.
//
// A *wave* is the sequences that run at once, and a *member* one of them. Time is cut into
// *segments*: alpha is kept at the start of each, and alpha and beta are recorded for all frames of
// one segment at a time. No block waits for another. The order of every floating-point sum follows
// from the automaton and D alone, so results do not depend on the wave, the segments, the bounds or
// the GPU's size.
#pragma once

#include <type_traits>

#include "kernels/core/cuda/launch.h"
#include "kernels/fsa/params.h"

namespace nops::cuda {

// The kernels are templates over a weight's type: Wide for sums over paths, where it stands for
// mantissa * 2^exponent, and double for Viterbi, where it is a cost.
struct alignas(8) Wide {
  float mantissa;
  float exponent;  // a whole number
};

template <class Weight>
inline constexpr bool kIsViterbi = std::is_same_v<Weight, double>;

// What a frame leaves for each state: its weight, or the position of the best edge into it.
template <class Weight>
using Record = std::conditional_t<kIsViterbi<Weight>, int32_t, Weight>;

enum Table : int32_t { kByTarget = 0, kBySource = 1, kBySlot = 2 };

// An edge, in the row of one of its target, source and slot. It names the other two.
template <class Weight>
struct alignas(16) Entry {
  int32_t state;
  int32_t other;  // the slot; in rows by slot, the target
  Weight weight;
};

// One thread's share of a row: entries first, first + width, ... below end. The `width` lanes of a
// row are neighbours in a warp, and only the first of them names the row.
struct alignas(16) Lane {
  int32_t row;
  int32_t first;
  int32_t end;
  int32_t width;
};
// A row is split until no lane has more entries than this, or it has a whole warp.
inline constexpr int kEntriesPerLane = 8;

// With more edges than this, a graph is *large*: a block cannot keep them in registers.
inline constexpr int kMostRegisterEdges = 4096;

struct Graph {
  int32_t status;  // a SequenceStatus; with kBadIndex there are no states
  int32_t states;
  int32_t edges;
  int32_t slots;  // at least 1
  int32_t start;
  int32_t lanes[3];  // per table, in whole warps
  bool by_state;
};

struct Sequence {
  int32_t length;  // 0 with kBadIndex
  int32_t status;
  // For logits, p[t] is relative to the frame's largest used logit. This is the cost that leaves
  // out, in fixed point, which sums to the same bits in any order.
  unsigned long long offset_whole;
  unsigned long long offset_fraction;
  Wide total;
  int32_t path_state;  // Viterbi: how far the path has been traced back
};
inline constexpr double kOffsetUnitsPerWhole = 4294967296.0;

// A frame's d_loss times softmax is factor * exp(logit - largest).
struct Softmax {
  float largest;
  float factor;
};

// Upper bounds for any one automaton, each at least 1.
struct Extents {
  int64_t states = 1;
  int64_t edges = 1;
  int64_t slots = 1;
  // A split row has fewer than 2 / kEntriesPerLane lanes per entry.
  [[nodiscard]] NOPS_HOST_DEVICE int64_t lanes() const {
    return (states > slots ? states : slots) + edges / (kEntriesPerLane / 2) + kWarp;
  }
};

// A sweep keeps two state vectors, and the scores of a tile of frames.
struct SweepMemory {
  Extents extents;
  int32_t tile_frames = 1;
  [[nodiscard]] NOPS_HOST_DEVICE int64_t bytes() const {
    return round_up(16 * extents.states + tile_frames * (12 * extents.slots + 4), 16);
  }
};
inline constexpr int64_t kMaxTileFrames = 64;

// Where shared memory is too small: a tile about as large as a state vector.
inline SweepMemory spilled_sweep_memory(const Extents& extents) {
  const int64_t frames = std::clamp<int64_t>(extents.states / extents.slots, 1, kMaxTileFrames);
  return {extents, static_cast<int32_t>(frames)};
}

// An array for each member. The stride is 0 for the arrays of a shared automaton.
template <class T>
struct Each {
  T* data = nullptr;
  int64_t stride = 0;
  NOPS_HOST_DEVICE T* operator[](int64_t member) const { return data + member * stride; }
};

template <class Weight>
struct Workspace {
  Extents extents;
  int64_t first_sequence = 0;
  int64_t members = 0;
  int64_t segments = 1;
  int64_t segment_frames = 1;
  bool records_frames = false;
  int32_t directions = 1;  // 2 where beta is needed, and with it all three tables

  Each<Graph> graph;
  Each<int32_t> labels;         // [slots]: -1 for a slot without a live edge
  Each<int32_t> state_slots;    // [states], for a graph that is summed by state
  Each<Weight> finals;          // [states]
  Each<Entry<Weight>> entries;  // [tables][edges]
  Each<Lane> lanes;             // [tables][lanes]
  Each<int32_t> indices;        // [edges], while the tables are built
  Each<double> shared_counts;   // [edges]: d_weights of a shared automaton, so far

  Each<Sequence> sequence;
  Each<Weight> checkpoints;  // [segments + 2][states]: alpha at each boundary, then the latest beta
  Each<Record<Weight>> records;  // [directions][segment_frames + 1][states]
  Each<char> spilled;            // [directions][spilled_sweep_memory().bytes()]
  Each<Wide> slot_factors;       // [segment_frames][slots]: p[t] / total, for d_weights
  Each<Softmax> softmax;         // [T], for a 16-bit gradient of logits
  Each<double> counts;           // [edges], in the order of the rows by target

  NOPS_HOST_DEVICE Entry<Weight>* entries_of(int64_t member, int32_t table) const {
    return entries[member] + table * extents.edges;
  }
  NOPS_HOST_DEVICE Lane* lanes_of(int64_t member, int32_t table) const {
    return lanes[member] + table * extents.lanes();
  }
  NOPS_HOST_DEVICE Weight* checkpoint(int64_t member, int64_t boundary) const {
    return checkpoints[member] + boundary * extents.states;
  }
  NOPS_HOST_DEVICE Weight* latest_beta(int64_t member) const {
    return checkpoint(member, segments + 1);
  }
  // Row i holds alpha (kByTarget) or beta (kBySource) before the segment's frame i.
  NOPS_HOST_DEVICE Record<Weight>* record(int64_t member, int32_t table, int64_t i) const {
    return records[member] + (table * (segment_frames + 1) + i) * extents.states;
  }
  // How many of a sequence's frames lie in a segment.
  [[nodiscard]] NOPS_HOST_DEVICE int32_t frames_in(int64_t segment, int32_t length) const {
    const int64_t left = length - segment * segment_frames;
    return static_cast<int32_t>(left < 0 ? 0 : left < segment_frames ? left : segment_frames);
  }
};

inline bool has_frame_outputs(const FsaParams& params) {
  return params.d_scores.present || params.posteriors.present || params.fwdbwd.present;
}

// fast_baum_welch's real frames, also where the mask is bad.
NOPS_HOST_DEVICE inline bool is_marked_real(const FsaParams& params, int64_t t, int64_t sequence) {
  return !params.leading_ones.present || params.leading_ones(t, sequence) != 0;
}

struct FsaCall {
  const Device& device;
  const FsaParams& params;
  cudaStream_t stream;

  // The grid's first axis strides over `items`, and its second is the member.
  [[nodiscard]] dim3 grid(int64_t items, int64_t members) const {
    const int64_t enough = ceil_div(int64_t{128} * device.multiprocessors, members);
    return {static_cast<unsigned>(std::min(items, enough)), static_cast<unsigned>(members)};
  }
};

// The steps, in the order in which a wave takes them.

// tables.cu. A shared automaton needs its tables only once.
template <class Weight>
void build_tables(const FsaCall& call, const Workspace<Weight>& work);
void build_ctc_tables(const FsaCall& call, const Workspace<Wide>& work);

// frames.cu: checks the lengths and sets alpha and beta at their ends; then gives the (T, B, D)
// outputs all that does not depend on a posterior.
template <class Weight>
void open_sequences(const FsaCall& call, const Workspace<Weight>& work);

// The segments that one launch sweeps. With `records` it is one segment, for alpha and beta;
// otherwise alpha alone goes through them, for the checkpoints.
struct Segments {
  int32_t first;
  int32_t end;
  bool records;
};

// sweep.cu. Gives the sequences that a block has served, and 0 for one whose vectors were too large
// for shared memory.
template <class Weight>
int sweep_tables(const FsaCall& call, const Workspace<Weight>& work, Segments segments);
// ctc_sweep.cu. Gives the target positions that a thread has held, and 0 where the targets are too
// long for that and nothing was done.
int sweep_ctc(const FsaCall& call, const Workspace<Wide>& work, Segments segments);

// results.cu: loss and status, once alpha has reached the end; and a segment of the best path.
template <class Weight>
void close_sequences(const FsaCall& call, const Workspace<Weight>& work);
void trace_back(const FsaCall& call, const Workspace<double>& work, int64_t segment);

// gradient.cu
void scale_rows(const Device& device, const ScaleParams& params, cudaStream_t stream);
void clear_weight_gradient(const FsaCall& call);
void add_posteriors(const FsaCall& call, const Workspace<Wide>& work, int64_t segment);
void count_edges(const FsaCall& call, const Workspace<Wide>& work, int64_t segment);
void write_weight_gradient(const FsaCall& call, const Workspace<Wide>& work);

}  // namespace nops::cuda
