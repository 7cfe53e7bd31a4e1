#include "src/cpu/memory_limit.h"

#include <pthread.h>
#include <sys/mman.h>
#include <sys/resource.h>

#include <algorithm>
#include <cstdlib>
#include <cstring>

namespace nops::cpu {
namespace {

// A worker's stack is the system's default, or OMP_STACKSIZE: a number of KiB, or of B, K, M or G.
size_t worker_stack_bytes() {
  pthread_attr_t defaults;
  size_t bytes = 0;
  pthread_attr_init(&defaults);
  pthread_attr_getstacksize(&defaults, &bytes);
  pthread_attr_destroy(&defaults);
  const char* setting = std::getenv("OMP_STACKSIZE");
  if (setting == nullptr) return bytes;
  const auto has = [&](const char* unit) { return std::strpbrk(setting, unit) != nullptr; };
  const int shift = has("Gg") ? 30 : has("Mm") ? 20 : has("Bb") ? 0 : 10;
  return std::max<size_t>(bytes, std::strtoull(setting, nullptr, 10) << shift);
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

int32_t threads_with_room(int32_t threads) {
  static const size_t stack_bytes = worker_stack_bytes();
  while (threads > 1 && !can_map(2 * stack_bytes * (threads - 1))) threads /= 2;
  return threads;
}

}  // namespace nops::cpu
