// The transducers on CUDA: their scratch, and the order of their kernels and matrix products.
#pragma once

#include "kernels/core/cuda/launch.h"
#include "src/core/backend.h"
#include "src/core/cuda/cublas.h"
#include "src/core/cuda/report.h"

namespace nops::cuda {

ScratchSizes transducer_scratch_sizes(const TransducerParams& params);

// Only the joint loss needs `cublas`.
void run_transducer(const Device& device, const TransducerParams& params, Buffer scratch,
                    Cublas* cublas, cudaStream_t stream, Report& report);

}  // namespace nops::cuda
