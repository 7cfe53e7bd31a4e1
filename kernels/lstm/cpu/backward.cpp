// The recurrence of the LSTM's backward pass, for all variants: cell.h on dh = d_y[t] + da w^T,
// where da is that of the next frame. With a projection, cell.h gets dh w_proj^T.
//
// Generic and lowmem first rebuild, block by block, what they did not save. The da of a span of
// blocks is kept in d_gates, for gradients.cpp.
#include "kernels/lstm/cpu/thread.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {
namespace {

class Backward : public LstmThread {
 public:
  using LstmThread::LstmThread;

  void run() const {
    pack_transposed();
    if (p.variant == LstmVariant::kLowmem) pack_own_panels();
    zero_padding(p.d_z, 4 * p.cells);
    zero_padding(p.d_x, p.input_width);
    copy_state(p.d_y_final, carried_d_h(), outputs);
    copy_state(p.d_c_final, state<float>(work.cell_state), cells);
    team.wait();

    // A call without rows still has one span, which zeroes the weights' gradients.
    const int64_t spans = std::max<int64_t>(1, ceil_div(p.visits, work.span_visits));
    for (int64_t span = spans - 1; span >= 0; --span) {
      const Range visits = {span * work.span_visits,
                            std::min(p.visits, (span + 1) * work.span_visits)};
      if (!is_idle()) run_span(visits);
      lstm_span_gradients(p, work, visits, span != spans - 1, team);
    }
    copy_state(carried_d_h().read_only(), p.d_y0, outputs);
    copy_state(state<const float>(work.cell_state), p.d_c0, cells);
  }

 private:
  [[nodiscard]] Matrix<float> carried_d_h() const {
    return {work.d_h, work.padded_outputs, 1, true};
  }
  [[nodiscard]] ColumnPanels w_transposed() const {
    return {work.w_transposed, 4 * p.cells, output_vectors};
  }
  [[nodiscard]] ColumnPanels w_proj_transposed() const {
    return {work.w_proj_transposed, p.output_width, vectors};
  }

  void pack_transposed() const {
    w_transposed().pack(p.w.transposed(), p.output_width, packing_share({0, 4 * p.cells}));
    if (!p.has_w_proj) return;
    w_proj_transposed().pack(p.w_proj.transposed(), p.cells, packing_share({0, p.output_width}));
  }

  void run_span(Range span) const {
    const int64_t first_row = work.rows.begin[span.begin];
    for (int64_t v = span.end - 1; v >= span.begin; --v) {
      const bool ends_block = v == span.end - 1 || (v + 1) % p.block_visits == 0;
      if (ends_block && p.variant != LstmVariant::kLstm2) {
        rebuild({v - v % p.block_visits, v + 1});
      }
      if (p.has_w_proj) {
        for_row_batches({v, v + 1}, [&](const RowBatch& batch) { add_d_y(batch, first_row); });
        wait_for_group();
      }
      for_row_batches({v, v + 1}, [&](const RowBatch& batch) {
        if (p.has_w_proj) project_back(batch, first_row, v % 2 != 0);
        for (int64_t r = 0; r < batch.count; ++r) differentiate(batch.rows[r], first_row);
      });
      if (v == 0 && !p.d_y0.present) return;
      wait_for_group();
      for_row_batches({v, v + 1},
                      [&](const RowBatch& batch) { carry_back(batch, first_row, v % 2 != 0); });
    }
  }

  HWY_INLINE Gates gates_of(const Row& row, int64_t cell) const {
    if (p.variant == LstmVariant::kLowmem)
      return load_gates(window_gates(cell / kLanes, row.position));
    const SavedGates saved = saved_gates(row.number, cell);
    return load_gates(saved.first, saved.gap, p.cells - cell);
  }

  [[nodiscard]] float* previous_cells(const Row& row) const {
    if (p.variant == LstmVariant::kLstm2) return work.saved_cells + row.number * p.cells;
    return work.window_cells + row.position * work.padded_cells;
  }

  // y has every h, so a block's gates need no recurrence.
  void recompute_gates(const RowBatch& batch) const {
    project_x(batch);
    const auto finish = [&](int64_t vector, const Row& row, const Gates& product) NOPS_LAMBDA {
      store_gates(activate(add_gates(projected_x(vector, row), product)),
                  window_gates(vector, row.position));
    };
    for_recurrent_products(batch, false, finish);
  }

