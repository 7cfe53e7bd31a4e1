// The automaton operations' entry points: validation, then the backend. Args is the argument struct
// of full_sum, ctc_loss, fast_baum_welch, viterbi or ctc_align, and `args` the library's own copy.
#pragma once

#include "nativeops/nativeops.h"

namespace nops {

template <class Args>
nops_sizes fsa_op_sizes(const nops_context* context, Args& args, bool gradient);

template <class Args>
void fsa_op_run(nops_context& context, Args& args, bool gradient);

// Without `run` it only checks the shapes: the call needs no workspace.
void scale_gradient(const nops_context* context, nops_scale_gradient_args& args, bool run);

}  // namespace nops
