// The scratch that each thread keeps for its next call, whose pages are then mapped already.
#pragma once

#include <sys/mman.h>

#include <utility>

#include "python/shims/call.h"

namespace nops::shim {

struct HostScratch {
  void* pages = nullptr;
  size_t bytes = 0;

  void release() {
    if (bytes > 0) munmap(pages, std::exchange(bytes, 0));
  }
  ~HostScratch() { release(); }
};
inline thread_local HostScratch kept_scratch;

inline void release_host_scratch() { kept_scratch.release(); }

inline void* host_scratch(int64_t bytes) {
  constexpr size_t kHugePage = 2 << 20;
  HostScratch& kept = kept_scratch;
  if (bytes + kHugePage > kept.bytes) {
    kept.release();
    // Untouched pages cost nothing, and the headroom spares slowly growing calls new faults.
    const size_t size = (bytes + bytes / 4) / kHugePage * kHugePage + 2 * kHugePage;
    kept.pages = mmap(nullptr, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (kept.pages == MAP_FAILED) {  // NOLINT(performance-no-int-to-ptr)
      throw Error(NOPS_ERROR_OUT_OF_MEMORY,
                  "cannot allocate " + std::to_string(bytes) + " bytes of scratch");
    }
    kept.bytes = size;
    madvise(kept.pages, size, MADV_HUGEPAGE);
  }
  void* first = kept.pages;
  size_t room = kept.bytes;
  return std::align(kHugePage, bytes, first, room);
}

}  // namespace nops::shim
