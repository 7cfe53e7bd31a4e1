// Packs LSTM weights as float16 or int8, into the panels of kernels/lstm/cpu/work.h.
#pragma once

#include "kernels/core/cpu/kernel_table.h"

namespace nops::cpu {

// A narrow input is usually raw features, whose range 8 bits cannot hold, and costs little. So int8
// leaves its weights in float16, where they then take no more bytes than w.
inline Precision w_in_precision(Precision precision, int64_t input_width, int64_t output_width) {
  const bool is_narrow = 2 * input_width <= output_width;
  return precision == Precision::kInt8 && is_narrow ? Precision::kFloat16 : precision;
}

// Refuses weights that the precision cannot hold. NaNs pass, and reach the outputs.
void check_range(const LstmWeights& weights, Precision precision);

// The panels must be zeroed.
void pack_narrow(const LstmWeights& weights, const LstmPanels& panels, const KernelTable& kernels);

}  // namespace nops::cpu
