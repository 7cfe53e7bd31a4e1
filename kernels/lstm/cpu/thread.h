// One thread's share of an LSTM call, and the steps that forward and backward have in common.
#pragma once

#include "kernels/core/cpu/entry_points.h"
#include "kernels/core/cpu/panel_product.h"
#include "kernels/lstm/cpu/cell.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

struct Row {
  int64_t number;
  int64_t sequence;
  int64_t frame;
  int64_t position;  // in the window
};

struct RowBatch {
  int64_t count;
  Row rows[kBatchRows];
};

class LstmThread {
 public:
  LstmThread(const LstmParams& params, const LstmWork& lstm_work, LstmSplit split, const Team& all)
      : p(params),
        work(lstm_work),
        team(all),
        split_(split),
        group_(all.rank / split.members),
        vectors(group_ < split.groups
                    ? share(ceil_div(params.cells, kLanes), all.rank % split.members, split.members)
                    : Range{}),
        cells{vectors.begin * kLanes, std::min(vectors.end * kLanes, params.cells)} {}

  const LstmParams& p;
  const LstmWork& work;
  const Team& team;

 private:
  LstmSplit split_;
  int32_t group_;

 public:
  const Range vectors;  // of cells; empty for a thread that the split leaves over
  const Range cells;

  // Sequences are dealt out by length, back and forth, so groups stay even on every frame.
  [[nodiscard]] bool owns(int64_t sequence) const {
    if (split_.groups == 1) return true;
    const int32_t turn = work.rows.length_rank[sequence] % (2 * split_.groups);
    return turn == group_ || turn == 2 * split_.groups - 1 - group_;
  }

  void wait_for_group() const { team.wait_in_group(group_, split_.members); }

  // The threads that own the same cells share the packing. This is this thread's part of `count`.
  [[nodiscard]] Range packing_share(int64_t count) const {
    return vectors.size() == 0 ? Range{} : share(count, group_, split_.groups);
  }

  void pack_own_panels() const {
    const Range part = packing_share(vectors.size());
    lstm_pack({p.gates, p.cells, p.input_width, p.w, p.w_in, p.b}, work.panels,
              {vectors.begin + part.begin, vectors.begin + part.end});
  }

  // Calls visit(batch) on the group's rows of some visits within one window, in order.
  template <class Visit>
  HWY_INLINE void for_row_batches(Range visits, const Visit& visit) const {
    RowBatch batch;
    batch.count = 0;
    for (int64_t v = visits.begin; v < visits.end; ++v) {
      const int64_t first_position = v % work.window_visits * p.sequences;
      for (int64_t row = work.rows.begin[v]; row < work.rows.begin[v + 1]; ++row) {
        const int64_t sequence = work.rows.sequence[row];
        if (!owns(sequence)) continue;
        if (batch.count == kBatchRows) {
          visit(batch);
          batch.count = 0;
        }
        batch.rows[batch.count++] = {row, sequence, p.frame_of(v), first_position + sequence};
      }
    }
    if (batch.count > 0) visit(batch);
  }

  // Copies this thread's cells of its sequences. An absent source is zero; an absent target is
  // skipped.
  void copy_state(Matrix<const float> from, Matrix<float> to) const {
    for (int64_t b = 0; b < p.sequences && to.present; ++b) {
      if (owns(b)) copy_cells(from.present ? from.row(b) : work.zeros, to.row(b));
    }
  }

  void copy_cells(const float* from, float* to) const {
    for (int64_t cell = cells.begin; cell < cells.end; cell += kLanes) {
      store_first(load_first(from + cell, p.cells - cell), to + cell, p.cells - cell);
    }
  }

  // A [B][padded_cells] array of the work.
  template <class T>
  [[nodiscard]] Matrix<T> state(float* array) const {
    return {array, work.padded_cells, 1, true};
  }

  // A block's first cell states in `saved`.
  template <class T>
  [[nodiscard]] Matrix<T> checkpoint(int64_t block) const {
    return {work.saved_cells + block * p.sequences * p.cells, p.cells, 1, true};
  }

  [[nodiscard]] const float* h_at(int64_t frame, int64_t sequence) const {
    if (frame >= 0) return p.y.row(frame, sequence);
    return p.y0.present ? p.y0.row(sequence) : work.zeros;
  }
  [[nodiscard]] const float* previous_h(const Row& row) const {
    return h_at(work.rows.previous_frame[row.number], row.sequence);
  }

  [[nodiscard]] Panel recurrent_panel(int64_t vector) const {
    return {work.panels.w + vector * p.cells * kPanelColumns, p.cells};
  }

  [[nodiscard]] float* window_gates(int64_t vector, int64_t position) const {
    return work.window_gates +
           (vector * work.window_visits * p.sequences + position) * kPanelColumns;
  }

  // x w_in + b, once `project` has seen the row.
  HWY_INLINE Gates projected(int64_t vector, const Row& row) const {
    return add_gates(load_gates(window_gates(vector, row.position)),
                     load_gates(work.panels.b + vector * kPanelColumns));
  }

  void project(const RowBatch& batch) const {
    const float* x[kBatchRows];
    float* out[kBatchRows];
    for (int64_t r = 0; r < batch.count; ++r) {
      const Row& row = batch.rows[r];
      x[r] = p.input_width == 0 ? work.zeros : p.x.row(row.frame, row.sequence);
      out[r] = window_gates(0, row.position);
    }
    for (int64_t v = vectors.begin; v < vectors.end; ++v) {
      const Panel panel = {work.panels.w_in + v * p.input_width * kPanelColumns, p.input_width};
      multiply_panel(x, batch.count, panel, out, window_gates(v, 0) - work.window_gates, false);
    }
  }

  // Calls use(vector, row, h w) for each of this thread's vectors and each row of the batch.
  template <class Use>
  HWY_INLINE void for_recurrent_products(const RowBatch& batch, bool descending,
                                         const Use& use) const {
    HWY_ALIGN float products[kBatchRows][kPanelColumns];
    const float* h[kBatchRows];
    float* out[kBatchRows];
    for (int64_t r = 0; r < batch.count; ++r) {
      h[r] = previous_h(batch.rows[r]);
      out[r] = products[r];
    }
    for (int64_t n = 0; n < vectors.size(); ++n) {
      const int64_t v = descending ? vectors.end - 1 - n : vectors.begin + n;
      multiply_panel(h, batch.count, recurrent_panel(v), out, 0, false);
      for (int64_t r = 0; r < batch.count; ++r) use(v, batch.rows[r], load_gates(products[r]));
    }
  }

  struct SavedGates {
    float* first;
    int64_t gap;
  };
  [[nodiscard]] SavedGates saved_gates(int64_t row, int64_t cell) const {
    const int64_t chunk = cell & -kMaxLanes;
    return {work.saved_gates + 4 * (row * p.cells + chunk) + (cell - chunk),
            std::min(kMaxLanes, p.cells - chunk)};
  }

  // Zeroes this thread's share of the frames that are no rows.
  void zero_padding(Frames<float> frames, int64_t width) const {
    if (!frames.present || width == 0 || work.rows.begin[p.visits] == p.frames * p.sequences)
      return;
    for (int64_t t = team.rank; t < p.frames; t += team.size) {
      const bool visited = p.is_visited(t);
      for (int64_t b = 0; b < p.sequences; ++b) {
        if (!visited || !p.is_real(t, b)) std::fill_n(frames.row(t, b), width, 0.0F);
      }
    }
  }
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
