// Stacks that take turns on one thread.
#pragma once

#include <cstddef>

#if !defined(__x86_64__)
#include <ucontext.h>
#endif

namespace emu {

class Fiber {
 public:
  // Stands for the stack of whoever switches away from it.
  Fiber() = default;
  // Has a stack of its own, which is never freed. `entry` must not return.
  explicit Fiber(void (*entry)());
  Fiber(const Fiber&) = delete;
  Fiber& operator=(const Fiber&) = delete;

  // Call on the running fiber. Returns when another one switches back.
  void switch_to(Fiber& next);

 private:
  static void start();
  void finish_switch();

  void (*entry_)() = nullptr;
  const void* stack_ = nullptr;
  [[maybe_unused]] size_t stack_bytes_ = 0;
  [[maybe_unused]] void* sanitizer_state_ = nullptr;
#if defined(__x86_64__)
  void* stack_pointer_ = nullptr;
#else
  ucontext_t context_{};
#endif
};

}  // namespace emu
