#include "kernels/cpu/entry_points.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

const KernelTable kKernels = {kLanes, lstm_pack, lstm_forward, lstm_backward,
                              gemm,   fsa_sum,   viterbi};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
