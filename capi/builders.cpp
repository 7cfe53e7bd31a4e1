// The exported functions that build automata.
#include "capi/boundary.h"
#include "src/fsa/builders/plan.h"

namespace {

using nops::builders::make_plan;
using nops::capi::guarded;
using nops::capi::own_copy;
using nops::capi::required;

template <class Args>
nops_status count(const char* name, const Args* args, nops_fsa_counts* counts) {
  return guarded(name, [&] {
    Args copy = own_copy(args);
    nops_fsa_counts& result = required(counts, "counts");
    const nops::builders::Plan plan = make_plan(copy);
    result = plan.counts;
    if constexpr (requires { copy.output_count; }) {
      if (copy.output_count != nullptr) *copy.output_count = plan.output_count;
    }
  });
}

template <class Args>
nops_status fill(const char* name, const Args* args) {
  return guarded(name, [&] {
    Args copy = own_copy(args);
    nops::builders::Outputs outputs = {copy.out, {}};
    if constexpr (requires { copy.output_labels; }) outputs.output_labels = copy.output_labels;
    carry_out(make_plan(copy), outputs);
  });
}

}  // namespace

nops_status nops_staircase_fsa_count(const nops_staircase_fsa_args* args, nops_fsa_counts* counts) {
  return count("staircase_fsa", args, counts);
}

nops_status nops_staircase_fsa(const nops_staircase_fsa_args* args) {
  return fill("staircase_fsa", args);
}

nops_status nops_ctc_fsa_count(const nops_ctc_fsa_args* args, nops_fsa_counts* counts) {
  return count("ctc_fsa", args, counts);
}

nops_status nops_ctc_fsa(const nops_ctc_fsa_args* args) { return fill("ctc_fsa", args); }

nops_status nops_hmm_fsa_count(const nops_hmm_fsa_args* args, nops_fsa_counts* counts) {
  return count("hmm_fsa", args, counts);
}

nops_status nops_hmm_fsa(const nops_hmm_fsa_args* args) { return fill("hmm_fsa", args); }

nops_status nops_lexicon_fsa_count(const nops_lexicon_fsa_args* args, nops_fsa_counts* counts) {
  return count("lexicon_fsa", args, counts);
}

nops_status nops_lexicon_fsa(const nops_lexicon_fsa_args* args) {
  return fill("lexicon_fsa", args);
}

nops_status nops_join_fsas_count(const nops_join_fsas_args* args, nops_fsa_counts* counts) {
  return count("join_fsas", args, counts);
}

nops_status nops_join_fsas(const nops_join_fsas_args* args) { return fill("join_fsas", args); }

nops_status nops_read_fsa_count(const nops_read_fsa_args* args, nops_fsa_counts* counts) {
  return count("read_fsa", args, counts);
}

nops_status nops_read_fsa(const nops_read_fsa_args* args) { return fill("read_fsa", args); }
