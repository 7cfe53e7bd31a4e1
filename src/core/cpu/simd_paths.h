// The SIMD paths of this build, and which of them this CPU can run. Arguments are NOPS_SIMD_*.
#pragma once

#include "kernels/core/cpu/kernel_table.h"

namespace nops::cpu {

struct SimdPath {
  int32_t simd;
  const char* name;
  const KernelTable& kernels;
};

bool is_supported(int32_t simd);
// Refuses a path that is not supported.
const SimdPath& simd_path(int32_t simd);

}  // namespace nops::cpu
