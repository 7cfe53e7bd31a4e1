// The buffer that nops_lstm_pack writes: a header, then the panels of kernels/lstm/cpu/work.h.
#pragma once

#include "kernels/core/cpu/kernel_table.h"
#include "src/core/arena.h"

namespace nops::cpu {

struct PanelShape {
  int64_t cells;
  int64_t input_width;
  int64_t output_width;
  bool has_w_in;
  bool has_w_proj;
  Precision precision = Precision::kFloat32;
  bool has_gate_panels = true;  // for w and w_in
};
LstmPanels take_panels(Arena& arena, const PanelShape& shape);

int64_t packed_bytes(const LstmWeights& weights, Precision precision);
void pack(const KernelTable& kernels, const LstmWeights& weights, Precision precision,
          Buffer packed);

// The panels in params.packed. Refuses a buffer that was packed for another call or SIMD path.
LstmPanels packed_panels(const KernelTable& kernels, const LstmParams& params);
// For a buffer that packed_panels has accepted.
bool packed_has_bias(Buffer packed);

}  // namespace nops::cpu
