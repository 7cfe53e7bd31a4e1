// The team: all the threads that run one call. It may divide into groups, each with a barrier.
#pragma once

#include <algorithm>
#include <cstdint>

#include "kernels/core/cpu/barrier.h"

namespace nops::cpu {

struct Range {
  int64_t begin = 0;
  int64_t end = 0;
  [[nodiscard]] int64_t size() const { return end - begin; }
};

// One of `parts` nearly equal shares of 0..count-1, cut at multiples of `grain`.
inline Range share(int64_t count, int64_t part, int64_t parts, int64_t grain = 1) {
  const int64_t grains = (count + grain - 1) / grain;
  return {std::min(count, grains * part / parts * grain),
          std::min(count, grains * (part + 1) / parts * grain)};
}

inline constexpr int32_t kMaxGroups = 64;

struct Team {
  int32_t rank = 0;
  int32_t size = 1;
  Barrier* barriers = nullptr;  // the whole team's, then one for each of kMaxGroups
  mutable Waiter waiter = {};

  void wait() const {
    if (size > 1) barriers[0].wait(size, waiter);
  }
  void wait_in_group(int32_t group, int32_t threads) const {
    if (threads > 1) barriers[1 + group].wait(threads, waiter);
  }
  [[nodiscard]] Range share(int64_t count, int64_t grain = 1) const {
    return cpu::share(count, rank, size, grain);
  }
};

}  // namespace nops::cpu
