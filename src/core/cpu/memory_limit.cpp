#include "src/core/cpu/memory_limit.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace nops::cpu {
namespace {

// A worker's stack is the system's default, or what a variable says: a number of KiB, or of B, K, M
// or G.
size_t worker_stack_bytes() {
  pthread_attr_t defaults;
  size_t bytes = 0;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &bytes);
  pthread_attr_destroy(&defaults);
  for (const char* name : {"OMP_STACKSIZE", "GOMP_STACKSIZE", "KMP_STACKSIZE"}) {
    const char* setting = std::getenv(name);
    if (setting == nullptr) continue;
    const auto has = [&](const char* unit) { return std::strpbrk(setting, unit) != nullptr; };
    const int shift = has("Gg") ? 30 : has("Mm") ? 20 : has("Kk") || !has("Bb") ? 10 : 0;
    bytes = std::max<size_t>(bytes, std::strtoull(setting, nullptr, 10) << shift);
  }
  return bytes;
}

bool can_map(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE,
                     MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return pages != MAP_FAILED && munmap(pages, bytes) == 0;
}

}  // namespace

bool memory_is_limited() {
  const auto is_limited = [](auto resource) {
    rlimit limit{};
    return getrlimit(resource, &limit) == 0 && limit.rlim_cur != RLIM_INFINITY;
  };
  return is_limited(RLIMIT_AS) || is_limited(RLIMIT_DATA);
}

int32_t threads_with_room(int32_t threads, bool workers_allocate) {
  constexpr size_t kMallocArenaBytes = size_t{64} << 20;  // glibc maps one for such a thread
  const size_t each = worker_stack_bytes() + (workers_allocate ? kMallocArenaBytes : 0);
  while (threads > 1 && !can_map(2 * each * (threads - 1))) threads /= 2;
  return threads;
}

}  // namespace nops::cpu
