// One group's scratch for an automaton operation. Each form of graph takes its own arrays.
#pragma once

#include "kernels/fsa/cpu/work.h"
#include "src/core/arena.h"

namespace nops::cpu {

// Bounds for one automaton. For CTC, `states` counts positions in the target.
struct Extents {
  int64_t states;
  int64_t edges;
  int64_t slots;
  int64_t nodes;
};
Extents extents_of(const FsaParams& p);

// A job is one sequence, or `lanes` sequences of a shared automaton. A group runs one at a time.
struct FsaPlan {
  int32_t groups = 1;
  int32_t lanes = 1;
  int64_t tape_records = 0;
  int32_t group_size = 1;
};

int64_t record_floats(const FsaParams& p, int64_t lanes);
FsaWorker take_worker(Arena& arena, const FsaParams& p, const FsaPlan& plan);

}  // namespace nops::cpu
