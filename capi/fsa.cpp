// The exported functions that prepare automata and run operations on them.
#include "capi/boundary.h"
#include "src/fsa/operations.h"
#include "src/fsa/prepare.h"

namespace {

using nops::capi::guarded;
using nops::capi::own_copy;
using nops::capi::required;

template <class Args>
nops_status query(const char* name, const nops_context* context, const Args* args,
                  nops_sizes* sizes, bool gradient) {
  return guarded(name, [&] {
    Args copy = own_copy(args);
    required(sizes, "sizes") = nops::fsa_op_sizes(context, copy, gradient);
  });
}

template <class Args>
nops_status run(const char* name, nops_context* context, const Args* args, bool gradient) {
  return guarded(name, [&] {
    Args copy = own_copy(args);
    nops::fsa_op_run(required(context, "context"), copy, gradient);
  });
}

}  // namespace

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

#define NOPS_EXPORT(name, Args, gradient)                                        \
  nops_status nops_##name##_sizes(const nops_context* context, const Args* args, \
                                  nops_sizes* sizes) {                           \
    return query(#name, context, args, sizes, gradient);                         \
  }                                                                              \
  nops_status nops_##name(nops_context* context, const Args* args) {             \
    return run(#name, context, args, gradient);                                  \
  }

NOPS_EXPORT(full_sum, nops_full_sum_args, false)
NOPS_EXPORT(full_sum_gradient, nops_full_sum_args, true)
NOPS_EXPORT(ctc_loss, nops_ctc_loss_args, false)
NOPS_EXPORT(ctc_loss_gradient, nops_ctc_loss_args, true)
NOPS_EXPORT(fast_baum_welch, nops_fast_baum_welch_args, false)
NOPS_EXPORT(viterbi, nops_viterbi_args, false)
NOPS_EXPORT(ctc_align, nops_ctc_align_args, false)
