// Recordings of single digits, as normalised features, and strings made of them.
#pragma once

#include <filesystem>
#include <random>
#include <span>
#include <vector>

#include <nativeops/nativeops.hpp>

namespace digits {

using nativeops::Floats;
using nativeops::Ints;

inline constexpr int kBands = 24;  // log-mel bands, every 10 ms
inline constexpr int kStack = 2;   // spectra stacked into one frame
inline constexpr int kInputs = kBands * kStack;
inline constexpr double kFrameSeconds = 0.01 * kStack;
inline constexpr int kLabels = 11;  // the blank, then digit + 1

struct Recording {
  int digit = 0;
  Floats spectra;  // (10 ms steps, kBands)
};

struct Corpus {
  std::vector<Recording> train, test;
};

// The files <digit>_<speaker>_<take>.wav below `folder`. Takes 0-4 are the test set.
Corpus read_corpus(const std::filesystem::path& folder);
// Noisy gliding tones, a pattern for each digit.
Corpus generate_corpus();

using DigitString = std::vector<const Recording*>;

// Uses every recording once, in random strings of one to seven digits.
std::vector<DigitString> make_strings(const std::vector<Recording>& recordings,
                                      std::mt19937& random);

struct Batch {
  Floats features;  // (T, B, kInputs)
  Ints lengths;
  Ints targets;  // (B, L)
  Ints target_lens;
};

// With `random`, each recording gets another speed, loudness and noise, for training.
Batch make_batch(std::span<const DigitString> strings, std::mt19937* random = nullptr);

}  // namespace digits
