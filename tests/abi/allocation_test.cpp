// A program of its own, since it replaces glibc's allocator to see who calls it.
#include <dlfcn.h>
#include <malloc.h>

#include <algorithm>
#include <atomic>
#include <cerrno>

#include "tests/core/entry_points.h"
#include "tests/fsa/builders/calls.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace {

struct Allocation {
  void* caller;
  size_t bytes;
};
constexpr size_t kMostRecorded = 4096;
Allocation recorded[kMostRecorded];
std::atomic<size_t> recorded_count{0};
std::atomic<bool> recording{false};

void record(void* caller, size_t bytes) {
  if (!recording) return;
  const size_t index = recorded_count++;
  if (index < kMostRecorded) recorded[index] = {caller, bytes};
}

}  // namespace

extern "C" {
void* __libc_malloc(size_t bytes);
void* __libc_calloc(size_t count, size_t bytes);
void* __libc_realloc(void* data, size_t bytes);
void* __libc_memalign(size_t alignment, size_t bytes);

#define NOPS_RECORD(bytes) record(__builtin_return_address(0), bytes)
void* malloc(size_t bytes) noexcept { return NOPS_RECORD(bytes), __libc_malloc(bytes); }
void* calloc(size_t count, size_t bytes) noexcept {
  return NOPS_RECORD(count * bytes), __libc_calloc(count, bytes);
}
void* realloc(void* data, size_t bytes) noexcept {
  return NOPS_RECORD(bytes), __libc_realloc(data, bytes);
}
void* memalign(size_t alignment, size_t bytes) noexcept {
  return NOPS_RECORD(bytes), __libc_memalign(alignment, bytes);
}
void* aligned_alloc(size_t alignment, size_t bytes) noexcept {
  return NOPS_RECORD(bytes), __libc_memalign(alignment, bytes);
}
int posix_memalign(void** data, size_t alignment, size_t bytes) noexcept {
  NOPS_RECORD(bytes);
  *data = __libc_memalign(alignment, bytes);
  return *data == nullptr ? ENOMEM : 0;
}
}

namespace nops::test {
namespace {

// The sizes of what `body` allocates, but for OpenMP's teams and the loader's storage for threads.
std::vector<size_t> allocations(const std::function<void()>& body) {
  recorded_count = 0;
  recording = true;
  body();
  recording = false;
  REQUIRE(recorded_count <= kMostRecorded);
  std::vector<size_t> sizes;
  for (size_t i = 0; i < recorded_count; ++i) {
    Dl_info info{};
    const std::string file = dladdr(recorded[i].caller, &info) != 0 ? info.dli_fname : "";
    if (file.find("omp.so") == std::string::npos && file.find("/ld-") == std::string::npos) {
      sizes.push_back(recorded[i].bytes);
    }
  }
  return sizes;
}

size_t heap_bytes() {
  const struct mallinfo2 heap = mallinfo2();
  return heap.uordblks + heap.hblkhd;
}

TEST_CASE("allocation: the recorder sees the library's allocations") {
  const nops_context_options options = cpu_backend(1).options;
  CHECK_FALSE(allocations([&] { make_context(options); }).empty());
}

TEST_CASE("allocation: run calls and size queries allocate nothing") {
  for (const Backend& backend : backends()) {
    for (const int32_t scale : {1, 8}) {
      if (scale > 1 && backend.options.threads > 2) continue;
      for (const EntryPoint& entry : entry_points(backend, scale)) {
        if (entry.kind == EntryPoint::Kind::kBuilder) continue;
        for (const double share : {0, 1}) {
          Call call = entry.make({.scratch_share = share});
          INFO(call.origin());
          nops_status status = NOPS_ERROR_INTERNAL;
          const std::vector<size_t> made = allocations([&] {
            call.sizes();
            status = call.run();
          });
          CAPTURE(made);
          CHECK(made.empty());
          require_ok(status);
        }
      }
    }
  }
}

TEST_CASE("allocation: 1,000 calls and 1,000 refused calls leave memory flat") {
  for (const EntryPoint& entry : entry_points(cpu_backend(2))) {
    Call good = entry.make({});
    Call bad = entry.make({});
    bad.arguments().front().tensor->rank = 4;
    const nops_context_options options = cpu_backend(2).options;
    int32_t surprises = 0;
    const auto repeat = [&](int32_t count) {
      for (int32_t n = 0; n < count; ++n) {
        surprises += good.run() != NOPS_OK || bad.run() != NOPS_ERROR_SHAPE ? 1 : 0;
        make_context(options);
      }
    };
    const auto mapped_pages = [] { return std::stoll(read_file("/proc/self/statm")); };
    repeat(20);
    const int64_t pages_before = mapped_pages();
    const size_t heap_before = heap_bytes();
    repeat(1000);
    const size_t heap_after = heap_bytes();
    INFO(good.origin());
    CHECK(heap_after < heap_before + 8000);  // less than the smallest allocation in each call
    CHECK(mapped_pages() < pages_before + 500);
    CHECK(surprises == 0);
  }
}

TEST_CASE("allocation: a refusal for size, and huge state numbers, allocate nothing large") {
  const auto largest = [](const std::function<void()>& body) {
    const std::vector<size_t> sizes = allocations(body);
    return sizes.empty() ? 0 : *std::max_element(sizes.begin(), sizes.end());
  };
  CHECK(largest([] {
          expect_count_refused(staircase_fsa({ints({100000})}), NOPS_ERROR_TOO_LARGE, {});
        }) < 100000);
  CHECK(largest([] {
          const Automata read = built(read_fsa("2147483647 7 1 1\n7 2147483646 1 1\n2147483646"));
          prepare(built(join_fsas({read, read})));
        }) < 100000);
  std::string chain;  // each state gets the loops of all that follow it
  for (int32_t s = 0; s < 50000; ++s) {
    const std::string from = std::to_string(s) + " ";
    chain.append(from).append(std::to_string(s + 1)).append(" 0 0\n");
    chain.append(from).append(from).append("1 1\n");
  }
  Call call = read_fsa(chain + "50000\n");
  auto args = *call.args<nops_read_fsa_args>();
  args.epsilons = NOPS_EPSILONS_SUM;
  CHECK(largest([&] {
          nops_fsa_counts counts{};
          expect_error(nops_read_fsa_count(&args, &counts), NOPS_ERROR_TOO_LARGE, {"edges"});
        }) < 10'000'000);
}

TEST_CASE("allocation: use on the CPU loads no CUDA library") {
  for (const EntryPoint& entry : entry_points(cpu_backend(2))) entry.make({}).results();
  const std::string maps = read_file("/proc/self/maps");
  CHECK(maps.find("libnativeops") != std::string::npos);
  CHECK(maps.find("libcuda") == std::string::npos);
  CHECK(maps.find("libcublas") == std::string::npos);
}

}  // namespace
}  // namespace nops::test
