#include "src/fsa/operations.h"

#include <limits>

#include "kernels/fsa/format.h"
#include "src/core/context.h"
#include "src/core/error.h"
#include "src/core/finite_check.h"
#include "src/core/limits.h"
#include "src/core/score_checks.h"
#include "src/fsa/arrays.h"
#include "src/fsa/signatures.h"

namespace nops {
namespace {

// The tensors that every operation has, under one set of names, once they are checked.
struct Common {
  nops_tensor scores{};
  nops_tensor lengths{};
  nops_tensor leading_ones{};
  nops_tensor target_lens{};
};

constexpr std::span<const Argument> table_of(const nops_full_sum_args& /*args*/) {
  return signatures::kFullSum.tensors;
}
constexpr std::span<const Argument> table_of(const nops_ctc_loss_args& /*args*/) {
  return signatures::kCtcLoss.tensors;
}
constexpr std::span<const Argument> table_of(const nops_fast_baum_welch_args& /*args*/) {
  return signatures::kBaumWelch.tensors;
}
constexpr std::span<const Argument> table_of(const nops_viterbi_args& /*args*/) {
  return signatures::kViterbi.tensors;
}
constexpr std::span<const Argument> table_of(const nops_ctc_align_args& /*args*/) {
  return signatures::kCtcAlign.tensors;
}

template <class Args>
Common read_scores(FsaParams& params, const Args& args) {
  check_reserved(args.reserved);
  params.kind = checked_kind(args.kind);
  return {.scores = args.scores, .lengths = args.lengths};
}

template <class Args>
void read_automata(FsaParams& params, const Args& args) {
  const nops_fsa_bounds& bounds = args.fsa.bounds;
  if (bounds.sequences != params.sequences && bounds.sequences != 1) {
    fail(NOPS_ERROR_SHAPE, "fsa has ", bounds.sequences,
         " automata, expected B = ", params.sequences, ", or 1 to share");
  }
  params.bounds = {bounds.sequences, bounds.edges, bounds.labels, bounds.states_each,
                   bounds.edges_each};
  params.fsa = as_buffer(args.fsa.buffer);
  params.weights = as_vector<const float>(args.weights);
}

template <class Args>
void read_loss(FsaParams& params, const Args& args) {
  params.loss = as_vector<float>(args.loss);
  params.d_loss = as_vector<const float>(args.d_loss);
  params.d_scores = as_any_frames(args.d_scores);
  params.posteriors = as_any_frames(args.posteriors);
}

Common read(FsaParams& params, const nops_full_sum_args& args) {
  read_automata(params, args);
  read_loss(params, args);
  params.d_weights = as_vector<float>(args.d_weights);
  return read_scores(params, args);
}

template <class Args>
Common read_targets(FsaParams& params, const Args& args) {
  params.form = GraphForm::kCtc;
  if (args.blank < -params.labels || args.blank >= params.labels) {
    fail(NOPS_ERROR_INDEX, "blank is ", args.blank, ", but scores has D = ", params.labels,
         " labels");
  }
  params.max_target_len = args.targets.shape[1];
  if (params.max_target_len > kMaxTargetLength) {
    fail(NOPS_ERROR_TOO_LARGE, "targets has L = ", params.max_target_len, ", above the limit of ",
         kMaxTargetLength);
  }
  params.targets = as_matrix<const int32_t>(args.targets);
  params.target_lens = as_vector<const int32_t>(args.target_lens);
  params.blank = label_from_either_end(args.blank, params.labels);
  Common common = read_scores(params, args);
  common.target_lens = args.target_lens;
  return common;
}

Common read(FsaParams& params, const nops_ctc_loss_args& args) {
  read_loss(params, args);
  params.label_loop = args.no_label_loop == 0;
  return read_targets(params, args);
}

Common read(FsaParams& params, const nops_ctc_align_args& args) {
  if (!(args.gap_penalty >= 0)) {
    fail(NOPS_ERROR_VALUE, "gap_penalty is ", args.gap_penalty, ", expected at least 0");
  }
  params.semiring = Semiring::kBest;
  params.gaps = as_any_frames(args.gaps);
  params.gap_penalty = args.gap_penalty;
  params.loss = as_vector<float>(args.cost);
  params.path_labels = as_matrix<int32_t>(args.labels);
  params.path_positions = as_matrix<int32_t>(args.positions);
  params.frame_costs = as_matrix<float>(args.frame_costs);
  params.in_gap = as_matrix<uint8_t>(args.in_gap);
  params.span_starts = params.span_ends = as_matrix<int32_t>(args.spans);
  if (args.spans.data != nullptr) params.span_ends.data += args.spans.strides[2];
  return read_targets(params, args);
}

Common read(FsaParams& params, const nops_fast_baum_welch_args& args) {
  read_automata(params, args);
  params.fwdbwd = as_any_frames(args.fwdbwd);
  params.fwdbwd.present = true;  // a size query may leave it out
  params.obs_scores = as_matrix<float>(args.obs_scores);
  return {.scores = args.am_scores, .leading_ones = args.float_idx};
}

Common read(FsaParams& params, const nops_viterbi_args& args) {
  params.semiring = Semiring::kBest;
  read_automata(params, args);
  params.loss = as_vector<float>(args.cost);
  params.path_labels = as_matrix<int32_t>(args.labels);
  params.path_edges = as_matrix<int32_t>(args.edges);
  return read_scores(params, args);
}

template <class Args>
Common check_arguments(FsaParams& params, Signature& signature, Args& args, Purpose purpose,
                       int32_t memory) {
  if constexpr (requires { args.fsa; }) {
    check_bounds("fsa.bounds", args.fsa.bounds);
    signature.bind('E', args.fsa.bounds.edges);
  }
  signature.check(purpose, memory);
  params.frames = signature.extent('T');
  params.sequences = signature.extent('B');
  params.labels = signature.extent('D');
  const Common common = read(params, args);
  params.scores = as_any_frames(common.scores);
  params.lengths = as_vector<const int32_t>(common.lengths);
  params.leading_ones = as_any_frames(common.leading_ones);
  params.status = as_vector<int32_t>(args.status);
  return common;
}

void check_leading_ones(const FsaParams& params) {
  const AnyFrames& mask = params.leading_ones;
  for (int64_t t = 0; t < params.frames; ++t) {
    for (int64_t b = 0; b < params.sequences; ++b) {
      const float value = mask(t, b);
      if (value == 0 || (value == 1 && (t == 0 || mask(t - 1, b) == 1))) continue;
      fail(NOPS_ERROR_VALUE, "float_idx[", t, ", ", b, "] is ", value,
           value == 1 ? " after a 0" : "", "; each sequence must have ones, then zeros");
    }
  }
}

void check_prepared(const FsaParams& params) {
  const bool holds_header = params.fsa.bytes >= static_cast<int64_t>(sizeof(FsaHeader));
  if (!holds_header || fsa_header(params.fsa.data).magic != kFsaMagic) {
    fail(NOPS_ERROR_BUFFER, "fsa.buffer was not written by this version's nops_fsa_prepare");
  }
  const FsaHeader& header = fsa_header(params.fsa.data);
  if (params.fsa.bytes < header.used_bytes) {
    fail(NOPS_ERROR_BUFFER, "fsa.buffer is too small: it has ", params.fsa.bytes, " of ",
         header.used_bytes, " bytes");
  }
  const FsaBounds& bounds = params.bounds;
  if (header.sequences != bounds.sequences || header.edges > bounds.edges ||
      header.labels > bounds.labels || header.states_each > bounds.states_each ||
      header.edges_each > bounds.edges_each) {
    fail(NOPS_ERROR_BUFFER, "fsa.bounds do not cover the automata in fsa.buffer");
  }
  if (header.labels > params.labels) {
    fail(NOPS_ERROR_INDEX, "fsa: edges[2, ", header.highest_label_edge, "], a label, is ",
         header.labels - 1, ", but the scores have D = ", params.labels, " labels");
  }
}

void check_host_values(const FsaParams& params, const Common& common) {
  check_lengths("lengths", common.lengths, params.frames);
  if (params.leading_ones.present) check_leading_ones(params);
  if (params.form == GraphForm::kCtc) {
    check_lengths("target_lens", common.target_lens, params.max_target_len);
    check_targets(params);
  } else {
    check_prepared(params);
  }
}

void run_checked(const Signature& signature, Backend& backend, const FsaParams& params,
                 const Common& common, void* stream, const std::function<void()>& run) {
  const HostTensor host_lengths(common.lengths, backend, stream);
  const HostTensor host_mask(common.leading_ones, backend, stream);
  const auto lengths = as_vector<const int32_t>(host_lengths.get());
  const AnyFrames mask = as_any_frames(host_mask.get());
  const auto is_real = [&](int64_t t, int64_t b) {
    return mask.present ? mask(t, b) != 0 : !lengths.present || t < lengths[b];
  };
  const float infinity = std::numeric_limits<float>::infinity();
  const float impossible = params.kind == ScoreKind::kCost ? infinity : -infinity;
  FiniteCheck{signature, backend, stream, is_real, impossible}.around(run);
}

}  // namespace

template <class Args>
nops_sizes fsa_op_sizes(const nops_context* context, Args& args, bool gradient) {
  Signature signature(table_of(args), &args, gradient ? 1 : 0);
  FsaParams params;
  const Common common = check_arguments(params, signature, args, Purpose::kQuery, 0);
  return sizer_for(context, common.scores).scratch_sizes(params).as_public();
}

template <class Args>
void fsa_op_run(nops_context& context, Args& args, bool gradient) {
  Backend& backend = *context.backend;
  Signature signature(table_of(args), &args, gradient ? 1 : 0);
  FsaParams params;
  const Common common = check_arguments(params, signature, args, Purpose::kRun, context.memory());
  if (context.memory() == NOPS_MEMORY_HOST) check_host_values(params, common);
  if (params.bounds.labels > params.labels) {
    fail(NOPS_ERROR_INDEX, "fsa.bounds.labels is ", params.bounds.labels,
         ", but the scores have D = ", params.labels, " labels");
  }
  check_buffer_size("scratch", args.scratch, backend.scratch_sizes(params).minimum);

  const auto run = [&] { backend.run(params, as_buffer(args.scratch), args.stream); };
  if (context.options.checked == 0) return run();
  run_checked(signature, backend, params, common, args.stream, run);
}

void scale_gradient(const nops_context* context, nops_scale_gradient_args& args, bool run) {
  Signature signature(signatures::kScale.tensors, &args);
  signature.allow_in_place();
  if (!run) return signature.check(Purpose::kQuery);
  signature.check(Purpose::kRun, context->memory());
  const ScaleParams params{signature.extent('T'),
                           signature.extent('B'),
                           signature.extent('D'),
                           as_frames<const float>(args.unscaled),
                           as_vector<const float>(args.d_loss),
                           as_frames<float>(args.d_scores)};
  const auto scale = [&] { context->backend->run(params, args.stream); };
  if (context->options.checked == 0) return scale();
  const auto is_real = [](int64_t, int64_t) { return true; };
  FiniteCheck{signature, *context->backend, args.stream, is_real}.around(scale);
}

template nops_sizes fsa_op_sizes(const nops_context*, nops_full_sum_args&, bool);
template nops_sizes fsa_op_sizes(const nops_context*, nops_ctc_loss_args&, bool);
template nops_sizes fsa_op_sizes(const nops_context*, nops_fast_baum_welch_args&, bool);
template nops_sizes fsa_op_sizes(const nops_context*, nops_viterbi_args&, bool);
template nops_sizes fsa_op_sizes(const nops_context*, nops_ctc_align_args&, bool);
template void fsa_op_run(nops_context&, nops_full_sum_args&, bool);
template void fsa_op_run(nops_context&, nops_ctc_loss_args&, bool);
template void fsa_op_run(nops_context&, nops_fast_baum_welch_args&, bool);
template void fsa_op_run(nops_context&, nops_viterbi_args&, bool);
template void fsa_op_run(nops_context&, nops_ctc_align_args&, bool);

}  // namespace nops
