// What the CPU's automaton kernels are given besides the call's parameters.
#pragma once

#include <atomic>

#include "kernels/cpu/crew.h"
#include "kernels/fsa_format.h"
#include "kernels/fsa_params.h"

namespace nops::cpu {

// Lengths of arrays are multiples of this, and arrays that are read at an offset have as many
// entries of margin on both sides. It covers the widest vector and the farthest diagonal.
inline constexpr int64_t kPad = 16;
static_assert(kPad >= kMaxDiagonalOffset);

// A thread repays its waiting on each frame from about so many edges of its own.
inline constexpr int64_t kEdgesPerThread = 4096;

// Numbers m 2^e. See wide.h.
struct WideArray {
  float* m = nullptr;
  float* e = nullptr;
  WideArray operator+(int64_t i) const { return {m + i, e + i}; }
};

// The floats in one step's record on the tape: the frame's scores by slot, and the state vector
// after it. Each entry is a mantissa and an exponent, or for Viterbi a double.
struct RecordShape {
  int64_t table_floats = 0;
  int64_t row_floats = 0;
  [[nodiscard]] int64_t floats() const { return table_floats + row_floats; }
};

inline RecordShape record_shape(FsaOperation operation, int64_t states, int64_t slots,
                                int64_t lanes) {
  int64_t row = round_up(states, kPad);
  if (operation == FsaOperation::kCtcLoss) row *= 2;  // L + 1 blanks, and as many labels
  if (operation == FsaOperation::kViterbi) row += 2 * kPad;
  return {2 * round_up(slots, kPad) * lanes, 2 * row * lanes};
}

// A frame of logits: their maximum, and the sum of their exponentials after subtracting it.
struct FrameNorm {
  float shift = 0;
  double sum = 1;
};

// One crew's arrays. S states, E edges and U slots are the bounds for one automaton, padded.
struct FsaWorker {
  Crew crew;
  FrameNorm* frame_norms = nullptr;  // [lanes][T], for logits and a crew of several

  float* tape = nullptr;
  int64_t tape_floats = 0;

  int32_t* slot_label = nullptr;  // [U]; for CTC [S], since the targets are sorted in it
  float* slot_live = nullptr;     // [U]: 1 where a live edge has the slot, else 0
  float* slot_pairs = nullptr;    // [U][2]: see slot_table.h
  WideArray one_lane;             // [U]
  WideArray slot_sums;            // [U][lanes]: a frame's posteriors, times the total's mantissa

  WideArray in_weights, out_weights;  // [E + kPad]; Viterbi keeps costs in in_weights.m
  WideArray finals;                   // [S]
  WideArray node_values;              // [max(nodes, S)][lanes], with margins
  WideArray returning[2];  // [S][lanes], with margins; CTC has one row, in returning[0].m

  double* plain_in_weights = nullptr;   // [E]: see row_sums.h
  double* plain_out_weights = nullptr;  // [E]
  double* plain_values = nullptr;       // [max(nodes, S)][lanes]

  WideArray diagonal_weights;        // [kMaxDiagonals][S], each with margins
  double* diagonal_costs = nullptr;  // Viterbi: [kMaxDiagonals][S]
  WideArray state_posteriors;        // [S + nodes]: by state, then by node of an irregular state
  float* state_floats = nullptr;     // [S + nodes]: the same as plain floats; CTC's skips
  int32_t* state_slot = nullptr;     // [S]
  int32_t* irregular = nullptr;      // [S]
  int32_t* irregular_targets = nullptr;  // [S]
  uint32_t* slot_share = nullptr;        // [nodes], by slot: where a node is in state_posteriors

  float* edge_counts = nullptr;      // [E][lanes]
  float* diagonal_counts = nullptr;  // [kMaxDiagonals][S]
  double* edge_totals = nullptr;     // [E]: a shared automaton's d_weights, by the caller's edge
};

struct FsaWork {
  const int32_t* lengths = nullptr;        // [B]
  const int32_t* longest_first = nullptr;  // [B]
  int32_t lanes = 1;                       // sequences of a shared automaton that run together
  std::atomic<int64_t>* next_job = nullptr;
  double* edge_totals = nullptr;  // [crews][bounds.edges]
};

}  // namespace nops::cpu
