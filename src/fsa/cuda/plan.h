// The automaton operations on CUDA: the layout of their scratch, and the choice of kernels.
#pragma once

#include "kernels/core/cuda/launch.h"
#include "src/core/backend.h"
#include "src/core/cuda/report.h"

namespace nops::cuda {

ScratchSizes fsa_scratch_sizes(const FsaParams& params);
void run_fsa(const Device& device, const FsaParams& params, Buffer scratch, cudaStream_t stream,
             Report& report);

ScratchSizes align_scratch_sizes(const FsaParams& params);
void run_align(const Device& device, const FsaParams& params, Buffer scratch, cudaStream_t stream,
               Report& report);

}  // namespace nops::cuda
