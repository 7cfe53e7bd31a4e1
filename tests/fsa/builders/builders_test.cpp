// The staircase, CTC and HMM builders, and joining.
#include <algorithm>

#include "tests/fsa/builders/calls.h"
#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

using Labels = std::vector<int32_t>;

int32_t entry(const Array& array, int64_t b) {
  return array.present() ? static_cast<int32_t>(array(array.size() == 1 ? 0 : b)) : 0;
}

// Opens the next automaton, of states 0..length, and returns its first state's number.
int32_t add_chain(Automata& automata, int32_t length) {
  const int32_t first = automata.ends.empty() ? 0 : automata.ends.back() + 1;
  automata.starts.push_back(first);
  automata.ends.push_back(first + length);
  return first;
}

Automata expected_staircase(const Staircase& stairs) {
  Automata automata;
  for (int32_t b = 0; b < stairs.seq_lens.size(); ++b) {
    const int32_t length = entry(stairs.seq_lens, b);
    const int32_t first = add_chain(automata, length);
    const auto add = [&](int32_t from, int32_t to, int32_t label) {
      automata.edges.push_back({first + from, first + to, label, b, 0});
    };
    for (int32_t i = 0; i < length; ++i) {
      int64_t reach = i == 0 ? entry(stairs.start_max_skip, b) : 0;
      const int32_t end_skip = entry(stairs.end_max_skip, b);
      if (reach == 0 && length - i <= end_skip) reach = end_skip;
      if (reach == 0) reach = entry(stairs.max_skip, b);
      if (reach == 0) reach = length;
      if (stairs.with_loop) add(i, i, i);
      for (int32_t j = i + 1; j <= std::min<int64_t>(length, i + reach); ++j) {
        if (i > 0) add(i, j, i);
        const int32_t lowest = stairs.with_loop && j < length ? 1 : 0;
        for (int32_t k = 0; k < j && i == 0; ++k) add(0, j, lowest + k);
      }
    }
  }
  return automata;
}

Labels collapse(const Labels& frames, int32_t blank, bool merge_repeats) {
  Labels labels = frames;
  if (merge_repeats) labels.erase(std::unique(labels.begin(), labels.end()), labels.end());
  std::erase(labels, blank);
  return labels;
}

// How many paths of a sequence spell these frames.
int64_t count_paths(const Automata& automata, int32_t b, const Labels& frames) {
  std::map<int32_t, int64_t> paths{{automata.starts[b], 1}};
  for (const int32_t label : frames) {
    std::map<int32_t, int64_t> next;
    for (const Edge& edge : automata.edges) {
      if (edge.sequence == b && edge.label == label && paths.contains(edge.from)) {
        next[edge.to] += paths[edge.from];
      }
    }
    paths = next;
  }
  return paths[automata.ends[b]];
}

// Each sequence's states follow the previous one's, or at least are apart from all others.
void expect_states_apart(const Automata& automata, bool ascending) {
  std::map<int32_t, int32_t> owners;
  int64_t shared = 0;
  const auto claim = [&](int32_t state, int32_t b) {
    shared += owners.emplace(state, b).first->second != b ? 1 : 0;
  };
  for (int32_t b = 0; b < automata.count(); ++b) claim(automata.starts[b], b);
  for (const Edge& edge : automata.edges) {
    claim(edge.from, edge.sequence);
    claim(edge.to, edge.sequence);
  }
  CHECK(shared == 0);
  if (!ascending) return;
  CHECK(std::is_sorted(owners.begin(), owners.end(),
                       [](const auto& a, const auto& b) { return a.second < b.second; }));
}

TEST_CASE("builders: RETURNN's staircases", "[builders][host]") {
  for (const char* name : {"plain", "loop", "skip", "ends", "per_sequence"}) {
    INFO(name);
    const Results file = load_vectors(std::string("staircase_") + name);
    const Staircase stairs{file["seq_lens"], file["with_loop"](0) != 0, file["max_skip"],
                           file["start_max_skip"], file["end_max_skip"]};
    expect_automata(built(staircase_fsa(stairs)), Automata::from_arrays(file));
    expect_automata(expected_staircase(stairs), Automata::from_arrays(file));
  }
}

TEST_CASE("builders: random staircases follow the definition", "[builders][host]") {
  for (int32_t seed = 0; seed < 300; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const int32_t sequences = random.between(0, 4);
    Staircase stairs{random.integers({sequences}, 0, 9), random.chance(0.5)};
    for (Array* skip : {&stairs.max_skip, &stairs.start_max_skip, &stairs.end_max_skip}) {
      if (random.chance(0.3)) continue;
      *skip = filled({random.pick({1, sequences})}, 0, NOPS_INT32);
      for (double& value : skip->values) value = random.pick({0, 1, 2, 3, 5, 12, INT32_MAX});
    }
    expect_automata(built(staircase_fsa(stairs, Setup::random(random))),
                    expected_staircase(stairs));
  }
}

