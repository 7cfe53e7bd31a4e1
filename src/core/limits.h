// The stated limits. Anything above them is refused with NOPS_ERROR_TOO_LARGE.
#pragma once

#include <cstdint>

namespace nops {

// Each axis of a tensor that is not a buffer; and the LSTM's T B and leading weight strides.
inline constexpr int64_t kMaxExtent = INT32_MAX;
// Edges in one batch. An automaton has up to 2 E + 2 states, which int32 must number.
inline constexpr int64_t kMaxEdges = 1'000'000'000;
// CTC's L, for the same reason.
inline constexpr int64_t kMaxTargetLength = 1'000'000'000;
// Any tensor or buffer. Low enough that a few sizes can be added unchecked.
inline constexpr int64_t kMaxBytes = int64_t{1} << 56;

}  // namespace nops
