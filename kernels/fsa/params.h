// One checked call of an automaton operation, as every backend receives it.
#pragma once

#include "kernels/core/dtypes.h"
#include "kernels/core/scores.h"

namespace nops {

// How the automata are given. A backend may tell further forms of edge list apart.
enum class GraphForm : int32_t { kEdgeList, kCtc };

// Upper bounds, except for `sequences`. For ctc_loss they are zero.
struct FsaBounds {
  int64_t sequences = 0;
  int64_t edges = 0;
  int64_t labels = 0;  // at most D
  int64_t states_each = 0;
  int64_t edges_each = 0;
};

// T, B, D and L each fit int32, and any may be 0. In host memory the lengths, the mask, the targets
// and the header of `fsa` have been checked; in CUDA memory a bad one gives kBadIndex.
struct FsaParams {
  GraphForm form = GraphForm::kEdgeList;
  Semiring semiring = Semiring::kSum;
  ScoreKind kind = ScoreKind::kCost;
  int64_t frames = 0;
  int64_t sequences = 0;
  int64_t labels = 0;

  AnyFrames scores;
  Vector<const int32_t> lengths;
  AnyFrames leading_ones;  // fast_baum_welch's way to give the lengths

  FsaBounds bounds;
  Buffer fsa;
  Vector<const float> weights;  // [bounds.edges]

  Matrix<const int32_t> targets;
  Vector<const int32_t> target_lens;
  int64_t max_target_len = 0;
  int32_t blank = 0;
  bool label_loop = true;

  Vector<float> loss;  // Viterbi's cost too; absent for fast_baum_welch
  Vector<int32_t> status;

  Vector<const float> d_loss;
  AnyFrames d_scores;
  Vector<float> d_weights;  // [bounds.edges], 0 past the true edges
  AnyFrames posteriors;     // 0 in padding; on real frames NaN with kNotFinite, else 0 unless kOk

  AnyFrames fwdbwd;
  Matrix<float> obs_scores;

  Matrix<int32_t> path_labels, path_edges;

  // ctc_align's own.
  AnyFrames gaps;  // (B, L + 1)
  float gap_penalty = 0;
  Matrix<int32_t> path_positions, span_starts, span_ends;
  Matrix<float> frame_costs;
  Matrix<uint8_t> in_gap;

  [[nodiscard]] bool is_ctc_align() const {
    return form == GraphForm::kCtc && semiring == Semiring::kBest;
  }
  NOPS_HOST_DEVICE bool shares_automaton() const { return bounds.sequences == 1 && sequences > 1; }
  // Whether a second sweep is needed, and with it stored or recomputed state vectors.
  NOPS_HOST_DEVICE bool sweeps_twice() const {
    return d_scores.present || d_weights.present || posteriors.present || fwdbwd.present ||
           path_labels.present || path_edges.present;
  }
};

// One checked call of nops_scale_gradient.
struct ScaleParams {
  int64_t frames = 0;
  int64_t sequences = 0;
  int64_t labels = 0;
  Frames<const float> unscaled;
  Vector<const float> d_loss;
  Frames<float> d_scores;

  // Scales the elements first, first + step, ... of a row.
  NOPS_HOST_DEVICE void scale_row(int64_t row, int64_t first, int64_t step) const {
    const int64_t b = row % sequences;
    const float factor = d_loss[b];
    const float* from = unscaled.row(row / sequences, b);
    float* to = d_scores.row(row / sequences, b);
    if (factor == 1 && from == to) return;
    for (int64_t d = first; d < labels; d += step) {
      const float product = from[d] * factor;
      to[d] = from[d] == 0 || factor == 0 ? 0.0F : product;
    }
  }
};

}  // namespace nops
