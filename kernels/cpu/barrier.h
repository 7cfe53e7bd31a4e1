// An LSTM's threads meet on every frame. OpenMP's barrier costs a system call each time, and cannot
// serve part of a team.
#pragma once

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <atomic>
#include <climits>
#include <cstdint>

namespace nops::cpu {

// How one thread waits: it spins, then sleeps. Yielding instead would lose a whole time slice to
// any other busy process.
struct Waiter {
  int32_t spins = 0;
  // Whether it last waited for a thread on its own core, which spinning would only hold up.
  bool shares_core = false;
};

class alignas(64) Barrier {
 public:
  void wait(int32_t threads, Waiter& waiter) {
    const uint32_t round = round_.load();
    if (arrived_.fetch_add(1) == threads - 1) {
      arrived_.store(0, std::memory_order_relaxed);
      if (sleepers_.load() > 0) waking_core_.store(sched_getcpu(), std::memory_order_relaxed);
      round_.store(round + 1);
      if (sleepers_.load() > 0) futex(FUTEX_WAKE_PRIVATE, INT_MAX);
      return;
    }
    for (int32_t spins = waiter.shares_core ? 0 : waiter.spins; spins > 0; --spins) {
      if (round_.load() != round) return;
      pause();
    }
    const int core = sched_getcpu();
    ++sleepers_;
    while (round_.load() == round) futex(FUTEX_WAIT_PRIVATE, round);
    --sleepers_;
    waiter.shares_core = waking_core_.load(std::memory_order_relaxed) == core;
  }

 private:
  void futex(int operation, uint32_t value) {
    syscall(SYS_futex, &round_, operation, value, nullptr, nullptr, 0);
  }

  static void pause() {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    asm volatile("isb");  // `yield` takes no time on most cores
#endif
  }

  std::atomic<uint32_t> round_ = 0;
  std::atomic<int32_t> arrived_ = 0;
  std::atomic<int32_t> sleepers_ = 0;
  std::atomic<int> waking_core_ = -1;
};

}  // namespace nops::cpu
