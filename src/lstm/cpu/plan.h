// How an LSTM call runs on the CPU: its scratch, its rows and the split of its threads.
#pragma once

#include "src/core/backend.h"
#include "src/core/cpu/blas.h"

namespace nops::cpu {

ScratchSizes lstm_scratch_sizes(const LstmParams& params);
// Throws what run_lstm would for `packed` and `saved`. It writes only to scratch.
void check_lstm(const LstmParams& params, Buffer scratch);
void run_lstm(LstmParams params, Buffer scratch, const KernelTable& kernels, const Blas& blas,
              int32_t threads);

}  // namespace nops::cpu