TEST_CASE("builders: CTC has one path for each labelling of the target", "[builders][host]") {
  const Array targets = ints({6, 3}, {0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 1, 0, 1, 1, 0, 1, 0, 0});
  const Array target_lens = ints({0, 1, 2, 3, 3, 2});
  for (const int32_t blank : {0, 1, 2}) {
    for (const bool label_loop : {true, false}) {
      CAPTURE(blank, label_loop);
      Array given = targets;
      for (double& label : given.values) label += label >= blank ? 1 : 0;
      given(0, 0) = given(1, 2) = -5;  // past their lengths
      given(2, 2) = blank;
      const Automata automata = built(ctc_fsa(given, target_lens, blank, label_loop));
      CHECK_FALSE(automata.final_states.present());
      CHECK(automata.weights().values == std::vector<double>(automata.edges.size(), 0));
      CHECK(automata.starts[0] == automata.ends[0]);
      expect_states_apart(automata, true);
      int64_t wrong = 0;
      for (int32_t code = 1; code < 2 * 243; ++code) {  // a 1, then up to five ternary digits
        Labels frames;
        for (int32_t rest = code; rest > 2; rest /= 3) frames.push_back(rest % 3);
        for (int32_t b = 0; b < 6; ++b) {
          const Labels target(&given(b, 0), &given(b, 0) + entry(target_lens, b));
          const int64_t wanted = collapse(frames, blank, label_loop) == target ? 1 : 0;
          wrong += count_paths(automata, b, frames) != wanted ? 1 : 0;
        }
      }
      CHECK(wrong == 0);
    }
  }
}

TEST_CASE("builders: their automata go straight into the operations", "[builders]") {
  for (int32_t seed = 0; seed < random_cases(12); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    FsaCase fsa = random_ctc_case(random, 60, 3, 24, random.pick({1, 8, 17, 24}));
    const Results expected = reference_fsa(fsa);
    fsa.automata = built(
        ctc_fsa(fsa.targets, fsa.target_lens, fsa.blank, fsa.label_loop, Setup::random(random)));
    expect_close(reference_fsa(fsa), "d_scores", expected["d_scores"], 1e-9);
    fsa.targets = {};
    check_fsa(fsa);
    const Array lens = random.integers({3}, 0, 24);
    fsa.automata = seed % 2 == 0
                       ? built(staircase_fsa({lens, true, ints({1.0 * random.pick({0, 2, 5})})}))
                       : built(hmm_fsa(random.integers({3, 24}, 0, 23), lens, {0.5, 1, 3, true}));
    check_fsa(fsa);
  }
}

TEST_CASE("builders: random HMMs follow the definition", "[builders][host]") {
  for (int32_t seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const int32_t sequences = random.between(0, 4);
    const int32_t longest = random.between(0, 6);
    Array labels = random.integers({sequences, longest}, 0, 9);
    const Array lens = random.chance(0.7) ? random.integers({sequences}, 0, longest) : Array{};
    const float skips[] = {0, -1.5, 2, static_cast<float>(kInf)};
    HmmCosts costs{skips[random.between(0, 3)], 0.75, skips[seed % 4], random.chance(0.7)};
    if (!costs.has_skip) costs.skip = 0;
    Automata expected;
    for (int32_t b = 0; b < sequences; ++b) {
      const int32_t length = lens.present() ? entry(lens, b) : longest;
      const int32_t first = add_chain(expected, length);
      for (int32_t k = 1; k <= length; ++k) {
        const auto add = [&](int32_t from, double cost) {
          const auto label = static_cast<int32_t>(labels(b, k - 1));
          expected.edges.push_back({first + from, first + k, label, b, cost});
        };
        add(k - 1, costs.forward);
        add(k, costs.loop);
        if (k >= 2 && costs.has_skip && costs.skip < kInf) add(k - 2, costs.skip);
      }
      for (int32_t k = length; k < longest; ++k) labels(b, k) = -1;
    }
    expect_automata(built(hmm_fsa(labels, lens, costs, Setup::random(random))), expected);
  }
}

TEST_CASE("builders: joining keeps each automaton's edges and paths", "[builders][host]") {
  for (int32_t seed = 0; seed < 100; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    std::vector<Automata> parts(random.between(1, 4));
    int32_t sequences = 0;
    for (Automata& part : parts) {
      part = random_automata(random, {kStructures[seed % 2], random.between(0, 3), 5, 4});
      if (random.chance(0.2)) {  // numbers that cannot simply be shifted
        part = {{{INT32_MAX, 3, 0, 0, 1}, {3, 3, 1, 0, 0}}, {INT32_MAX}, {3}};
      }
      sequences += part.count();
    }
    FsaCase joined;
    joined.automata = built(join_fsas(parts, Setup::random(random)));
    REQUIRE(joined.automata.count() == sequences);
    expect_states_apart(joined.automata, false);
    joined.scores = random.integers({6, sequences, 4}, 0, 1, NOPS_FLOAT32);
    joined.lengths = random.integers({sequences}, 0, 6);
    const Results all = reference_fsa(joined);

    int32_t first_sequence = 0;
    int64_t first_edge = 0;
    for (const Automata& part : parts) {
      FsaCase alone;
      alone.automata = part;
      alone.scores = joined.scores.slice(1, first_sequence, part.count());
      alone.lengths = joined.lengths.slice(0, first_sequence, part.count());
      const Results own = reference_fsa(alone);
      expect_close(own, "loss", all["loss"].slice(0, first_sequence, part.count()), 1e-12);
      expect_equal(own, "labels", all["labels"].slice(1, first_sequence, part.count()));
      int64_t altered = 0;
      for (const Edge& edge : part.edges) {
        const Edge& kept = joined.automata.edges.at(first_edge++);
        altered += kept == Edge{kept.from, kept.to, edge.label, first_sequence + edge.sequence,
                                edge.weight}
                       ? 0
                       : 1;
      }
      CHECK(altered == 0);
      first_sequence += part.count();
    }
    CHECK(joined.automata.edge_count() == first_edge);
  }
  CHECK(built(join_fsas({})).count() == 0);
}

