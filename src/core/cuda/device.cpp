#include "src/core/cuda/device.h"

#include <dlfcn.h>

#include "kernels/core/cuda/probe.h"
#include "src/core/error.h"

namespace nops::cuda {
namespace {

// CUDA reports a missing driver as one that is too old.
bool driver_is_installed() {
  void* driver = dlopen("libcuda.so.1", RTLD_LAZY | RTLD_LOCAL);
  if (driver != nullptr) dlclose(driver);
  return driver != nullptr;
}

std::string version_text(int version) { return concat(version / 1000, ".", version % 1000 / 10); }

bool means_no_code(cudaError_t code) {
  return code == cudaErrorNoKernelImageForDevice || code == cudaErrorInvalidDeviceFunction ||
         code == cudaErrorUnsupportedPtxVersion;
}

}  // namespace

void report(const Failure& failure) {
  static_cast<void>(cudaGetLastError());
  fail(failure.code == cudaErrorMemoryAllocation ? NOPS_ERROR_OUT_OF_MEMORY : NOPS_ERROR_DEVICE,
       "CUDA failed while ", failure.doing, ": ", cudaGetErrorString(failure.code), " (",
       cudaGetErrorName(failure.code), ")");
}

int count_devices() {
  int count = 0;
  const cudaError_t code = cudaGetDeviceCount(&count);
  if (code == cudaSuccess && count > 0) return count;
  static_cast<void>(cudaGetLastError());
  if (code == cudaSuccess || code == cudaErrorNoDevice) {
    fail(NOPS_ERROR_NO_DEVICE,
         "no CUDA device: the driver is installed but sees no GPU (check CUDA_VISIBLE_DEVICES)");
  }
  if (code == cudaErrorInsufficientDriver) {
    if (!driver_is_installed()) {
      fail(NOPS_ERROR_NO_DEVICE, "no NVIDIA driver: libcuda.so.1 cannot be loaded");
    }
    int version = 0;
    static_cast<void>(cudaDriverGetVersion(&version));
    fail(NOPS_ERROR_NO_DEVICE, "the NVIDIA driver is too old: it supports CUDA ",
         version_text(version), ", and this library was built with CUDA ",
         version_text(CUDART_VERSION));
  }
  fail(NOPS_ERROR_NO_DEVICE, "the NVIDIA driver cannot be used: ", cudaGetErrorString(code), " (",
       cudaGetErrorName(code), ")");
}

NamedDevice open_device(int ordinal) {
  const int count = count_devices();
  if (ordinal < 0 || ordinal >= count) {
    fail(NOPS_ERROR_NO_DEVICE, "no CUDA device ", ordinal, ": the ordinals here are 0..",
         count - 1);
  }
  cudaDeviceProp properties{};
  check(cudaGetDeviceProperties(&properties, ordinal), "reading the device's properties");

  const DeviceGuard guard(ordinal);
  const cudaError_t code = probe_device_code();
  if (means_no_code(code)) {
    static_cast<void>(cudaGetLastError());
    const int architecture = properties.major * 10 + properties.minor;
    fail(NOPS_ERROR_NO_DEVICE, "no code for the architecture of ", properties.name, " (sm_",
         architecture, ") in this build; rebuild with -Dgpu_archs=", architecture);
  }
  check(code, "loading the kernels");
  return {
      {ordinal, properties.multiProcessorCount,
       static_cast<int64_t>(properties.sharedMemPerBlockOptin), properties.cooperativeLaunch != 0},
      properties.name};
}

DeviceGuard::DeviceGuard(int ordinal) {
  check(cudaGetDevice(&previous_), "finding the current device");
  if (previous_ == ordinal) return;
  check(cudaSetDevice(ordinal), "switching to the context's device");
  switched_ = true;
}

DeviceGuard::~DeviceGuard() {
  if (switched_) static_cast<void>(cudaSetDevice(previous_));
}

}  // namespace nops::cuda
