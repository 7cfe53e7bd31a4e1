// Runs kernels on OpenMP's threads, and leaves each thread as it found it.
#pragma once

#include <cstdint>

#include "kernels/core/cpu/team.h"

namespace nops::cpu {

// What a context's thread option means now: OpenMP's default for 0, and 1 after a fork or exit.
int32_t usable_threads(int32_t option);

// For the tests: the work is divided as though each thread had a core.
bool oversubscribes();

// The threads that `work` repays, when one is worth waking for `work_per_thread`.
int32_t threads_for(double work, double work_per_thread, int32_t usable);

void run_team(int32_t threads, void (*body)(const void*, const Team&), const void* closure);

// Calls body(team) on each thread of a team of at most `threads`, with denormals flushed and
// rounding to nearest. One thread does not enter OpenMP. `body` must not throw.
template <class Body>
void run_team(int32_t threads, const Body& body) {
  const auto call = [](const void* closure, const Team& team) {
    (*static_cast<const Body*>(closure))(team);
  };
  run_team(threads, call, &body);
}

}  // namespace nops::cpu
