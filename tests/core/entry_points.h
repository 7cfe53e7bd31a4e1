// A valid call of each entry point, with as many of its arguments as go together: the starting
// point of the tests that hold for all of them.
#pragma once

#include "tests/support/call.h"

namespace nops::test {

struct EntryPoint {
  enum class Kind { kOperation, kPrepare, kBuilder };
  Kind kind;
  int32_t scalar_words;  // the 32-bit words between struct_size and the first tensor
  std::function<Call(const Setup&)> make;
};

// The host-only ones come with a CPU backend alone. `scale` multiplies T, B and H.
std::vector<EntryPoint> entry_points(const Backend& backend, int32_t scale = 1);

// Runs `body` on a fresh call of each entry point, on the CPU and on CUDA.
void for_each_call(const std::function<void(Call& call, const EntryPoint& entry)>& body);

}  // namespace nops::test
