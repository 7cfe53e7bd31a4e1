// The controls of the CUDA emulator, and what its parts share.
//
// Kernels are compiled as host C++ and run one thread at a time. What CUDA reports with an error
// code, the emulator does too. What is undefined on a GPU, or breaks the library's contract, is a
// fault: a message on stderr, then abort().
#pragma once

#include <cuda_runtime.h>

#include <cstdint>
#include <mutex>
#include <string>

#include "src/core/error.h"

namespace emu {

// The order in which the blocks of a grid, the warps of a block and the lanes of a warp run. Each
// runs as far as it can before the next one starts.
enum class Order { kForward, kReversed, kSeeded };

struct Machine {
  // From NATIVEOPS_EMULATOR_GPU: h100 (the default), t4 or tiny.
  cudaDeviceProp gpu{};
  // From NATIVEOPS_EMULATOR_ORDER: forward (the default), reversed, or a number as the seed.
  Order order = Order::kForward;
  uint64_t seed = 0;

  int driver_version = CUDART_VERSION;  // 0: no driver
  int devices = 1;
  bool has_code = true;
  bool has_cublas = true;
};

// Tests may change it while no work is pending.
Machine& machine();
cudaDeviceProp gpu_named(const std::string& name);

struct Counters {
  int64_t launches = 0;
  int64_t cooperative_launches = 0;
  int64_t matrix_products = 0;  // a batch counts once
  int64_t cublas_handles = 0;   // created, less destroyed
  int64_t grid_barriers = 0;    // counted as they are passed
};
// What has been enqueued so far.
Counters& counters();

// While one lives, its thread is inside a run call: it may only enqueue, on this stream and device.
class RunCall {
 public:
  RunCall(cudaStream_t stream, int device);
  ~RunCall();
  RunCall(const RunCall&) = delete;
  RunCall& operator=(const RunCall&) = delete;

  static void forbid(const char* call);
  static void check_stream(const char* call, cudaStream_t stream);

 private:
  cudaStream_t stream_;
  int device_;
};

[[noreturn]] void abort_with(const std::string& message);
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void fault(const Parts&... parts) {
  abort_with(nops::concat(parts...));
}

// Guards all of the emulator's state, and is held while kernels run.
[[nodiscard]] std::unique_lock<std::recursive_mutex> lock();
// Makes `code` this thread's last error, and returns it.
cudaError_t failed(cudaError_t code);
// Not while a stream is being captured, unless this thread's capture mode is relaxed.
bool may_allocate();
// Work runs when something waits for its stream.
void enqueue(const char* call, cudaStream_t stream, std::function<void()> work);

}  // namespace emu
