// How every kernel is launched. There is no <<<>>> syntax and no static shared memory, so the
// kernel sources also compile as host C++ against stand-ins for the CUDA headers.
#pragma once

#include <cuda_runtime.h>

#include <algorithm>
#include <cstdint>
#include <type_traits>

#include "kernels/core/views.h"

namespace nops::cuda {

inline constexpr int kWarp = 32;
inline constexpr unsigned kAllLanes = 0xffffffffU;
// What a block gets on every GPU without asking for more.
inline constexpr int64_t kDefaultSharedBytes = int64_t{48} * 1024;

// What launches are sized by.
struct Device {
  int ordinal = 0;
  int multiprocessors = 0;
  int64_t shared_bytes_per_block = 0;  // the most that a kernel may ask for
  bool cooperative = false;
};

// Thrown for a failed CUDA call. The backend turns it into an Error.
struct Failure {
  cudaError_t code;
  const char* doing;
};

inline void check(cudaError_t code, const char* doing) {
  if (code != cudaSuccess) throw Failure{code, doing};
}

// The block's shared memory, 16-byte aligned.
#if defined(__CUDACC__)
__device__ __forceinline__ char* shared_memory() {
  extern __shared__ __align__(16) char dynamic_shared[];
  return dynamic_shared;
}
#else
char* shared_memory();
#endif

// The attribute belongs to the kernel, not to the launch. It is always set to the device's limit,
// so that calls on other threads cannot lower it under this one.
template <class... Params>
void allow_shared_bytes(void (*kernel)(Params...), int64_t shared_bytes) {
  if (shared_bytes <= kDefaultSharedBytes) return;
  int device = 0;
  int limit = 0;
  check(cudaGetDevice(&device), "finding the current device");
  check(cudaDeviceGetAttribute(&limit, cudaDevAttrMaxSharedMemoryPerBlockOptin, device),
        "reading the shared memory limit");
  check(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
        "raising a kernel's shared memory limit");
}

// Arguments convert to the kernel's parameter types. An empty grid is not launched.
template <class... Params>
void launch(void (*kernel)(Params...), dim3 grid, dim3 block, int64_t shared_bytes,
            cudaStream_t stream, std::type_identity_t<Params>... args) {
  if (grid.x == 0 || grid.y == 0 || grid.z == 0) return;
  allow_shared_bytes(kernel, shared_bytes);
  void* pointers[] = {&args..., nullptr};
  check(cudaLaunchKernel(kernel, grid, block, pointers, static_cast<size_t>(shared_bytes), stream),
        "launching a kernel");
}

// For kernels that call grid.sync(). The grid may not exceed resident_blocks().
template <class... Params>
void launch_cooperative(void (*kernel)(Params...), dim3 grid, dim3 block, int64_t shared_bytes,
                        cudaStream_t stream, std::type_identity_t<Params>... args) {
  allow_shared_bytes(kernel, shared_bytes);
  void* pointers[] = {&args..., nullptr};
  check(cudaLaunchCooperativeKernel(kernel, grid, block, pointers,
                                    static_cast<size_t>(shared_bytes), stream),
        "launching a cooperative kernel");
}

// How many blocks of a kernel the device runs at once.
template <class... Params>
int64_t resident_blocks(const Device& device, void (*kernel)(Params...), int threads,
                        int64_t shared_bytes) {
  if (shared_bytes > device.shared_bytes_per_block) return 0;
  allow_shared_bytes(kernel, shared_bytes);
  int each = 0;
  check(cudaOccupancyMaxActiveBlocksPerMultiprocessor(&each, kernel, threads,
                                                      static_cast<size_t>(shared_bytes)),
        "querying a kernel's occupancy");
  return int64_t{each} * device.multiprocessors;
}

// The grid of a kernel that strides over its items: enough to fill the device, and no more.
inline unsigned strided_grid(const Device& device, int64_t items, int64_t items_per_block) {
  return static_cast<unsigned>(
      std::min(ceil_div(items, items_per_block), int64_t{32} * device.multiprocessors));
}

}  // namespace nops::cuda
