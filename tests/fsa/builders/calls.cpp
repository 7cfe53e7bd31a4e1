#include "tests/fsa/builders/calls.h"

#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

void place_outputs(Call& call, nops_fsa_arrays& out, const nops_fsa_counts& counts) {
  call.output("edges", out.edges, {4, counts.edges}, Strides::kFree, NOPS_INT32);
  call.output("weights", out.weights, {counts.edges});
  call.output("start_end_states", out.start_end_states, {2, counts.sequences}, Strides::kFree,
              NOPS_INT32);
  if (counts.has_finals == 0) return;
  call.output("final_states", out.final_states, {counts.finals}, Strides::kFree, NOPS_INT32);
  call.output("final_weights", out.final_weights, {counts.finals});
}

// `owned` lives as long as the call.
template <class Args>
void finish(Call& call, nops_status (*count)(const Args*, nops_fsa_counts*),
            nops_status (*fill)(const Args*), const std::shared_ptr<void>& owned = nullptr) {
  call.query_with = [count](const nops_context*, const void* args, nops_sizes* sizes) {
    nops_fsa_counts counts{};
    return count(static_cast<const Args*>(args), sizes == nullptr ? nullptr : &counts);
  };
  call.run_with = [fill, owned](nops_context*, const void* args) {
    return fill(static_cast<const Args*>(args));
  };
  nops_fsa_counts counts{};
  Args counted = *call.args<Args>();
  int64_t outputs = 0;
  if constexpr (requires { counted.output_count; }) counted.output_count = &outputs;
  if (count(&counted, &counts) != NOPS_OK) return;
  place_outputs(call, call.args<Args>()->out, counts);
  if constexpr (requires { counted.output_labels; }) {
    call.output("output_labels", call.args<Args>()->output_labels, {2, outputs}, Strides::kFree,
                NOPS_INT32);
  }
}

}  // namespace

Call staircase_fsa(const Staircase& staircase, const Setup& setup) {
  Call call = Call::on_host<nops_staircase_fsa_args>("staircase_fsa", setup);
  auto& args = *call.args<nops_staircase_fsa_args>();
  args.with_loop = staircase.with_loop ? 1 : 0;
  call.input("seq_lens", args.seq_lens, staircase.seq_lens);
  call.input("max_skip", args.max_skip, staircase.max_skip);
  call.input("start_max_skip", args.start_max_skip, staircase.start_max_skip);
  call.input("end_max_skip", args.end_max_skip, staircase.end_max_skip);
  finish(call, nops_staircase_fsa_count, nops_staircase_fsa);
  return call;
}

Call ctc_fsa(const Array& targets, const Array& target_lens, int32_t blank, bool label_loop,
             const Setup& setup) {
  Call call = Call::on_host<nops_ctc_fsa_args>("ctc_fsa", setup);
  auto& args = *call.args<nops_ctc_fsa_args>();
  args.blank = blank;
  args.no_label_loop = label_loop ? 0 : 1;
  call.input("targets", args.targets, targets);
  call.input("target_lens", args.target_lens, target_lens);
  finish(call, nops_ctc_fsa_count, nops_ctc_fsa);
  return call;
}

Call hmm_fsa(const Array& labels, const Array& label_lens, HmmCosts costs, const Setup& setup) {
  Call call = Call::on_host<nops_hmm_fsa_args>("hmm_fsa", setup);
  auto& args = *call.args<nops_hmm_fsa_args>();
  args.loop = costs.loop;
  args.forward = costs.forward;
  args.skip = costs.skip;
  args.has_skip = costs.has_skip ? 1 : 0;
  call.input("labels", args.labels, labels);
  call.input("label_lens", args.label_lens, label_lens);
  finish(call, nops_hmm_fsa_count, nops_hmm_fsa);
  return call;
}

Call lexicon_fsa(const std::vector<std::vector<Slot>>& sequences, float loop, float forward,
                 const Setup& setup) {
  std::map<std::string, std::vector<double>> lists;
  for (const std::vector<Slot>& slots : sequences) {
    lists["slot_counts"].push_back(static_cast<double>(slots.size()));
    for (const Slot& slot : slots) {
      lists["alternative_counts"].push_back(static_cast<double>(slot.size()));
      for (const Alternative& each : slot) {
        lists["label_counts"].push_back(static_cast<double>(each.labels.size()));
        lists["labels"].insert(lists["labels"].end(), each.labels.begin(), each.labels.end());
        lists["costs"].push_back(each.cost);
        lists["alternative_outputs"].push_back(each.output);
      }
    }
  }
  Call call = Call::on_host<nops_lexicon_fsa_args>("lexicon_fsa", setup);
  auto& args = *call.args<nops_lexicon_fsa_args>();
  args.loop = loop;
  args.forward = forward;
  for (const auto& [name, field] : {std::pair{"slot_counts", &args.slot_counts},
                                    {"alternative_counts", &args.alternative_counts},
                                    {"label_counts", &args.label_counts},
                                    {"labels", &args.labels},
                                    {"alternative_outputs", &args.alternative_outputs}}) {
    call.input(name, *field, ints(lists[name]));
  }
  call.input("costs", args.costs, floats({std::ssize(lists["costs"])}, lists["costs"]));
  finish(call, nops_lexicon_fsa_count, nops_lexicon_fsa);
  return call;
}

Call join_fsas(const std::vector<Automata>& parts, const Setup& setup) {
  Call call = Call::on_host<nops_join_fsas_args>("join_fsas", setup);
  auto& args = *call.args<nops_join_fsas_args>();
  const auto fields = std::make_shared<std::vector<nops_fsa_arrays>>(parts.size());
  for (size_t i = 0; i < parts.size(); ++i) {
    place_arrays(call, (*fields)[i], parts[i], "parts[" + std::to_string(i) + "].");
  }
  args.parts = fields->data();
  args.part_count = std::ssize(parts);
  finish(call, nops_join_fsas_count, nops_join_fsas, fields);
  return call;
}

Call read_fsa(const std::string& text, TextFormat format) {
  Call call = Call::on_host<nops_read_fsa_args>("read_fsa", {});
  auto& args = *call.args<nops_read_fsa_args>();
  args.acceptor = format.acceptor ? 1 : 0;
  args.has_label_offset = format.has_label_offset ? 1 : 0;
  args.label_offset = format.label_offset;
  args.format = format.format;
  args.epsilons = format.epsilons;
  // As a plain tensor, not a buffer: the text is unaligned, and its last byte ends the page.
  const Bytes bytes(text.begin(), text.end());
  call.input("text", args.text, {NOPS_UINT8, {std::ssize(text)}, {bytes.begin(), bytes.end()}},
             Strides::kUnitLast);
  finish(call, nops_read_fsa_count, nops_read_fsa);
  return call;
}

Automata built(Call call) {
  call.sizes();  // throws with the reason, if counting has failed
  return Automata::from_arrays(call.results());
}

void expect_automata(const Automata& actual, const Automata& expected) {
  const Results arrays = actual.arrays();
  REQUIRE(arrays.arrays.size() == expected.arrays().arrays.size());
  for (const auto& [name, array] : expected.arrays().arrays) expect_equal(arrays, name, array);
}

void expect_count_refused(Call call, nops_status status, const Words& words) {
  nops_sizes unused{};
  expect_error(call.query_with(nullptr, call.args(), &unused), status, words);
}

}  // namespace nops::test
