#include "src/core/cpu/backend.h"

#include <cstring>

#include "src/core/cpu/threads.h"
#include "src/fsa/cpu/plan.h"
#include "src/lstm/cpu/plan.h"

namespace nops::cpu {

CpuBackend::CpuBackend(int32_t simd, int32_t threads)
    : path_(simd_path(simd)), blas_(blas_for(path_)), threads_(threads) {}

ScratchSizes CpuBackend::scratch_sizes(const LstmParams& params) const {
  return lstm_scratch_sizes(params);
}

ScratchSizes CpuBackend::scratch_sizes(const FsaParams& params) const {
  return fsa_scratch_sizes(params, path_.kernels, usable_threads(threads_));
}

void CpuBackend::run(const LstmParams& params, Buffer scratch, void* /*stream*/) {
  run_lstm(params, scratch, path_.kernels, blas_, usable_threads(threads_));
}

void CpuBackend::run(const FsaParams& params, Buffer scratch, void* /*stream*/) {
  run_fsa(params, scratch, path_.kernels, usable_threads(threads_));
}

void CpuBackend::read(void* host, const void* source, int64_t bytes, void* /*stream*/) {
  std::memcpy(host, source, bytes);
}

void CpuBackend::describe(nops_context_info& info) const {
  info.backend = NOPS_BACKEND_CPU;
  info.simd = path_.simd;
  info.threads = usable_threads(threads_);
  info.device_name = path_.name;
  info.blas = blas_.description.c_str();
}

}  // namespace nops::cpu
