// How an automaton operation runs on the CPU: its scratch, and the threads and lanes that fit in
// it.
#pragma once

#include "kernels/core/cpu/kernel_table.h"
#include "src/core/backend.h"

namespace nops::cpu {

ScratchSizes fsa_scratch_sizes(const FsaParams& params, const KernelTable& kernels,
                               int32_t threads);
void run_fsa(const FsaParams& params, Buffer scratch, const KernelTable& kernels, int32_t threads);

ScratchSizes align_scratch_sizes(const FsaParams& params, int32_t threads);
void run_align(const FsaParams& params, Buffer scratch, const KernelTable& kernels,
               int32_t threads);

}  // namespace nops::cpu
