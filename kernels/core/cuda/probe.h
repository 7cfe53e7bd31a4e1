#pragma once

#include <cuda_runtime.h>

namespace nops::cuda {

// Asks the driver to load an empty kernel on the current device. It launches nothing.
cudaError_t probe_device_code();

}  // namespace nops::cuda
