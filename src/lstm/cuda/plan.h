// The LSTM on CUDA: the layout of its buffers, and the order of its kernels and matrix products.
#pragma once

#include "kernels/core/cuda/launch.h"
#include "src/core/backend.h"
#include "src/core/cuda/cublas.h"
#include "src/core/cuda/report.h"

namespace nops::cuda {

ScratchSizes lstm_scratch_sizes(LstmCalls calls);

// The device must be current whenever one is created, run or destroyed.
class Lstm {
 public:
  Lstm(const Device& device, const nops_context_options& options);
  void run(LstmCalls calls, Buffer scratch, cudaStream_t stream, Report& report);
  void abandon() { cublas_.abandon(); }
  [[nodiscard]] const char* blas_description() const { return cublas_.description(); }

 private:
  Device device_;
  bool persistent_;
  Cublas cublas_;
};

}  // namespace nops::cuda
