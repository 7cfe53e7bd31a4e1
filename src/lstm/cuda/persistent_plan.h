// Chooses how the persistent kernel divides a call, by a rough model of its cycles.
#pragma once

#include <optional>

#include "kernels/lstm/cuda/kernels.h"

namespace nops::cuda {

// There is no plan where the weights do not fit on chip.
std::optional<PersistentPlan> plan_persistent(const LstmKernels& kernels);

}  // namespace nops::cuda
