// Packs LSTM weights as float16 or int8, into the panels of kernels/lstm/cpu/work.h.
#pragma once

#include "kernels/lstm/cpu/work.h"

namespace nops::cpu {

// Refuses weights that the precision cannot hold. NaNs pass, and reach the outputs.
void check_range(const LstmWeights& weights, Precision precision);

// The panels must be zeroed. `lanes` is the SIMD path's.
void pack_narrow(const LstmWeights& weights, const LstmPanels& panels, int64_t lanes);

}  // namespace nops::cpu
