// The transducers on the CPU: their waves, tiles, threads and scratch.
#pragma once

#include "kernels/core/cpu/kernel_table.h"
#include "src/core/backend.h"

namespace nops::cpu {

ScratchSizes transducer_scratch_sizes(const TransducerParams& params, int32_t threads);

void run_transducer(const TransducerParams& params, Buffer scratch, const KernelTable& kernels,
                    ExternalMultiply multiply, int32_t threads);

}  // namespace nops::cpu
