#include "tests/emulator/memory.h"

#include <sanitizer/asan_interface.h>
#include <sys/mman.h>
#include <unistd.h>

#include <algorithm>
#include <csignal>
#include <map>
#include <memory>
#include <new>

#include "tests/emulator/emulator.h"
#include "tests/emulator/grid.h"

namespace emu {
namespace {

struct Allocation {
  size_t bytes;
  std::unique_ptr<GuardedPages> pages;
};
using Allocations = std::map<uintptr_t, Allocation>;

// Never destroyed: static objects elsewhere may free device memory at exit.
Allocations& allocations() {
  static auto* const all = new Allocations;
  return *all;
}

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }
size_t round_up(size_t n, size_t unit) { return (n + unit - 1) / unit * unit; }

Allocation* holding(const void* pointer, size_t bytes) {
  const auto address = reinterpret_cast<uintptr_t>(pointer);
  auto found = allocations().upper_bound(address);
  if (found == allocations().begin()) return nullptr;
  auto& [first, allocation] = *--found;
  const bool inside = bytes <= allocation.bytes && address - first <= allocation.bytes - bytes;
  return inside ? &allocation : nullptr;
}

struct sigaction previous_handler;

// Not async-signal-safe, which is tolerable on the way to abort().
void explain_segfault(int signal, siginfo_t* info, void* /*context*/) {
  if (kernel_is_running()) fault("a kernel's access at ", info->si_addr, " is out of bounds");
  if (is_device_memory(info->si_addr)) fault("host code touched device memory at ", info->si_addr);
  sigaction(signal, &previous_handler, nullptr);
}

// Catch2 puts in a handler of its own for every test case.
void watch_for_segfaults() {
  struct sigaction handler {};
  handler.sa_sigaction = explain_segfault;
  handler.sa_flags = SA_SIGINFO;
  struct sigaction replaced {};
  sigaction(SIGSEGV, &handler, &replaced);
  if (replaced.sa_sigaction != explain_segfault) previous_handler = replaced;
}

}  // namespace

__attribute__((no_sanitize("address", "undefined"))) void poison(void* data, size_t bytes) {
  auto* words = static_cast<uint32_t*>(data);
  for (size_t i = 0; i < bytes / sizeof kPoison; ++i) words[i] = kPoison;
}

char* map_pages(size_t bytes) {
  void* pages = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) return nullptr;
  // Huge pages would make every stack resident in full.
  madvise(pages, bytes, MADV_NOHUGEPAGE);
  return static_cast<char*>(pages);
}

GuardedPages::GuardedPages(size_t capacity) : bytes_(round_up(capacity, page_bytes())) {
  char* mapping = map_pages(bytes_ + 2 * page_bytes());
  if (mapping == nullptr) throw std::bad_alloc();
  pages_ = mapping + page_bytes();
  mprotect(mapping, page_bytes(), PROT_NONE);
  mprotect(pages_ + bytes_, page_bytes(), PROT_NONE);
}

GuardedPages::~GuardedPages() {
  ASAN_UNPOISON_MEMORY_REGION(pages_, bytes_);
  munmap(pages_ - page_bytes(), bytes_ + 2 * page_bytes());
}

char* GuardedPages::place(size_t bytes) {
  const size_t rounded = round_up(bytes, 16);
  char* array = pages_ + bytes_ - rounded;
  poison(array, rounded);
  const size_t margin = std::min(bytes_ - rounded, page_bytes());
  ASAN_POISON_MEMORY_REGION(array - margin, margin + rounded);
  ASAN_UNPOISON_MEMORY_REGION(array, bytes);
  return array;
}

void GuardedPages::set_accessible(bool accessible) {
  if (mprotect(pages_, bytes_, accessible ? PROT_READ | PROT_WRITE : PROT_NONE) != 0) {
    fault("mprotect failed: there are too many allocations");
  }
}

void* allocate(size_t bytes) try {
  watch_for_segfaults();
  auto pages = std::make_unique<GuardedPages>(bytes);
  char* array = pages->place(bytes);
  pages->set_accessible(false);
  allocations().emplace(reinterpret_cast<uintptr_t>(array), Allocation{bytes, std::move(pages)});
  return array;
} catch (const std::bad_alloc&) {
  return nullptr;
}

bool release(void* pointer) {
  return allocations().erase(reinterpret_cast<uintptr_t>(pointer)) != 0;
}

bool is_device_memory(const void* pointer) { return holding(pointer, 1) != nullptr; }

void require_device_memory(const char* what, const void* pointer, size_t bytes) {
  if (holding(pointer, bytes) == nullptr) {
    fault(what, " (", bytes, " bytes at ", pointer, ") is not inside a device allocation");
  }
}

DeviceAccess::DeviceAccess(const void* only) : only_(only) { set_accessible(true); }
DeviceAccess::~DeviceAccess() { set_accessible(false); }

void DeviceAccess::set_accessible(bool accessible) const {
  if (only_ != nullptr) return holding(only_, 1)->pages->set_accessible(accessible);
  for (auto& [first, allocation] : allocations()) allocation.pages->set_accessible(accessible);
}

}  // namespace emu
