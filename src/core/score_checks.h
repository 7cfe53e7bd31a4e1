// Checks of the arguments that the automata and the transducers share.
#pragma once

#include "kernels/core/scores.h"
#include "src/core/error.h"
#include "src/core/tensor.h"

namespace nops {

inline int32_t label_from_either_end(int32_t label, int64_t labels) {
  return static_cast<int32_t>(label < 0 ? label + labels : label);
}

inline ScoreKind checked_kind(int32_t kind) {
  if (kind < NOPS_KIND_COST || kind > NOPS_KIND_LOGITS) {
    fail(NOPS_ERROR_VALUE, "kind is ", kind,
         ", expected NOPS_KIND_COST, NOPS_KIND_LOG_PROB or NOPS_KIND_LOGITS");
  }
  return static_cast<ScoreKind>(kind - NOPS_KIND_COST);
}

// For targets in host memory, whose lengths have been checked.
template <class Params>
void check_targets(const Params& p) {
  for (int64_t b = 0; b < p.sequences; ++b) {
    const int64_t length = p.target_lens.present ? p.target_lens[b] : p.max_target_len;
    for (int64_t i = 0; i < length; ++i) {
      const int32_t label = p.targets(b, i);
      if (label >= 0 && label < p.labels && label != p.blank) continue;
      fail(NOPS_ERROR_INDEX, "targets[", b, ", ", i, "] is ", label,
           label == p.blank ? ", the blank among the labels 0.." : ", outside 0..", p.labels - 1);
    }
  }
}

}  // namespace nops
