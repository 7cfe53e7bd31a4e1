// The backends that every operation test loops over.
//
// NATIVEOPS_TEST_BACKENDS picks some by a comma-separated list of name prefixes, such as
// "avx2,cuda/persistent". NATIVEOPS_TEST_SLOW=1 keeps them all to fewer random cases.
#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "nativeops/nativeops.h"

namespace nops::test {

// Where a backend's tensors live.
class Device {
 public:
  virtual ~Device() = default;
  [[nodiscard]] virtual int32_t memory() const = 0;  // NOPS_MEMORY_*
  [[nodiscard]] virtual bool slow() const { return false; }
  virtual void* stream() { return nullptr; }
  virtual char* allocate(size_t bytes) = 0;
  virtual void release(char* data, size_t bytes) = 0;
  virtual void upload(char* data, const void* host, size_t bytes) = 0;
  virtual void download(void* host, const char* data, size_t bytes) = 0;
  // Makes a run call and waits until its work is done.
  virtual nops_status enqueue(const std::function<nops_status()>& run) { return run(); }
};

// Its allocations end at an unmapped page.
Device& host_device();
// Null unless the tests were built with CUDA and a GPU can be used.
Device* cuda_device();

struct Backend {
  std::string name;  // "avx2/3" is that SIMD path with three threads
  nops_context_options options{};
  Device* device = nullptr;

  [[nodiscard]] bool on_cpu() const { return options.backend == NOPS_BACKEND_CPU; }
  // Whether the two may differ in their thread counts only.
  [[nodiscard]] bool same_kernels(const Backend& other) const {
    return options.backend == other.options.backend && options.simd == other.options.simd;
  }
};

// Each SIMD path at several thread counts, and CUDA once.
const std::vector<Backend>& backends();
// The same, with CUDA once for each LSTM path.
const std::vector<Backend>& lstm_backends();
// One of backends() for each SIMD path, and CUDA: for tests that threads do not bear on.
const std::vector<Backend>& kernel_backends();
// The best SIMD path, whatever was picked.
Backend cpu_backend(int32_t threads);

// Whether some backend is emulated, or else very slow.
bool slow_backends();
// The size of a [large] test: `full`, or a sixteenth of it on slow backends.
int32_t large(int32_t full);
// How many of `count` random cases to run.
int32_t random_cases(int32_t count);

using Context = std::unique_ptr<nops_context, void (*)(nops_context*)>;
Context make_context(const nops_context_options& options);

// Throws, with the library's message, unless the status is NOPS_OK.
void require_ok(nops_status status);

// A zeroed argument struct with its size set.
template <class Args>
Args zeroed() {
  Args args{};
  args.struct_size = sizeof(Args);
  return args;
}

}  // namespace nops::test
