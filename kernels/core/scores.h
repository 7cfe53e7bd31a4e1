// What the automata and the transducers share: the meaning of scores, and a sequence's status.
#pragma once

#include <cstdint>

namespace nops {

enum class ScoreKind : int32_t { kCost, kLogProb, kLogits };
// How the paths' costs are combined: summed as probabilities, or the best one kept.
enum class Semiring : int32_t { kSum, kBest };

// The values of NOPS_SEQUENCE_*.
enum SequenceStatus : int32_t { kOk = 0, kNoPath = 1, kNotFinite = 2, kBadIndex = 3 };

// One cost or weight above this counts as +inf, and one below its negative as -inf. Its base-2
// exponent is below 2^23, so a float holds the sum of two exactly. Totals have no limit.
inline constexpr float kLargestCost = 5.0e6F;

}  // namespace nops
