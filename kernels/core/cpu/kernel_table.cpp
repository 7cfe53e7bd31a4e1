#include "kernels/core/cpu/entry_points.h"
#include "kernels/core/cpu/panel_product.h"

namespace nops::cpu::NOPS_SIMD {

const KernelTable kKernels = {
    kLanes,  kHasUnsignedWeights, lstm_pack,       lstm_forward, lstm_backward, multiply, fsa_sum,
    viterbi, ctc_align,           transducer_wave, joint_wave};

}  // namespace nops::cpu::NOPS_SIMD