TEST_CASE("builders: bad values are named", "[builders][host]") {
  const Array lens = ints({3, 2});
  const Array bad = ints({1, -4});
  const Array labels = ints({2, 3}, {1, 2, 3, 4, 5, 6});
  const Array negative = ints({2, 3}, {1, 2, 3, 4, -5, 6});
  const auto nan = static_cast<float>(kNan);
  const auto inf = static_cast<float>(kInf);
  expect_count_refused(staircase_fsa({bad}), NOPS_ERROR_INDEX, {"seq_lens[1]", "-4"});
  expect_count_refused(staircase_fsa({lens, false, bad}), NOPS_ERROR_VALUE, {"max_skip[1]", "-4"});
  expect_count_refused(staircase_fsa({lens, false, {}, bad}), NOPS_ERROR_VALUE,
                       {"start_max_skip[1]", "-4"});
  expect_count_refused(staircase_fsa({lens, false, {}, {}, bad}), NOPS_ERROR_VALUE,
                       {"end_max_skip[1]", "-4"});
  expect_count_refused(staircase_fsa({lens, false, ints({1, 2, 3})}), NOPS_ERROR_SHAPE,
                       {"max_skip"});
  expect_count_refused(ctc_fsa(labels, lens, 5), NOPS_ERROR_INDEX, {"targets[1, 1]", "5", "blank"});
  expect_count_refused(ctc_fsa(negative, lens), NOPS_ERROR_INDEX, {"targets[1, 1]", "-5"});
  expect_count_refused(ctc_fsa(labels, lens, -1), NOPS_ERROR_INDEX, {"blank", "-1"});
  expect_count_refused(ctc_fsa(labels, ints({3, 4})), NOPS_ERROR_INDEX, {"target_lens[1]", "4"});
  expect_count_refused(hmm_fsa(negative, lens, {}), NOPS_ERROR_INDEX, {"labels[1, 1]", "-5"});
  expect_count_refused(hmm_fsa(labels, bad, {}), NOPS_ERROR_INDEX, {"label_lens[1]", "-4"});
  expect_count_refused(hmm_fsa(labels, lens, {.loop = nan}), NOPS_ERROR_VALUE, {"loop"});
  expect_count_refused(hmm_fsa(labels, lens, {.forward = -inf}), NOPS_ERROR_VALUE, {"forward"});
  expect_count_refused(hmm_fsa(labels, lens, {0, 0, nan, true}), NOPS_ERROR_VALUE, {"skip"});
  expect_count_refused(hmm_fsa(labels, lens, {.skip = 2}), NOPS_ERROR_VALUE, {"has_skip"});
  const Automata good{{{0, 1, 0, 0, 0}}, {0}, {1}};
  const Automata stray{{{0, 1, 0, 7, 0}}, {0}, {1}};
  expect_count_refused(join_fsas({good, stray}), NOPS_ERROR_INDEX,
                       {"parts[1]", "edges[3, 0]", "7"});
  Call join = join_fsas({good});
  join.args<nops_join_fsas_args>()->part_count = -1;
  expect_refusal(join, NOPS_ERROR_VALUE, {"part_count"});
  join.args<nops_join_fsas_args>()->part_count = 1;
  join.args<nops_join_fsas_args>()->parts = nullptr;
  expect_refusal(join, NOPS_ERROR_NULL, {"parts"});
}

TEST_CASE("builders: more edges than the limit are refused", "[builders][host]") {
  for (const Array& lens : {ints({100000}), ints({INT32_MAX, INT32_MAX, INT32_MAX}),
                            filled({3000}, 1000, NOPS_INT32)}) {
    expect_count_refused(staircase_fsa({lens}), NOPS_ERROR_TOO_LARGE, {"edges"});
  }
  expect_count_refused(staircase_fsa({ints({INT32_MAX}), true, ints({1})}), NOPS_ERROR_TOO_LARGE,
                       {});
  CHECK(built(staircase_fsa({ints({100000}), false, ints({1})})).edge_count() == 100000);
}

}  // namespace
}  // namespace nops::test
