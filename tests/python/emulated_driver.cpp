// The few functions of the CUDA driver that the Python package calls, on the emulator's runtime.
// Like the real ones, those that need a current context fail without one.
#include <cuda_runtime.h>

#include <cstddef>
#include <vector>

namespace {

constexpr int kInvalidDevice = 101;
constexpr int kInvalidContext = 201;

int primary_context = 0;
thread_local std::vector<void*> context_stack;

bool has_context() { return !context_stack.empty() && context_stack.back() == &primary_context; }

}  // namespace

// A CUdeviceptr is passed like a pointer.
extern "C" {

int cuInit(unsigned /*flags*/) { return 0; }

int cuGetErrorString(int /*error*/, const char** text) {
  *text = "the emulated driver refused";
  return 0;
}

int cuDeviceGet(int* device, int ordinal) {
  *device = ordinal;
  return ordinal == 0 ? 0 : kInvalidDevice;
}

int cuDevicePrimaryCtxRetain(void** context, int /*device*/) {
  *context = &primary_context;
  return 0;
}

int cuCtxPushCurrent_v2(void* context) {
  context_stack.push_back(context);
  return 0;
}

int cuCtxPopCurrent_v2(void** context) {
  if (context_stack.empty()) return kInvalidContext;
  *context = context_stack.back();
  context_stack.pop_back();
  return 0;
}

int cuCtxSynchronize() { return has_context() ? cudaDeviceSynchronize() : kInvalidContext; }

int cuStreamCreate(cudaStream_t* stream, unsigned flags) {
  return cudaStreamCreateWithFlags(stream, flags);
}

int cuStreamSynchronize(cudaStream_t stream) { return cudaStreamSynchronize(stream); }

int cuMemAlloc_v2(void** address, size_t bytes) {
  return has_context() ? cudaMalloc(address, bytes) : kInvalidContext;
}

int cuMemFree_v2(void* address) { return has_context() ? cudaFree(address) : kInvalidContext; }

int cuMemcpyHtoD_v2(void* to, const void* from, size_t bytes) {
  return has_context() ? cudaMemcpy(to, from, bytes, cudaMemcpyHostToDevice) : kInvalidContext;
}

int cuMemcpyDtoH_v2(void* to, const void* from, size_t bytes) {
  return has_context() ? cudaMemcpy(to, from, bytes, cudaMemcpyDeviceToHost) : kInvalidContext;
}

}  // extern "C"
