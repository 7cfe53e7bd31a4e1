// How an LSTM call runs on the CPU: its scratch, its rows and the split of its threads.
#pragma once

#include "src/core/backend.h"
#include "src/core/cpu/blas.h"

namespace nops::cpu {

ScratchSizes lstm_scratch_sizes(const LstmParams& params);
void run_lstm(const LstmParams& params, Buffer scratch, const KernelTable& kernels,
              const Blas& blas, int32_t threads);

}  // namespace nops::cpu
