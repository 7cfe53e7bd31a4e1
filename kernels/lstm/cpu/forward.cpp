// The LSTM's forward pass, for all variants: cell.h on a = z[t] + h w.
//
// A thread takes a window of visits at a time: it projects x for its own cells, then steps through
// the frames. h is read from y, where the group's other threads wrote their cells of it. With a
// projection they meet twice on a frame: for the cell outputs, and then for h.
#include "kernels/lstm/cpu/thread.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {
namespace {

void step(const LstmThread& thread, const RowBatch& batch, bool descending) {
  const LstmParams& p = thread.p;
  const LstmWork& work = thread.work;
  const bool saves_gates = p.training && p.variant != LstmVariant::kLowmem;
  const bool saves_cells = p.training && p.variant == LstmVariant::kLstm2;
  const auto outputs_of = [&](const Row& row) {
    return p.has_w_proj ? work.cell_outputs.row(row.sequence) : p.y.row(row.frame, row.sequence);
  };
  const auto finish = [&](int64_t vector, const Row& row, const Gates& product) NOPS_LAMBDA {
    const int64_t cell = vector * kLanes;
    const int64_t count = p.cells - cell;
    const Gates input = p.has_x ? thread.projected_x(vector, row)
                                : thread.gates_in(p.z.row(row.frame, row.sequence), cell);
    const Gates gates = activate(add_gates(input, product));
    float* state = work.cell_state + row.sequence * work.padded_cells + cell;
    const Vec previous = load_first(state, count);
    const Vec c = next_cell_state(gates, previous);
    store(c, state);
    store_first(gates.o, outputs_of(row) + cell, count);
    if (saves_gates) {
      const auto saved = thread.saved_gates(row.number, cell);
      store_gates(gates, saved.first, saved.gap, count);
    }
    if (saves_cells) store_first(previous, work.saved_cells + row.number * p.cells + cell, count);
  };
  thread.for_recurrent_products(batch, descending, finish);

  // o tanh(c) has a loop of its own. After the gates it would make a chain too long to overlap.
  const Range cells = thread.cells;
  for (int64_t r = 0; r < batch.count; ++r) {
    float* outputs = outputs_of(batch.rows[r]);
    const float* c = work.cell_state + batch.rows[r].sequence * work.padded_cells;
    for (int64_t cell = cells.begin; cell < cells.end; cell += kLanes) {
      const int64_t count = cells.end - cell;
      store_first(load_first(outputs + cell, count) * tanh(load(c + cell)), outputs + cell, count);
    }
  }
}

// y = the cell outputs times w_proj. Rows of y have no room for a whole last vector.
void project_outputs(const LstmThread& thread, const RowBatch& batch, bool descending) {
  const LstmParams& p = thread.p;
  HWY_ALIGN float products[kBatchRows][kPanelColumns];
  const float* cell_outputs[kBatchRows];
  float* out[kBatchRows];
  for (int64_t r = 0; r < batch.count; ++r) {
    cell_outputs[r] = thread.work.cell_outputs.row(batch.rows[r].sequence);
    out[r] = products[r];
  }
  const ForwardMatrix& w_proj = thread.work.w_proj;
  const Products rows(cell_outputs, batch.count, w_proj);
  const Range own = thread.projection_vectors;
  for (int64_t n = 0; n < own.size(); ++n) {
    const int64_t v = descending ? own.end - 1 - n : own.begin + n;
    rows.multiply(v, out, 0);
    for (int64_t block = 0; block < 4; ++block) {
      const Range columns = w_proj.plain.columns_of(block, v * kLanes);
      for (int64_t r = 0; r < batch.count; ++r) {
        float* y = p.y.row(batch.rows[r].frame, batch.rows[r].sequence);
        store_first(load(products[r] + block * kLanes), y + columns.begin, columns.size());
      }
    }
  }
}

void run_window(const LstmThread& thread, Range visits) {
  const LstmParams& p = thread.p;
  if (p.has_x) {
    thread.for_row_batches(visits, [&](const RowBatch& batch) { thread.project_x(batch); });
  }
  for (int64_t v = visits.begin; v < visits.end; ++v) {
    if (p.training && p.variant != LstmVariant::kLstm2 && v % p.block_visits == 0) {
      thread.copy_state(thread.state<const float>(thread.work.cell_state),
                        thread.checkpoint<float>(v / p.block_visits), thread.cells);
    }
    // Going back and forth over the panels starts each frame with those still in the cache.
    thread.for_row_batches({v, v + 1},
                           [&](const RowBatch& batch) { step(thread, batch, v % 2 != 0); });
    thread.wait_for_group();
    if (!p.has_w_proj) continue;
    thread.for_row_batches(
        {v, v + 1}, [&](const RowBatch& batch) { project_outputs(thread, batch, v % 2 != 0); });
    thread.wait_for_group();
  }
}

}  // namespace

void lstm_forward(const LstmParams& p, const LstmWork& work, LstmSplit split, const Team& team) {
  const LstmThread thread(p, work, split, team);
  if (!p.packed.present) {
    thread.pack_own_panels();
    if (split.groups > 1) team.wait();
  }
  thread.zero_padding(p.y, p.output_width);
  if (thread.is_idle()) return;

  thread.copy_state(p.c0, thread.state<float>(work.cell_state), thread.cells);
  for (int64_t v = 0; v < p.visits; v += work.window_visits) {
    run_window(thread, {v, std::min(v + work.window_visits, p.visits)});
  }
  thread.copy_state(thread.state<const float>(work.cell_state), p.c_final, thread.cells);
  for (int64_t b = 0; b < p.sequences && p.y_final.present; ++b) {
    if (!thread.owns(b)) continue;
    LstmThread::copy_columns(thread.h_at(work.rows.last_frame[b], b), p.y_final.row(b),
                             thread.outputs);
  }
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
