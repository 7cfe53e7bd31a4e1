// How far apart CTC alignment keeps its checkpoints, on either backend.
#pragma once

#include <algorithm>

#include "kernels/fsa/align.h"

namespace nops::align {

// More would save next to nothing: a cone is then narrow beside the whole target.
inline constexpr int64_t kPreferredTapeBytes = int64_t{64} << 20;

// The tape with the most checkpoints that fits `bytes`, or else the smallest.
inline Tape tape_within(const FsaParams& p, int64_t bytes) {
  const int64_t blocks = ceil_div(p.frames, kBlockFrames);
  const int64_t width = p.max_target_len + 1;
  const auto with_stride = [&](int64_t stride) {
    return Tape{stride, width, std::min(width, stride * kBlockFrames + 2), blocks / stride + 3};
  };
  const auto size = [](const Tape& tape) { return 8 * tape.offset(tape.rows()); };
  Tape smallest = with_stride(1);
  for (int64_t stride = 2; stride <= blocks && size(smallest) > bytes; stride += 1 + stride / 8) {
    if (size(with_stride(stride)) < size(smallest)) smallest = with_stride(stride);
  }
  return smallest;
}

}  // namespace nops::align
