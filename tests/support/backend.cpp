#include "tests/support/backend.h"

#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <cstring>
#include <sstream>
#include <stdexcept>

#include "tests/support/array.h"

namespace nops::test {
namespace {

class HostDevice : public Device {
 public:
  [[nodiscard]] int32_t memory() const override { return NOPS_MEMORY_HOST; }

  char* allocate(size_t bytes) override {
    void* mapping = mmap(nullptr, whole_pages(bytes) + 2 * page_, PROT_NONE,
                         MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (mapping == MAP_FAILED) throw std::bad_alloc();
    char* first = static_cast<char*>(mapping) + page_;
    if (bytes == 0) return first;  // qemu refuses to protect no pages
    if (mprotect(first, whole_pages(bytes), PROT_READ | PROT_WRITE) != 0) throw std::bad_alloc();
    return first + whole_pages(bytes) - bytes;
  }
  void release(char* data, size_t bytes) override {
    munmap(data + bytes - whole_pages(bytes) - page_, whole_pages(bytes) + 2 * page_);
  }
  void upload(char* data, const void* host, size_t bytes) override {
    std::memcpy(data, host, bytes);
  }
  void download(void* host, const char* data, size_t bytes) override {
    std::memcpy(host, data, bytes);
  }

 private:
  [[nodiscard]] size_t whole_pages(size_t bytes) const {
    return (bytes + page_ - 1) / page_ * page_;
  }
  size_t page_ = sysconf(_SC_PAGESIZE);
};

std::vector<Backend> available_backends() {
  struct Path {
    const char* name;
    int32_t simd;
    std::vector<int32_t> threads;
  };
  std::vector<Backend> all;
  for (const Path& path :
       {Path{"scalar", NOPS_SIMD_SCALAR, {1, 3}}, Path{"avx2", NOPS_SIMD_AVX2, {1, 2, 5, 17}},
        Path{"avx512", NOPS_SIMD_AVX512, {1, 2, 3, 17}}, Path{"neon", NOPS_SIMD_NEON, {1, 2, 5}}}) {
    if (nops_simd_supported(path.simd) == 0) continue;
    for (const int32_t threads : path.threads) {
      Backend& backend = all.emplace_back(cpu_backend(threads));
      backend.name = path.name + ("/" + std::to_string(threads));
      backend.options.simd = path.simd;
    }
  }
  if (cuda_device() == nullptr) return all;
  for (const int32_t path : {NOPS_LSTM_PATH_PER_FRAME, NOPS_LSTM_PATH_PERSISTENT}) {
    Backend& backend = all.emplace_back();
    backend.name = path == NOPS_LSTM_PATH_PER_FRAME ? "cuda/per-frame" : "cuda/persistent";
    backend.options = zeroed<nops_context_options>();
    backend.options.backend = NOPS_BACKEND_CUDA;
    backend.options.lstm_path = path;
    backend.device = cuda_device();
  }
  return all;
}

std::vector<Backend> picked_backends() {
  std::vector<Backend> all = available_backends();
  std::istringstream list(environment("NATIVEOPS_TEST_BACKENDS"));
  std::vector<Backend> picked;
  for (std::string prefix; std::getline(list, prefix, ',');) {
    const size_t before = picked.size();
    for (const Backend& backend : all) {
      if (backend.name == prefix || backend.name.starts_with(prefix + "/")) {
        picked.push_back(backend);
      }
    }
    if (picked.size() == before) {
      throw std::runtime_error("NATIVEOPS_TEST_BACKENDS: this machine cannot run " + prefix);
    }
  }
  return picked.empty() ? all : picked;
}

// Drops each backend that repeats the kernels of the one before, unless it is a CPU's and
// `keep_threads` is set.
std::vector<Backend> distinct_backends(bool keep_threads) {
  std::vector<Backend> kept;
  for (const Backend& backend : lstm_backends()) {
    if (kept.empty() || !kept.back().same_kernels(backend) || (keep_threads && backend.on_cpu())) {
      kept.push_back(backend);
    }
  }
  return kept;
}

}  // namespace

Device& host_device() {
  static HostDevice device;
  return device;
}

const std::vector<Backend>& lstm_backends() {
  static const std::vector<Backend> list = picked_backends();
  return list;
}

const std::vector<Backend>& backends() {
  static const std::vector<Backend> list = distinct_backends(true);
  return list;
}

const std::vector<Backend>& kernel_backends() {
  static const std::vector<Backend> list = distinct_backends(false);
  return list;
}

Backend cpu_backend(int32_t threads) {
  Backend backend{"cpu/" + std::to_string(threads), zeroed<nops_context_options>(), &host_device()};
  backend.options.threads = threads;
  return backend;
}

bool slow_backends() {
  return environment("NATIVEOPS_TEST_SLOW") == "1" ||
         std::any_of(backends().begin(), backends().end(),
                     [](const Backend& backend) { return backend.device->slow(); });
}

int32_t large(int32_t full) { return slow_backends() ? full / 16 : full; }

int32_t random_cases(int32_t count) { return slow_backends() ? (count + 3) / 4 : count; }

Context make_context(const nops_context_options& options) {
  nops_context* context = nullptr;
  require_ok(nops_context_create(&options, &context));
  return {context, nops_context_destroy};
}

void require_ok(nops_status status) {
  if (status == NOPS_OK) return;
  throw std::runtime_error(std::string(nops_status_name(status)) + ": " + nops_last_error());
}

}  // namespace nops::test
