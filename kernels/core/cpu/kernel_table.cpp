#include "kernels/core/cpu/entry_points.h"

namespace nops::cpu::NOPS_SIMD {

const KernelTable kKernels = {kLanes, lstm_pack, lstm_forward, lstm_backward,
                              gemm,   fsa_sum,   viterbi,      ctc_align};

}  // namespace nops::cpu::NOPS_SIMD
