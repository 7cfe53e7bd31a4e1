// Streams, graphs and copies. Work waits in its stream until something synchronises, so a result
// that is read too early is wrong here as it is on a GPU. The default stream and the blocking ones
// share a queue.
#include <algorithm>
#include <cfenv>
#include <chrono>
#include <set>
#include <vector>

#include "tests/emulator/emulator.h"
#include "tests/emulator/memory.h"

using Queue = std::vector<std::function<void()>>;

struct CUgraph_st {
  Queue work;
};

struct CUstream_st {
  bool blocking = true;
  Queue pending;
  CUgraph_st* capture = nullptr;
};

struct CUevent_st {
  cudaStream_t stream = nullptr;
  std::chrono::steady_clock::time_point reached;
};

namespace emu {
namespace {

// A GPU's queue is finite too.
constexpr size_t kMostPending = 4096;

thread_local cudaStreamCaptureMode thread_capture_mode = cudaStreamCaptureModeGlobal;

struct Streams {
  CUstream_st legacy;
  std::set<cudaStream_t> created;
};

// Never destroyed: static objects elsewhere may free device memory at exit.
Streams& streams() {
  static auto* const all = new Streams;
  return *all;
}

CUstream_st& resolve(cudaStream_t stream) {
  if (stream == nullptr) return streams().legacy;
  if (!streams().created.contains(stream)) fault("the stream ", stream, " does not exist");
  return *stream;
}

Queue& queue_of(CUstream_st& stream) {
  return stream.blocking ? streams().legacy.pending : stream.pending;
}

void drain(Queue& queue) {
  if (queue.empty()) return;
  const DeviceAccess access;
  // A GPU does not share the host's rounding and denormal modes.
  std::fenv_t host_mode;
  std::fegetenv(&host_mode);
  std::fesetenv(FE_DFL_ENV);
  for (const auto& work : queue) work();
  std::fesetenv(&host_mode);
  queue.clear();
}

cudaError_t synchronize(const char* call, cudaStream_t handle) {
  RunCall::forbid(call);
  CUstream_st& stream = resolve(handle);
  if (stream.capture != nullptr) return failed(cudaErrorStreamCaptureUnsupported);
  drain(queue_of(stream));
  return cudaSuccess;
}

cudaError_t synchronize_all(const char* call) {
  for (cudaStream_t stream : streams().created) {
    if (const cudaError_t code = synchronize(call, stream); code != cudaSuccess) return code;
  }
  return synchronize(call, nullptr);
}

// Host memory is pageable, so a copy from or to it waits for the stream.
cudaError_t copy_with_host(void* to, const void* from, size_t bytes, bool to_host,
                           cudaStream_t stream) {
  const void* device_side = to_host ? from : to;
  require_device_memory("the device side of a copy", device_side, bytes);
  if (is_device_memory(to_host ? to : from)) fault("the host side of a copy is device memory");
  const cudaError_t code = synchronize("a copy with the host", stream);
  if (code != cudaSuccess) return code;
  const DeviceAccess access(device_side);
  std::memcpy(to, from, bytes);
  return cudaSuccess;
}

}  // namespace

bool may_allocate() {
  const auto guard = lock();
  const auto is_captured = [](cudaStream_t stream) { return stream->capture != nullptr; };
  return thread_capture_mode == cudaStreamCaptureModeRelaxed ||
         std::ranges::none_of(streams().created, is_captured);
}

void enqueue(const char* call, cudaStream_t stream, std::function<void()> work) {
  RunCall::check_stream(call, stream);
  CUstream_st& target = resolve(stream);
  if (target.capture != nullptr) return target.capture->work.push_back(std::move(work));
  Queue& queue = queue_of(target);
  queue.push_back(std::move(work));
  if (queue.size() == kMostPending) drain(queue);
}

}  // namespace emu

cudaError_t cudaMalloc(void** pointer, size_t bytes) {
  const auto guard = emu::lock();
  emu::RunCall::forbid("cudaMalloc");
  *pointer = bytes == 0 ? nullptr : emu::allocate(bytes);
  return *pointer != nullptr || bytes == 0 ? cudaSuccess : emu::failed(cudaErrorMemoryAllocation);
}

cudaError_t cudaFree(void* pointer) {
  const auto guard = emu::lock();
  const cudaError_t code = emu::synchronize_all("cudaFree");
  if (code != cudaSuccess || pointer == nullptr) return code;
  return emu::release(pointer) ? cudaSuccess : emu::failed(cudaErrorInvalidValue);
}

cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  emu::RunCall::forbid("cudaMemcpy");
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}

cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind kind,
                            cudaStream_t stream) {
  const auto guard = emu::lock();
  if (bytes == 0) return cudaSuccess;
  if (kind != cudaMemcpyDeviceToDevice) {
    return emu::copy_with_host(to, from, bytes, kind == cudaMemcpyDeviceToHost, stream);
  }
  emu::require_device_memory("the source of a copy", from, bytes);
  emu::require_device_memory("the target of a copy", to, bytes);
  emu::enqueue("a copy", stream, [=] { std::memcpy(to, from, bytes); });
  return cudaSuccess;
}

cudaError_t cudaMemset(void* to, int value, size_t bytes) {
  emu::RunCall::forbid("cudaMemset");
  return cudaMemsetAsync(to, value, bytes, nullptr);
}

cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  const auto guard = emu::lock();
  if (bytes == 0) return cudaSuccess;
  emu::require_device_memory("the target of a memset", to, bytes);
  emu::enqueue("a memset", stream, [=] { std::memset(to, value, bytes); });
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) {
  return cudaStreamCreateWithFlags(stream, cudaStreamDefault);
}

cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) {
  const auto guard = emu::lock();
  emu::RunCall::forbid("cudaStreamCreate");
  *stream = new CUstream_st;
  (*stream)->blocking = flags != cudaStreamNonBlocking;
  emu::streams().created.insert(*stream);
  return cudaSuccess;
}

cudaError_t cudaStreamDestroy(cudaStream_t stream) {
  const auto guard = emu::lock();
  const cudaError_t code = emu::synchronize("cudaStreamDestroy", stream);
  if (code != cudaSuccess) return code;
  emu::streams().created.erase(stream);
  delete stream;
  return cudaSuccess;
}

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  const auto guard = emu::lock();
  return emu::synchronize("cudaStreamSynchronize", stream);
}

cudaError_t cudaDeviceSynchronize() {
  const auto guard = emu::lock();
  return emu::synchronize_all("cudaDeviceSynchronize");
}

cudaError_t cudaEventCreate(cudaEvent_t* event) {
  emu::RunCall::forbid("cudaEventCreate");
  *event = new CUevent_st;
  return cudaSuccess;
}

cudaError_t cudaEventDestroy(cudaEvent_t event) {
  const cudaError_t code = cudaEventSynchronize(event);
  delete event;
  return code;
}

cudaError_t cudaEventRecord(cudaEvent_t event, cudaStream_t stream) {
  const auto guard = emu::lock();
  event->stream = stream;
  emu::enqueue("an event", stream, [=] { event->reached = std::chrono::steady_clock::now(); });
  return cudaSuccess;
}

cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaStreamSynchronize(event->stream); }

cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t stop) {
  *milliseconds = std::chrono::duration<float, std::milli>(stop->reached - start->reached).count();
  return cudaSuccess;
}

cudaError_t cudaThreadExchangeStreamCaptureMode(cudaStreamCaptureMode* mode) {
  std::swap(*mode, emu::thread_capture_mode);
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, cudaStreamCaptureStatus* status) {
  const auto guard = emu::lock();
  const bool capturing = emu::resolve(stream).capture != nullptr;
  *status = capturing ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone;
  return cudaSuccess;
}

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, cudaStreamCaptureMode /*mode*/) {
  const auto guard = emu::lock();
  if (stream == nullptr) return emu::failed(cudaErrorStreamCaptureUnsupported);
  if (emu::resolve(stream).capture != nullptr) return emu::failed(cudaErrorIllegalState);
  stream->capture = new CUgraph_st;
  return cudaSuccess;
}

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  const auto guard = emu::lock();
  *graph = std::exchange(emu::resolve(stream).capture, nullptr);
  return *graph != nullptr ? cudaSuccess : emu::failed(cudaErrorIllegalState);
}

cudaError_t cudaGraphInstantiate(cudaGraphExec_t* executable, cudaGraph_t graph,
                                 unsigned long long /*flags*/) {
  *executable = new CUgraph_st(*graph);
  return cudaSuccess;
}

cudaError_t cudaGraphLaunch(cudaGraphExec_t executable, cudaStream_t stream) {
  const auto guard = emu::lock();
  for (const auto& work : executable->work) emu::enqueue("a graph launch", stream, work);
  return cudaSuccess;
}

cudaError_t cudaGraphExecDestroy(cudaGraphExec_t executable) {
  return cudaGraphDestroy(executable);
}

cudaError_t cudaGraphDestroy(cudaGraph_t graph) {
  delete graph;
  return cudaSuccess;
}
