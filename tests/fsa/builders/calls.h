// The builders as calls. Each counts first; if that fails, the call has no outputs, and running it
// gives the same refusal. A call's query_with counts.
#pragma once

#include "tests/fsa/case.h"

namespace nops::test {

struct Staircase {
  Array seq_lens;
  bool with_loop = false;
  Array max_skip = {};
  Array start_max_skip = {};
  Array end_max_skip = {};
};

struct HmmCosts {
  float loop = 0;
  float forward = 0;
  float skip = 0;
  bool has_skip = false;
};

struct TextFormat {
  bool acceptor = false;
  bool has_label_offset = false;
  int32_t label_offset = 0;
  int32_t format = NOPS_FORMAT_OPENFST;
  int32_t epsilons = NOPS_EPSILONS_REFUSE;
};

struct Alternative {
  std::vector<double> labels;
  double cost = 0;
  double output = 0;
};
using Slot = std::vector<Alternative>;

Call staircase_fsa(const Staircase& staircase, const Setup& setup = {});
Call ctc_fsa(const Array& targets, const Array& target_lens = {}, int32_t blank = 0,
             bool label_loop = true, const Setup& setup = {});
Call hmm_fsa(const Array& labels, const Array& label_lens, HmmCosts costs, const Setup& setup = {});
Call lexicon_fsa(const std::vector<std::vector<Slot>>& sequences, float loop, float forward,
                 const Setup& setup = {});
Call join_fsas(const std::vector<Automata>& parts, const Setup& setup = {});
Call read_fsa(const std::string& text, TextFormat format = {});

// Runs a builder.
Automata built(Call call);
// The same arrays, bit for bit.
void expect_automata(const Automata& actual, const Automata& expected);
// Counting refuses, with that status and those words.
void expect_count_refused(Call call, nops_status status, const std::vector<std::string>& words);

}  // namespace nops::test
