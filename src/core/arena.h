// Checked size arithmetic, and the one routine that both measures and carves a buffer.
#pragma once

#include <cstdint>

#include "kernels/core/views.h"
#include "src/core/error.h"
#include "src/core/limits.h"

namespace nops {

template <class... Factors>
int64_t checked_product(Factors... factors) {
  int64_t product = 1;
  if ((!factors || ...)) return 0;
  if ((__builtin_mul_overflow(product, factors, &product) || ...) || product > kMaxBytes) {
    fail(NOPS_ERROR_TOO_LARGE, "the size of the workspace overflows: it is above 2^56 bytes");
  }
  return product;
}

// A layout is a function that takes its arrays from an Arena. Run on an Arena without a buffer, it
// gives null pointers and the size that it needs.
class Arena {
 public:
  explicit Arena(int64_t alignment, void* buffer = nullptr) : alignment_(alignment) {
    const auto misalignment = static_cast<int64_t>(reinterpret_cast<uintptr_t>(buffer) % alignment);
    if (buffer != nullptr) {
      base_ = static_cast<char*>(buffer) + (alignment - misalignment) % alignment;
    }
  }

  // An array with the product of `counts` elements.
  template <class T, class... Counts>
  T* take(Counts... counts) {
    T* array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + used_);
    const int64_t bytes = checked_product(static_cast<int64_t>(sizeof(T)), counts...);
    used_ = checked_product(used_ + round_up(bytes, alignment_));
    return array;
  }

  [[nodiscard]] int64_t used_bytes() const { return used_; }
  // The size of a 16-byte aligned buffer that holds what was taken.
  [[nodiscard]] int64_t buffer_bytes() const { return used_ == 0 ? 0 : used_ + alignment_ - 16; }

 private:
  int64_t alignment_;
  char* base_ = nullptr;
  int64_t used_ = 0;
};

}  // namespace nops
