// Real speech for the alignment benchmarks: a model's scores and their transcript.
#pragma once

#include <nativeops/nativeops.hpp>

namespace bench {

// Reads aligned-digits.npz, `repeats` times over: log-probabilities (T, 1, D), and as targets (1,
// L) the words' letters with the separator between words.
void read_speech(const std::string& path, int64_t repeats, nativeops::Floats& scores,
                 nativeops::Ints& targets);

}  // namespace bench
