// CTC alignment, as both backends compute it. Position i of the target has two states: the blank
// before label i, and that label. Position L has the last blank alone. In double,
//
//   blank'[i] = min(blank[i], label[i-1]) + the blank's cost, or an open gap's price if lower
//   label'[i] = min(label[i], blank[i], label[i-1] unless it is the same label) + the label's cost
//
// A value depends on no position above its own, and on one more below for each frame that it looks
// back. That gives the three things that the kernels rest on:
//
// - A *block* of frames can be computed in independent *tiles* of positions, each starting as many
//   positions lower as the block has frames. The bits do not depend on the tiles.
// - The forward sweep keeps no back-pointers, only a checkpoint after each `stride` blocks. The way
//   back needs just the *cone* below the path's known state, and computes that again.
// - Positions too low to reach the end in time are left out.
#pragma once

#include <cmath>

#include "kernels/fsa/params.h"

namespace nops::align {

inline constexpr int64_t kBlockFrames = 64;
inline constexpr double kImpossible = HUGE_VAL;

// A frame's scores count as raw costs: negated, unless they are costs, and not normalised.
struct Frame {
  float level;    // for logits the lowest raw cost, else 0. The range of costs is measured from it
  float log_sum;  // for logits what the softmax adds to a cost, else 0
  float shift;    // taken off every cost in the sweeps, where none is then negative
  float blank;    // the blank's raw cost
};

NOPS_HOST_DEVICE inline float sign_of(ScoreKind kind) { return kind == ScoreKind::kCost ? 1 : -1; }

NOPS_HOST_DEVICE inline float in_range(float raw_cost, float level) {
  return raw_cost - level <= kLargestCost ? raw_cost : HUGE_VALF;
}

// With an open gap a frame's shift is its cheapest label's cost, so this is the gap's price.
NOPS_HOST_DEVICE inline double gap_price(const FsaParams& p, int64_t sequence, int64_t position) {
  return p.gaps.present && p.gaps(sequence, position) != 0 ? in_range(p.gap_penalty, 0)
                                                           : kImpossible;
}

// The values of the positions begin..end-1 after some frame. All others count as impossible.
struct Row {
  double* blanks;  // these two start at the position `origin`
  double* labels;
  int64_t origin, begin, end;

  [[nodiscard]] NOPS_HOST_DEVICE double blank(int64_t i) const {
    return i >= begin && i < end ? blanks[i - origin] : kImpossible;
  }
  [[nodiscard]] NOPS_HOST_DEVICE double label(int64_t i) const {
    return i >= begin && i < end ? labels[i - origin] : kImpossible;
  }
  // States are numbered 2 i for a blank and 2 i + 1 for a label.
  [[nodiscard]] NOPS_HOST_DEVICE double value(int64_t state) const {
    return state % 2 == 0 ? blank(state / 2) : label(state / 2);
  }
  [[nodiscard]] NOPS_HOST_DEVICE int64_t last_state(int64_t target_len) const {
    return 2 * target_len - (label(target_len - 1) < blank(target_len) ? 1 : 0);
  }
};

// A position that the path has after so many frames.
struct Goal {
  int64_t frames, position;

  // The positions that can matter after `t` frames. The one below the goal's is among them, since
  // a path may end on the last label too.
  [[nodiscard]] NOPS_HOST_DEVICE int64_t lowest(int64_t t) const {
    return position - 1 > frames - t ? position - 1 - (frames - t) : 0;
  }
};

// How many states back the best way into a state starts. Ties go to the highest state.
NOPS_HOST_DEVICE inline int move_into_blank(double blank, double label_below) {
  return label_below < blank ? 1 : 0;
}
NOPS_HOST_DEVICE inline int move_into_label(double label, double blank, double skipping) {
  return skipping < label && skipping < blank ? 2 : blank < label ? 1 : 0;
}

// One sequence's rows: two that take turns, the checkpoints, and one cone's.
struct Tape {
  int64_t stride = 1;
  int64_t width = 0;
  int64_t cone_width = 0;
  int64_t whole_rows = 0;

  [[nodiscard]] NOPS_HOST_DEVICE int64_t rows() const { return whole_rows + stride - 1; }
  // The row after so many blocks of the forward sweep, and of the way back.
  [[nodiscard]] NOPS_HOST_DEVICE int64_t forward_row(int64_t blocks) const {
    return blocks % stride == 0 ? 2 + blocks / stride : blocks % 2;
  }
  [[nodiscard]] NOPS_HOST_DEVICE int64_t cone_row(int64_t blocks) const {
    return blocks % stride == 0 ? forward_row(blocks) : whole_rows + blocks % stride - 1;
  }
  // The doubles before a row.
  [[nodiscard]] NOPS_HOST_DEVICE int64_t offset(int64_t row) const {
    return 2 *
           (row < whole_rows ? row * width : whole_rows * width + (row - whole_rows) * cone_width);
  }
  [[nodiscard]] NOPS_HOST_DEVICE Row row(double* values, int64_t row, int64_t begin,
                                         int64_t end) const {
    double* blanks = values + offset(row);
    return {blanks, blanks + (row < whole_rows ? width : cone_width), begin, begin, end};
  }
};

// Writes the outputs of a frame from the states of the path, and returns its cost. `length` is 0
// without a path.
NOPS_HOST_DEVICE inline double write_frame(const FsaParams& p, int64_t b, int64_t t, int64_t length,
                                           const int32_t* path, const Frame* frames) {
  int32_t label = -1;
  int32_t position = -1;
  bool in_gap = false;
  double cost = 0;
  if (t < length) {
    const Frame frame = frames[t];
    const int32_t state = path[t];
    position = state % 2 == 1 ? state / 2 : -1;
    label = position < 0 ? p.blank : p.targets(b, position);
    in_gap = position < 0 && gap_price(p, b, state / 2) < double{frame.blank} - frame.shift;
    const double raw = in_gap ? frame.shift : sign_of(p.kind) * p.scores.row(t, b)[label];
    cost = raw - frame.level + frame.log_sum + (in_gap ? p.gap_penalty : 0);
    if (position >= 0 && p.span_starts.present) {
      if (t == 0 || path[t - 1] != state) p.span_starts(b, position) = static_cast<int32_t>(t);
      if (t + 1 == length || path[t + 1] != state) {
        p.span_ends(b, position) = static_cast<int32_t>(t + 1);
      }
    }
  }
  if (p.path_labels.present) p.path_labels(t, b) = label;
  if (p.path_positions.present) p.path_positions(t, b) = position;
  if (p.frame_costs.present) p.frame_costs(t, b) = static_cast<float>(cost);
  if (p.in_gap.present) p.in_gap(t, b) = in_gap ? 1 : 0;
  return cost;
}

NOPS_HOST_DEVICE inline void write_result(const FsaParams& p, int64_t b, int32_t status,
                                          double cost) {
  p.loss[b] = status == kOk ? static_cast<float>(cost) : status == kNoPath ? HUGE_VALF : NAN;
  if (p.status.present) p.status[b] = status;
}

}  // namespace nops::align
