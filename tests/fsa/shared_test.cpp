// The CPU sums a shared dense automaton in plain doubles, and again with exponents for the
// sequences that those leave in doubt. Here are the graphs that it rearranges, and each cause of
// doubt.
#include <algorithm>
#include <cmath>

#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

constexpr int32_t kIsland = 16;  // with fewer states, two islands would count as a band
constexpr int32_t kLabels = 2 * kIsland;

void make_all_final(Automata& automata, int32_t states) {
  automata.final_states = filled({states}, 0, NOPS_INT32);
  for (int32_t s = 0; s < states; ++s) automata.final_states(s) = s;
  automata.final_weights = filled({states}, 0);
}

// A pruned trigram as in lattice-free MMI. Each pair of phones has a first state and a looping one,
// which are twins. `mirrored` turns the edges round, so that labels go by the source state.
Automata trigram(Random& random, bool mirrored, int32_t phones = 7) {
  const int32_t pairs = phones * phones;
  Automata automata{{}, {2}, {0}};
  make_all_final(automata, 2 * pairs);
  for (int32_t pair = 0; pair < pairs; ++pair) {
    const auto add = [&](int32_t to) {
      const auto weight = static_cast<float>(2 + random.normal());
      for (const int32_t from : {2 * pair, 2 * pair + 1}) {
        automata.edges.push_back(
            {mirrored ? to : from, mirrored ? from : to, to % kLabels, 0, weight});
      }
    };
    add(2 * pair + 1);
    for (int32_t phone = 0; phone < phones; ++phone) {
      if (random.chance(0.8)) add(2 * (pair % phones * phones + phone));
    }
    automata.final_weights(2 * pair) = automata.final_weights(2 * pair + 1) = random.between(0, 3);
  }
  return automata;
}

// Two full bigrams without an edge between them, over the lower and the upper half of the labels.
// The start state leads to both. `mirrored` makes the sweeps run the other way.
Automata two_islands(bool mirrored) {
  constexpr int32_t kStart = kLabels;
  Automata automata{{}, {kStart}, {0}};
  make_all_final(automata, kLabels + 1);
  for (int32_t to = 0; to < kLabels; ++to) {
    automata.edges.push_back({kStart, to, to, 0, 0});
    for (int32_t from = 0; from < kLabels; ++from) {
      if (from / kIsland != to / kIsland) continue;
      automata.edges.push_back({from, to, mirrored ? from : to, 0, 0.125 * (from * to % 5)});
    }
  }
  return automata;
}

FsaCase costs_on(const Automata& automata, Random& random, int64_t frames, int64_t sequences) {
  FsaCase fsa;
  fsa.automata = automata;
  fsa.scores = random.normals({frames, sequences, kLabels});
  fsa.d_loss = random.normals({sequences});
  return fsa;
}

void handicap(FsaCase& fsa, int64_t t, int64_t b, int32_t island, double cost) {
  for (int32_t d = 0; d < kIsland; ++d) fsa.scores(t, b, island * kIsland + d) += cost;
  fsa.scores.round();
}

void check_sums(const FsaCase& fsa) {
  std::vector<Op> operations = fsa.operations();
  std::erase(operations, Op::kViterbi);
  check_fsa(fsa, reference_fsa(fsa), operations, {.scratch_share = fsa.frames() % 2 * 1.0});
}

// A loop that no path reaches changes no sum. But with a large weight it takes all others below the
// floor of plain doubles, so that every sequence is summed with exponents. Those round differently.
void expect_exponents(const FsaCase& fsa, Op op, int32_t b, bool expected) {
  const auto with_loop = [&](double cost) {
    FsaCase changed = fsa;
    std::vector<Edge>& edges = changed.automata.edges;
    for (int64_t e = 0; e < fsa.automata.edge_count() && fsa.weights.present(); ++e) {
      edges[e].weight = fsa.weights(e);
    }
    changed.weights = {};
    const int32_t unreached = std::ranges::max(edges, {}, &Edge::from).from + 1;
    edges.push_back({unreached, unreached, 0, 0, cost});
    return changed;
  };
  const std::string name = op == Op::kBaumWelch ? "fwdbwd" : "d_scores";
  for (const Backend& backend : kernel_backends()) {
    if (!backend.on_cpu()) continue;
    CAPTURE(backend.name, name, b);
    const bool same = run_fsa(backend, op, with_loop(0)).only(b, true)[name].values ==
                      run_fsa(backend, op, with_loop(-500)).only(b, true)[name].values;
    CHECK(same == expected);
  }
}

TEST_CASE("fsa: twin states, and states that are nearly twins", "[fsa]") {
  for (int32_t seed = 0; seed < random_cases(8); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    FsaCase fsa = random_scores(random, 14 + seed, random.pick({4, 7, 19}), kLabels);
    Automata& automata = fsa.automata = trigram(random, seed % 2 == 1);
    const auto any_edge = [&]() -> Edge& {
      return automata.edges[random.between(0, automata.edge_count() - 1)];
    };
    for (int32_t n = 0; n < 4; ++n) {
      automata.final_weights(random.between(0, automata.final_weights.size() - 1)) = 5;
      any_edge().weight = n == 0 ? kInf : 0;
      any_edge().label = random.between(0, kLabels - 1);
      automata.edges.push_back(Edge(any_edge()));
    }
    if (seed % 4 >= 2) {
      fsa.weights = automata.weights();
      for (double& weight : fsa.weights.values) weight = random.chance(0.03) ? -1 : weight;
    }
    check_sums(fsa);
    expect_exponents(fsa, Op::kFullSumGradient, 0, false);
  }
}