  void rebuild(Range block) const {
    // The running cell states use the positions that follow the window's.
    const auto running =
        state<float>(work.window_cells + work.window_visits * p.sequences * work.padded_cells);
    copy_state(checkpoint<const float>(block.begin / p.block_visits), running, cells);
    for_row_batches(block, [&](const RowBatch& batch) NOPS_LAMBDA {
      if (p.variant == LstmVariant::kLowmem) recompute_gates(batch);
      for (int64_t r = 0; r < batch.count; ++r) {
        const Row& row = batch.rows[r];
        float* c = running.row(row.sequence);
        for (int64_t cell = cells.begin; cell < cells.end; cell += kLanes) {
          const Vec previous = load_first(c + cell, p.cells - cell);
          store(previous, previous_cells(row) + cell);
          store(next_cell_state(gates_of(row, cell), previous), c + cell);
        }
      }
    });
  }

  HWY_INLINE void store_in_gate_order(const Gates& gates, float* to, int64_t count) const {
    store_first(gates.g, to + p.gates.g * p.cells, count);
    store_first(gates.i, to + p.gates.i * p.cells, count);
    store_first(gates.f, to + p.gates.f * p.cells, count);
    store_first(gates.o, to + p.gates.o * p.cells, count);
  }

  [[nodiscard]] const float* d_y_of(const Row& row) const {
    return p.d_y.present ? p.d_y.row(row.frame, row.sequence) : work.zeros;
  }

  void add_d_y(const RowBatch& batch, int64_t first_row) const {
    for (int64_t r = 0; r < batch.count; ++r) {
      const Row& row = batch.rows[r];
      const float* d_y = d_y_of(row);
      const float* carried = carried_d_h().row(row.sequence);
      float* sum = work.span_d_h.row(row.number - first_row);
      for (int64_t j = outputs.begin; j < outputs.end; j += kLanes) {
        store(load_first(d_y + j, outputs.end - j) + load_first(carried + j, outputs.end - j),
              sum + j);
      }
    }
  }

  // Leaves the gradient of the cell outputs in their place.
  void project_back(const RowBatch& batch, int64_t first_row, bool descending) const {
    const float* d_h[kBatchRows];
    float* d_outputs[kBatchRows];
    for (int64_t r = 0; r < batch.count; ++r) {
      d_h[r] = work.span_d_h.row(batch.rows[r].number - first_row);
      d_outputs[r] = work.cell_outputs.row(batch.rows[r].number - first_row);
    }
    w_proj_transposed().multiply(d_h, batch.count, d_outputs, descending);
  }

  void differentiate(const Row& row, int64_t first_row) const {
    // With a projection, what project_back has left includes d_y.
    const float* d_y = p.has_w_proj ? work.zeros : d_y_of(row);
    float* carried_h = p.has_w_proj ? work.cell_outputs.row(row.number - first_row)
                                    : carried_d_h().row(row.sequence);
    float* carried_c = work.cell_state + row.sequence * work.padded_cells;
    const float* previous_c = previous_cells(row);
    float* d_gates = work.d_gates.row(row.number - first_row);
    for (int64_t cell = cells.begin; cell < cells.end; cell += kLanes) {
      const int64_t count = p.cells - cell;
      const Vec dh = load_first(d_y + cell, count) + load_first(carried_h + cell, count);
      const auto [da, dc, output] =
          cell_gradient(gates_of(row, cell), load_first(previous_c + cell, count), dh,
                        load_first(carried_c + cell, count));
      store(dc, carried_c + cell);
      if (p.d_w_proj.present) store(output, carried_h + cell);
      store_in_gate_order(da, d_gates + cell, count);
      if (p.d_z.present) store_in_gate_order(da, p.d_z.row(row.frame, row.sequence) + cell, count);
    }
  }

  void carry_back(const RowBatch& batch, int64_t first_row, bool descending) const {
    const float* d_gates[kBatchRows];
    float* d_h[kBatchRows];
    for (int64_t r = 0; r < batch.count; ++r) {
      d_gates[r] = work.d_gates.row(batch.rows[r].number - first_row);
      d_h[r] = carried_d_h().row(batch.rows[r].sequence);
    }
    w_transposed().multiply(d_gates, batch.count, d_h, descending);
  }
};

}  // namespace

void lstm_backward(const LstmParams& p, const LstmWork& work, LstmSplit split, const Team& team) {
  Backward(p, work, split, team).run();
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
