// The LSTM on CUDA: the layout of its buffers, and the order of its kernels and matrix products.
#pragma once

#include "kernels/core/cuda/launch.h"
#include "src/core/backend.h"
#include "src/core/cuda/cublas.h"
#include "src/core/cuda/report.h"

namespace nops::cuda {

ScratchSizes lstm_scratch_sizes(LstmCalls calls);

// `persistent` allows that path.
void run_lstm(const Device& device, LstmCalls calls, Buffer scratch, Cublas& cublas,
              bool persistent, cudaStream_t stream, Report& report);

}  // namespace nops::cuda
