// What the CPU's CTC alignment is given besides the call's parameters.
#pragma once

#include "kernels/fsa/align.h"
#include "kernels/fsa/cpu/work.h"

namespace nops::cpu {

// A tile's arrays then stay in a first-level cache of 32 KiB.
inline constexpr int64_t kTilePositions = 640;
// The doubles in a row of a tile with so many positions: a margin, the blanks, a margin, the
// labels.
constexpr int64_t tile_row_doubles(int64_t positions) {
  return 2 * (round_up(positions + align::kBlockFrames, kPad) + kPad);
}

// One group's scratch. Arrays by position have kPad entries to spare.
struct AlignWorker {
  Group group;
  align::Tape tape;
  double* values = nullptr;        // the tape's
  align::Row* rows = nullptr;      // the tape's
  double* block = nullptr;         // [kBlockFrames + 1] rows of a tile with one position
  align::Frame* frames = nullptr;  // [T]
  int32_t* path = nullptr;         // [T]
  int32_t* labels = nullptr;       // by position
  int32_t* distinct = nullptr;     // the labels and the blank, each once
  double* skip_costs = nullptr;    // by position: 0 where the blank may be left out, else +inf
  double* gap_prices = nullptr;    // by position
  float* score_rows = nullptr;     // [group's size][2][D, padded]
};

}  // namespace nops::cpu
