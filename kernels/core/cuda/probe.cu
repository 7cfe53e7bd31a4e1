#include "kernels/core/cuda/probe.h"

namespace nops::cuda {
namespace {

__global__ void empty_kernel() {}

}  // namespace

cudaError_t probe_device_code() {
  cudaFuncAttributes attributes{};
  return cudaFuncGetAttributes(&attributes, empty_kernel);
}

}  // namespace nops::cuda
