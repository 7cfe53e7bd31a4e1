// Turns edge lists into the buffer of kernels/fsa/format.h. `args` is the library's own copy.
#pragma once

#include "nativeops/nativeops.h"

namespace nops {

nops_sizes fsa_prepare_sizes(nops_fsa_prepare_args& args);
nops_fsa fsa_prepare(nops_fsa_prepare_args& args);

}  // namespace nops