// The large graph's states are divided among threads, which parts some twins.
TEST_CASE("fsa: twin states on scores that defeat plain doubles", "[fsa]") {
  Random random(6);
  for (const bool mirrored : {false, true}) {
    const int32_t phones = slow_backends() ? 7 : 18;
    CAPTURE(mirrored, phones);
    FsaCase fsa = costs_on(trigram(random, mirrored, phones), random, 13, 4);
    for (double& score : fsa.scores.values) score *= 256;
    check_sums(fsa);
    expect_exponents(fsa, Op::kFullSumGradient, 0, true);
  }
}

TEST_CASE("fsa: a dense graph without twins or blocks keeps its exponents", "[fsa]") {
  constexpr int32_t kStates = 200;
  Random random(5);
  Automata automata{{}, {0}, {0}};
  make_all_final(automata, kStates);
  for (int32_t e = 0; e < 6 * kStates; ++e) {
    const int32_t to = random.between(0, kStates - 1);
    automata.edges.push_back({e % kStates, to, to % kLabels, 0, 1});
  }
  const FsaCase fsa = costs_on(automata, random, 16, 5);
  check_sums(fsa);
  expect_exponents(fsa, Op::kFullSumGradient, 0, true);
}

TEST_CASE("fsa: peaked and masked scores stay in plain doubles", "[fsa]") {
  Random random(1);
  FsaCase fsa = costs_on(trigram(random, false), random, 31, 5);
  for (int64_t t = 0; t < fsa.frames(); ++t) {
    fsa.scores(t, 1, random.between(0, kLabels - 1)) -= 25;
    fsa.scores(t, 2, random.between(0, kLabels - 1)) = kInf;
    fsa.scores(t, 3, random.between(0, kLabels - 1)) = 1e4;
  }
  fsa.scores(7, 4, 3) = kNan;
  fsa.scores.round();
  check_sums(fsa);
  for (const int32_t b : {0, 1, 2, 3}) {
    expect_exponents(fsa, Op::kFullSumGradient, b, false);
    // The logarithm of a floored label's posterior would be wrong.
    expect_exponents(fsa, Op::kBaumWelch, b, b == 3);
  }
}

// Sequence b's island is 40 b nats behind half-way, and level with the other at the end.
TEST_CASE("fsa: a shared automaton's states fall behind and catch up", "[fsa]") {
  Random random(2);
  for (const bool mirrored : {false, true}) {
    CAPTURE(mirrored);
    FsaCase fsa = costs_on(two_islands(mirrored), random, mirrored ? 24 : 25, 19);
    fsa.lengths = random.integers({19}, 24, fsa.frames());
    for (int64_t b = 0; b < 19; ++b) {
      for (int64_t t = 2; t < 22; ++t) handicap(fsa, t, b, t < 12 ? 0 : 1, 4.0 * b);
    }
    check_sums(fsa);
    expect_exponents(fsa, Op::kFullSumGradient, 3, false);
    expect_exponents(fsa, Op::kFullSumGradient, 12, true);

    // From logits the gradient is written in two parts, and the second attempt starts it afresh.
    fsa.kind = NOPS_KIND_LOGITS;
    fsa.scores = narrowed(fsa.scores, NOPS_BFLOAT16);
    check_sums(fsa);
    for (const Backend& backend : kernel_backends()) {
      FsaCase narrow = fsa;
      narrow.gradient_dtype = NOPS_BFLOAT16;
      const Array wide = run_fsa(backend, Op::kFullSumGradient, fsa)["d_scores"];
      expect_equal(run_fsa(backend, Op::kFullSumGradient, narrow), "d_scores",
                   narrowed(wide, NOPS_BFLOAT16));
    }
  }
}

TEST_CASE("fsa: states that stay behind raise no doubt", "[fsa]") {
  Random random(3);
  FsaCase fsa = costs_on(two_islands(false), random, 20, 4);
  for (int64_t t = 0; t < 20; ++t) handicap(fsa, t, 0, 0, 50);
  check_sums(fsa);
  expect_exponents(fsa, Op::kFullSumGradient, 0, false);
}

TEST_CASE("fsa: a shared automaton's only paths have a floored score or weight", "[fsa]") {
  enum Cause { kScore, kWeight, kFinalWeight };
  Random random(4);
  for (const bool mirrored : {false, true}) {
    for (const Cause cause : {kScore, kWeight, kFinalWeight}) {
      CAPTURE(mirrored, cause);
      FsaCase fsa = costs_on(two_islands(mirrored), random, 13, 6);
      fsa.lengths = ints({13, 13, 13, 12, 13, 0});
      // An impossible frame leaves all but sequence 0 one island, and sequence 4 none.
      for (int64_t b = 1; b < 5; ++b) handicap(fsa, b % 2 == 0 ? 1 : 10, b, 0, kInf);
      handicap(fsa, 6, 4, 1, kInf);
      for (int64_t b = 0; b < 5 && cause == kScore; ++b) handicap(fsa, 5, b, 1, 1000);
      for (Edge& edge : fsa.automata.edges) {
        const bool enters = edge.from == fsa.automata.starts[0] && edge.label >= kIsland;
        if (cause == kWeight && enters) edge.weight = 1000;
      }
      for (int32_t s = kIsland; s <= kLabels && cause == kFinalWeight; ++s) {
        fsa.automata.final_weights(s) = 1000;
      }
      check_sums(fsa);
      expect_exponents(fsa, Op::kFullSumGradient, 0, false);
      expect_exponents(fsa, Op::kFullSumGradient, 2, true);
    }
  }
}

}  // namespace
}  // namespace nops::test
