// The automaton of one CTC target.
#pragma once

#include "kernels/fsa/cuda/weights.h"

namespace nops::cuda {

// State 2 i is the blank before target i, and state 2 i + 1 that target. An edge has the label of
// the state it enters, and comes from 0, 1 or 2 states before. The blank is slot 0.
struct CtcGraph {
  int states;
  bool label_loop;
  const int32_t* slot_of_target;

  [[nodiscard]] __device__ int32_t slot_of(int state) const {
    return state % 2 == 0 ? 0 : slot_of_target[state / 2];
  }

  [[nodiscard]] __device__ bool has_edge(int source, int target) const {
    if (source < 0 || target >= states) return false;
    if (target == source) return label_loop || target % 2 == 0;
    if (target == source + 1) return true;
    return target % 2 == 1 && (!label_loop || slot_of(source) != slot_of(target));
  }

  // Rows have fixed sizes, so a missing edge is a dead one.
  [[nodiscard]] __device__ Entry<Wide> entry(Table table, int source, int target) const {
    if (!has_edge(source, target)) return {0, 0, impossible<Wide>()};
    return {table == kBySource ? target : source, table == kBySlot ? target : slot_of(target),
            certain<Wide>()};
  }
};

// Where the tables' kernel leaves each target's slot.
__device__ __forceinline__ int32_t* slots_of_targets(const Workspace<Wide>& work, int member,
                                                     int length) {
  return work.indices[member] + length;
}

}  // namespace nops::cuda
