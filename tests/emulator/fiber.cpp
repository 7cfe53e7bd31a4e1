#include "tests/emulator/fiber.h"

#include <sanitizer/asan_interface.h>
#include <sanitizer/common_interface_defs.h>

#include "tests/emulator/emulator.h"
#include "tests/emulator/memory.h"

#if defined(__x86_64__)
// swapcontext makes a system call at every switch, which would be most of the emulator's time.
// This pushes the callee-saved registers, exchanges stacks and pops them.
extern "C" void emu_switch_stacks(void** save, void* load);
asm(R"(
  .pushsection .text
  .type emu_switch_stacks, @function
emu_switch_stacks:
  .irp register, rbp, rbx, r12, r13, r14, r15
  push %\register
  .endr
  mov %rsp, (%rdi)
  mov %rsi, %rsp
  .irp register, r15, r14, r13, r12, rbx, rbp
  pop %\register
  .endr
  ret
  .size emu_switch_stacks, . - emu_switch_stacks
  .popsection
)");
#endif

namespace emu {
namespace {

// Just above a power of two, so that the tops of the stacks fall into different cache sets. There
// are no guard pages between them: a cooperative grid has more threads than Linux allows mappings.
constexpr size_t kStackBytes = 128 * 1024 + 5 * 64;
constexpr size_t kStacksPerMapping = 256;

[[maybe_unused]] Fiber* leaving = nullptr;  // only the sanitizers read it
Fiber* entering = nullptr;

char* new_stack() {
  static char* mapping = nullptr;
  static size_t used = kStacksPerMapping;
  if (used == kStacksPerMapping) {
    mapping = map_pages(kStacksPerMapping * kStackBytes);
    if (mapping == nullptr) fault("no memory for the stacks of the threads");
    used = 0;
  }
  return mapping + kStackBytes * used++;
}

}  // namespace

Fiber::Fiber(void (*entry)()) : entry_(entry), stack_bytes_(kStackBytes) {
  char* stack = new_stack();
  stack_ = stack;
#if defined(__x86_64__)
  // Six registers, the address to return to, and a null return address for start().
  void** frame = reinterpret_cast<void**>(stack + kStackBytes) - 8;
  frame[6] = reinterpret_cast<void*>(&start);
  stack_pointer_ = frame;
#else
  getcontext(&context_);
  context_.uc_stack.ss_sp = stack;
  context_.uc_stack.ss_size = kStackBytes;
  makecontext(&context_, &start, 0);
#endif
}

void Fiber::start() {
  Fiber& self = *entering;
  self.finish_switch();
  self.entry_();
}

void Fiber::switch_to(Fiber& next) {
  if (entry_ != nullptr && __builtin_frame_address(0) < stack_)
    fault("a thread's stack overflowed");
  leaving = this;
  entering = &next;
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
  __sanitizer_start_switch_fiber(&sanitizer_state_, next.stack_, next.stack_bytes_);
#endif
#if defined(__x86_64__)
  emu_switch_stacks(&stack_pointer_, next.stack_pointer_);
#else
  swapcontext(&context_, &next.context_);
#endif
  finish_switch();
}

void Fiber::finish_switch() {
#if defined(__SANITIZE_ADDRESS__) || __has_feature(address_sanitizer)
  __sanitizer_finish_switch_fiber(sanitizer_state_, &leaving->stack_, &leaving->stack_bytes_);
#endif
}

}  // namespace emu
