#include "tests/fsa/case.h"

#include <algorithm>

namespace nops::test {
namespace {

template <class Args>
Args& place_scores(Call& call, const FsaCase& fsa) {
  Args& args = *call.args<Args>();
  args.kind = fsa.kind;
  call.input("scores", args.scores, fsa.scores, Strides::kUnitLast);
  call.input("lengths", args.lengths, fsa.lengths);
  return args;
}

template <class Args>
void place_automata(Call& call, Args& args, const FsaCase& fsa, const Setup& setup) {
  const Prepared prepared = fsa.prepared ? *fsa.prepared : prepare(fsa.automata, setup);
  args.fsa.bounds = prepared.bounds;
  call.input_buffer("fsa.buffer", args.fsa.buffer, prepared.buffer);
  if (!fsa.weights.present()) return;
  Array weights = filled({prepared.bounds.edges}, kNan);  // padded bounds pad the weights too
  std::copy(fsa.weights.values.begin(), fsa.weights.values.end(), weights.values.begin());
  call.input("weights", args.weights, weights);
}

template <class Args>
void place_loss(Call& call, Args& args, const FsaCase& fsa, bool gradient) {
  call.output("loss", args.loss, {fsa.sequences()});
  if (!gradient) return;
  call.input("d_loss", args.d_loss, fsa.d_loss);
  call.output("d_scores", args.d_scores, fsa.scores.shape, Strides::kUnitLast, fsa.gradient_dtype);
  call.output("posteriors", args.posteriors, fsa.scores.shape, Strides::kUnitLast);
}

template <class Args>
void place_rest(Call& call, Args& args, const FsaCase& fsa) {
  call.output("status", args.status, {fsa.sequences()}, Strides::kFree, NOPS_INT32);
  args.stream = call.device().stream();
  call.scratch(args.scratch);
}

Call full_sum(const Backend& backend, bool gradient, const FsaCase& fsa, const Setup& setup) {
  Call call(gradient ? "full_sum_gradient" : "full_sum", backend, setup,
            gradient ? nops_full_sum_gradient_sizes : nops_full_sum_sizes,
            gradient ? nops_full_sum_gradient : nops_full_sum);
  auto& args = place_scores<nops_full_sum_args>(call, fsa);
  place_automata(call, args, fsa, setup);
  place_loss(call, args, fsa, gradient);
  if (gradient) call.output("d_weights", args.d_weights, {args.fsa.bounds.edges});
  place_rest(call, args, fsa);
  return call;
}

Call ctc_loss(const Backend& backend, bool gradient, const FsaCase& fsa, const Setup& setup) {
  Call call(gradient ? "ctc_loss_gradient" : "ctc_loss", backend, setup,
            gradient ? nops_ctc_loss_gradient_sizes : nops_ctc_loss_sizes,
            gradient ? nops_ctc_loss_gradient : nops_ctc_loss);
  auto& args = place_scores<nops_ctc_loss_args>(call, fsa);
  args.blank = fsa.blank;
  args.no_label_loop = fsa.label_loop ? 0 : 1;
  call.input("targets", args.targets, fsa.targets);
  call.input("target_lens", args.target_lens, fsa.target_lens);
  place_loss(call, args, fsa, gradient);
  place_rest(call, args, fsa);
  return call;
}

Call baum_welch(const Backend& backend, const FsaCase& fsa, const Setup& setup) {
  Call call("fast_baum_welch", backend, setup, nops_fast_baum_welch_sizes, nops_fast_baum_welch);
  auto& args = *call.args<nops_fast_baum_welch_args>();
  const Shape frames{fsa.frames(), fsa.sequences()};
  call.input("am_scores", args.am_scores, fsa.scores, Strides::kUnitLast);
  if (fsa.lengths.present()) {
    const int32_t dtypes[] = {NOPS_FLOAT32, NOPS_INT32, NOPS_UINT8};
    Array mask = filled(frames, 0, dtypes[setup.layout_seed % 3]);
    for (int64_t b = 0; b < fsa.sequences(); ++b) {
      for (int64_t t = 0; t < fsa.length(b); ++t) mask(t, b) = 1;
    }
    call.input("float_idx", args.float_idx, mask);
  }
  place_automata(call, args, fsa, setup);
  call.output("fwdbwd", args.fwdbwd, fsa.scores.shape, Strides::kUnitLast);
  call.output("obs_scores", args.obs_scores, frames);
  place_rest(call, args, fsa);
  return call;
}

Call viterbi(const Backend& backend, const FsaCase& fsa, const Setup& setup) {
  Call call("viterbi", backend, setup, nops_viterbi_sizes, nops_viterbi);
  auto& args = place_scores<nops_viterbi_args>(call, fsa);
  const Shape frames{fsa.frames(), fsa.sequences()};
  place_automata(call, args, fsa, setup);
  call.output("labels", args.labels, frames, Strides::kFree, NOPS_INT32);
  call.output("edges", args.edges, frames, Strides::kFree, NOPS_INT32);
  call.output("cost", args.cost, {fsa.sequences()});
  place_rest(call, args, fsa);
  return call;
}

}  // namespace

void FsaCase::set_targets(const Array& new_targets, const Array& new_target_lens) {
  targets = new_targets;
  target_lens = new_target_lens;
  automata = ctc_automata(targets, target_lens, blank, label_loop);
}

void FsaCase::fill_padding(double value) {
  for (int64_t b = 0; b < sequences(); ++b) {
    for (int64_t t = length(b); t < frames(); ++t) {
      for (int64_t d = 0; d < labels(); ++d) scores(t, b, d) = value;
    }
  }
}

FsaCase FsaCase::only(int32_t b) const {
  FsaCase one = *this;
  one.scores = scores.slice(1, b, 1);
  for (Array* array : {&one.lengths, &one.d_loss, &one.targets, &one.target_lens}) {
    *array = array->slice(0, b, 1);
  }
  for (int64_t e = 0; e < weights.size(); ++e) one.automata.edges[e].weight = weights(e);
  one.weights = {};
  if (!shared()) one.automata = one.automata.only(b);
  return one;
}

std::vector<Op> FsaCase::operations() const {
  std::vector<Op> list{Op::kFullSum, Op::kFullSumGradient, Op::kViterbi};
  if (kind == NOPS_KIND_COST) list.push_back(Op::kBaumWelch);
  if (targets.present()) list.insert(list.begin(), {Op::kCtcLoss, Op::kCtcLossGradient});
  return list;
}

std::string FsaCase::describe() const {
  const char* const kinds[] = {"", "costs ", "log_probs ", "logits "};
  return kinds[kind] + to_text(scores.shape) + ", " + std::to_string(automata.count()) +
         " automata with " + std::to_string(automata.edge_count()) + " edges" +
         (automata.final_states.present() ? ", final states" : "") +
         (weights.present() ? ", weights per call" : "") + (lengths.present() ? ", lengths" : "") +
         (targets.present() ? ", targets " + to_text(targets.shape) : "") +
         (label_loop ? "" : ", no label loop");
}

FsaCase random_scores(Random& random, int64_t frames, int64_t sequences, int64_t labels) {
  FsaCase fsa;
  fsa.kind = kKinds[random.between(0, 2)];
  fsa.scores = random.normals({frames, sequences, labels});
  fsa.standard_normal = true;
  if (random.chance(0.8)) {
    fsa.lengths = random.integers({sequences}, frames / 2, frames);
    for (int64_t b = 0; b < sequences; ++b) {
      if (random.chance(0.1)) fsa.lengths(b) = random.between(0, frames / 4);
    }
    if (sequences > 0) fsa.lengths(0) = static_cast<double>(frames);
    fsa.fill_padding(random.chance(0.8) ? kNan : -kInf);
  }
  if (random.chance(0.8)) {
    fsa.d_loss = random.normals({sequences}, 2);
    if (sequences > 2) fsa.d_loss(random.between(1, sequences - 1)) = 0;
  }
  return fsa;
}

FsaCase random_fsa_case(Random& random, int64_t frames, int64_t sequences, const Recipe& recipe) {
  FsaCase fsa = random_scores(random, frames, sequences, recipe.labels);
  fsa.automata = random_automata(random, recipe);
  if (random.chance(0.3)) {  // these revive the dead edges, and kill others
    fsa.weights = random.normals({fsa.automata.edge_count()});
    for (double& weight : fsa.weights.values) {
      if (random.chance(0.02)) weight = kInf;
    }
  }
  return fsa;
}

FsaCase random_ctc_case(Random& random, int64_t frames, int64_t sequences, int64_t labels,
                        int64_t target_len) {
  FsaCase fsa = random_scores(random, frames, sequences, labels);
  fsa.blank = random.chance(0.5) ? 0 : random.between(0, labels - 1);
  fsa.label_loop = random.chance(0.75);
  Array targets = random.integers({sequences, target_len}, 0, labels - 2);
  for (double& label : targets.values) label += label >= fsa.blank ? 1 : 0;
  Array target_lens;
  if (random.chance(0.8)) {
    target_lens = random.integers({sequences}, 0, target_len);
    if (sequences > 0) target_lens(0) = static_cast<double>(target_len);
    for (int64_t b = 0; b < sequences; ++b) {
      for (auto k = static_cast<int64_t>(target_lens(b)); k < target_len; ++k) {
        targets(b, k) = random.pick({fsa.blank, -1, 1 << 30});
      }
    }
  }
  fsa.set_targets(targets, target_lens);
  return fsa;
}

void place_arrays(Call& call, nops_fsa_arrays& fields, const Automata& automata,
                  const std::string& prefix) {
  const Results arrays = automata.arrays();
  for (const auto& [name, field] : {std::pair{"edges", &fields.edges},
                                    {"weights", &fields.weights},
                                    {"start_end_states", &fields.start_end_states},
                                    {"final_states", &fields.final_states},
                                    {"final_weights", &fields.final_weights}}) {
    call.input((prefix + name).c_str(), *field, arrays.optional(name));
  }
}

Call fsa_prepare(const Automata& automata, nops_fsa& fsa, const Setup& setup) {
  using Args = nops_fsa_prepare_args;
  Setup own = setup;
  own.scratch_bytes = 0;
  Call call = Call::on_host<Args>("fsa_prepare", own);
  call.query_with = [](const nops_context*, const void* args, nops_sizes* sizes) {
    return nops_fsa_prepare_sizes(static_cast<const Args*>(args), sizes);
  };
  call.run_with = [&fsa](nops_context*, const void* args) {
    return nops_fsa_prepare(static_cast<const Args*>(args), &fsa);
  };
  Args& args = *call.args<Args>();
  place_arrays(call, args.arrays, automata);
  args.pad_to = setup.pad_to;
  call.output_buffer("buffer", args.buffer, call.sizes().result_bytes);
  call.scratch(args.scratch);
  return call;
}

Prepared prepare(const Automata& automata, const Setup& setup) {
  nops_fsa fsa{};
  Bytes buffer = fsa_prepare(automata, fsa, setup).results().buffer;
  return {fsa.bounds, std::move(buffer)};
}

Call fsa_call(const Backend& backend, Op op, const FsaCase& fsa, const Setup& setup) {
  if (op == Op::kViterbi) return viterbi(backend, fsa, setup);
  if (op == Op::kBaumWelch) return baum_welch(backend, fsa, setup);
  if (op == Op::kCtcLoss || op == Op::kCtcLossGradient) {
    return ctc_loss(backend, op == Op::kCtcLossGradient, fsa, setup);
  }
  return full_sum(backend, op == Op::kFullSumGradient, fsa, setup);
}

Call scale_gradient(const Backend& backend, const Array& unscaled, const Array& d_loss,
                    const Setup& setup) {
  Call call("scale_gradient", backend, setup, nops_scale_gradient_sizes, nops_scale_gradient);
  auto& args = *call.args<nops_scale_gradient_args>();
  args.stream = call.device().stream();
  call.input("unscaled", args.unscaled, unscaled, Strides::kUnitLast);
  call.input("d_loss", args.d_loss, d_loss);
  call.output("d_scores", args.d_scores, unscaled.shape, Strides::kUnitLast);
  return call;
}

Results run_fsa(const Backend& backend, Op op, const FsaCase& fsa, const Setup& setup) {
  return fsa_call(backend, op, fsa, setup).results();
}

}  // namespace nops::test
