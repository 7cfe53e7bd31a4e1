// The exported functions that prepare automata and run operations on them.
#include "capi/boundary.h"
#include "src/fsa/operations.h"
#include "src/fsa/prepare.h"

using nops::capi::guarded;
using nops::capi::own_copy;
using nops::capi::required;

nops_status nops_fsa_prepare_sizes(const nops_fsa_prepare_args* args, nops_sizes* sizes) {
  return guarded("fsa_prepare", [&] {
    nops_fsa_prepare_args copy = own_copy(args);
    required(sizes, "sizes") = nops::fsa_prepare_sizes(copy);
  });
}

nops_status nops_fsa_prepare(const nops_fsa_prepare_args* args, nops_fsa* fsa) {
  return guarded("fsa_prepare", [&] {
    nops_fsa_prepare_args copy = own_copy(args);
    nops_fsa& result = required(fsa, "fsa");
    result = nops::fsa_prepare(copy);
  });
}

nops_status nops_scale_gradient_sizes(const nops_context* context,
                                      const nops_scale_gradient_args* args, nops_sizes* sizes) {
  return guarded("scale_gradient", [&] {
    nops_scale_gradient_args copy = own_copy(args);
    nops::scale_gradient(context, copy, false);
    required(sizes, "sizes") = {};
  });
}

nops_status nops_scale_gradient(nops_context* context, const nops_scale_gradient_args* args) {
  return guarded("scale_gradient", [&] {
    nops_scale_gradient_args copy = own_copy(args);
    nops::scale_gradient(&required(context, "context"), copy, true);
  });
}

NOPS_EXPORT(fsa, full_sum, nops_full_sum_args, false)
NOPS_EXPORT(fsa, full_sum_gradient, nops_full_sum_args, true)
NOPS_EXPORT(fsa, ctc_loss, nops_ctc_loss_args, false)
NOPS_EXPORT(fsa, ctc_loss_gradient, nops_ctc_loss_args, true)
NOPS_EXPORT(fsa, fast_baum_welch, nops_fast_baum_welch_args, false)
NOPS_EXPORT(fsa, viterbi, nops_viterbi_args, false)
NOPS_EXPORT(fsa, ctc_align, nops_ctc_align_args, false)
