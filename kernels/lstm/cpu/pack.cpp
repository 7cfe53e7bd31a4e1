// Packs LSTM weights into the panels of work.h.
#include "kernels/core/cpu/entry_points.h"
#include "kernels/lstm/cpu/column_panels.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {
namespace {

void pack_gates(const LstmWeights& weights, Matrix<const float> from, int64_t depth, float* panels,
                Range vectors) {
  const int32_t blocks[] = {weights.gates.g, weights.gates.i, weights.gates.f, weights.gates.o};
  const int64_t run = pack_depth(from, depth);
  for (int64_t k = 0; k < depth; k += run) {
    for (int64_t v = vectors.begin; v < vectors.end; ++v) {
      const int64_t cell = v * kLanes;
      for (int64_t gate = 0; gate < 4; ++gate) {
        pack_strip(from.from(k, blocks[gate] * weights.cells + cell), std::min(run, depth - k),
                   weights.cells - cell, panels + (v * depth + k) * kPanelColumns + gate * kLanes,
                   kPanelColumns);
      }
    }
  }
}

}  // namespace

void lstm_pack(const LstmWeights& weights, const LstmPanels& panels, Range vectors,
               Range output_vectors) {
  if (panels.w != nullptr) pack_gates(weights, weights.w, weights.output_width, panels.w, vectors);
  if (panels.w_proj != nullptr) {
    ColumnPanels{panels.w_proj, weights.cells, output_vectors}.pack(
        weights.w_proj, weights.output_width, {0, weights.cells});
  }
  if (!weights.w_in.present) return;
  if (panels.w_in != nullptr)
    pack_gates(weights, weights.w_in, weights.input_width, panels.w_in, vectors);
  if (weights.b.present) {
    pack_gates(weights, {weights.b.data, 0, 1, true}, 1, panels.b, vectors);
  } else {
    std::fill_n(panels.b + vectors.begin * kPanelColumns, vectors.size() * kPanelColumns, 0.0F);
  }
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
