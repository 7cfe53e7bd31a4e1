// The LSTM on CUDA: the layout of its buffers, and the order of its kernels and matrix products.
#pragma once

#include "kernels/core/cuda/launch.h"
#include "src/core/backend.h"
#include "src/core/cuda/cublas.h"

namespace nops::cuda {

ScratchSizes lstm_scratch_sizes(const LstmParams& params);

// The device must be current whenever one is created, run or destroyed.
class Lstm {
 public:
  Lstm(const Device& device, const nops_context_options& options);
  void run(const LstmParams& params, Buffer scratch, cudaStream_t stream);
  [[nodiscard]] const char* blas_description() const { return cublas_.description(); }

 private:
  Device device_;
  bool persistent_;
  Cublas cublas_;
};

}  // namespace nops::cuda
