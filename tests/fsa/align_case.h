// The inputs of ctc_align, its call, and two float64 references.
#pragma once

#include "tests/fsa/case.h"

namespace nops::test {

struct AlignCase {
  FsaCase ctc;  // its scores, lengths, targets and blank
  Array gaps = {};
  float gap_penalty = 0.5;

  [[nodiscard]] int64_t target_len(int64_t b) const {
    return ctc.target_lens.present() ? static_cast<int64_t>(ctc.target_lens(b))
                                     : ctc.targets.shape[1];
  }
};

Call ctc_align(const Backend& backend, const AlignCase& align, const Setup& setup = {});

// Both follow the tie rule where sums of scores are exact.
Results reference_align(const AlignCase& align);
// The definition itself: it tries every row of states. For tiny cases.
Results enumerate_alignments(const AlignCase& align);

}  // namespace nops::test
