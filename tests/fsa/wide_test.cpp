// The stated accuracy on scores like a trained model's, and on graphs with very many edges into a
// state, out of one, or with one label. A float sum loses their small terms on every frame.
#include <cmath>

#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

// One label is `lead` ahead in each frame, mostly the same one.
Array trained_scores(Random& random, const Shape& shape, double lead, double noise = 1,
                     double chance_of_another = 0.1) {
  Array scores = random.normals(shape, noise);
  for (int64_t row = 0; row < shape[0] * shape[1]; ++row) {
    const int64_t label = random.chance(chance_of_another) ? random.between(0, shape[2] - 1) : 1;
    scores(row * shape[2] + label) += lead;
  }
  scores.round();
  return scores;
}

// In these three any labelling is a path, so that the loss from logits is 0 and has no relative
// error to spare.
Automata loops(int32_t labels) {
  Automata automata{{}, {0}, {0}};
  for (int32_t d = 0; d < labels; ++d) automata.edges.push_back({0, 0, d, 0, 0});
  return automata;
}

// State d follows the label d or, `by_source`, comes before it.
Automata bigram(int32_t labels, bool by_source = false) {
  Automata automata{{}, {1}, {0}, filled({labels}, 0, NOPS_INT32)};
  for (int32_t from = 0; from < labels; ++from) {
    automata.final_states(from) = from;
    for (int32_t to = 0; to < labels; ++to) {
      automata.edges.push_back({from, to, by_source ? from : to, 0, 0});
    }
  }
  return automata;
}

Automata parallel_edges(int32_t edges, int32_t labels) {
  Automata automata{{}, {0}, {0}};
  const auto weight = static_cast<float>(std::log(edges / labels));
  for (int32_t e = 0; e < edges; ++e) automata.edges.push_back({0, 0, e % labels, 0, weight});
  return automata;
}

// A chain with loops, whose every `gap`-th state also leads back to the start by two more labels.
Automata chain_with_returns(int32_t states, int32_t gap, double return_cost) {
  Automata automata{{}, {0}, {0}};
  for (int32_t s = 0; s < states; ++s) {
    automata.edges.push_back({s, s, 1, 0, s == 0 ? 0.0 : 3.0});
    automata.edges.push_back({s, (s + 1) % states, 1, 0, 30});
    if (s == 0 || s % gap != 0) continue;
    automata.edges.push_back({0, s, 0, 0, 0});
    automata.edges.push_back({s, 0, 1, 0, return_cost});
  }
  return automata;
}

void check_logits(const Automata& automata, const Array& scores) {
  FsaCase fsa;
  fsa.kind = NOPS_KIND_LOGITS;
  fsa.automata = automata;
  fsa.scores = scores;
  const Results reference = reference_fsa(fsa);
  REQUIRE(is_ok(reference, 0));
  check_fsa(fsa, reference, {Op::kFullSumGradient});
}

TEST_CASE("fsa: 5,000 loops, a bigram over 500 labels, and 100,000 parallel edges",
          "[fsa][large][huge]") {
  Random random(1);
  check_logits(loops(5000), trained_scores(random, {2000, 1, 5000}, 17));
  check_logits(bigram(500), trained_scores(random, {200, 1, 500}, 17));
  check_logits(parallel_edges(100000, 500), trained_scores(random, {200, 1, 500}, 17));
}

TEST_CASE("fsa: wide graphs on a trained model's scores", "[fsa]") {
  Random random(2);
  const int64_t frames = slow_backends() ? 20 : 120;
  for (const int64_t sequences : {1, 4}) {
    CAPTURE(sequences);
    check_logits(loops(1500), trained_scores(random, {frames, sequences, 1500}, 18));
    check_logits(parallel_edges(3000, 3), trained_scores(random, {frames, sequences, 3}, 9));
    for (const bool by_source : {false, true}) {
      check_logits(bigram(48, by_source), trained_scores(random, {frames, sequences, 48}, 17));
    }
  }
  check_logits(chain_with_returns(1200, 4, 0), trained_scores(random, {frames, 1, 2}, 17.5, 0, 0));
}

// Half a float's last bit is exp(-16.64), so these leads lose the most. With the same scores on
// every frame, nothing averages out.
TEST_CASE("fsa: a few rivals, each just below a float's last bit", "[fsa]") {
  Random random(3);
  for (const int32_t labels : {3, 4, 9}) {
    for (const double lead : {15.6, 16.7, 17.4}) {
      if (slow_backends() && lead != 16.7) continue;
      CAPTURE(labels, lead);
      const Array scores =
          trained_scores(random, {slow_backends() ? 400 : 1500, 1, labels}, lead, 0, 0);
      check_logits(loops(labels), scores);
      check_logits(bigram(labels), scores);
    }
  }
}

TEST_CASE("fsa: random graphs and targets on a trained model's scores", "[fsa]") {
  for (int32_t seed = 0; seed < random_cases(20); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const int32_t sequences = random.pick({1, 2, 5});
    const int32_t labels = random.pick({3, 30, 300});
    const Recipe recipe{kStructures[seed % 4], random.pick({1, sequences}), 40, labels, true};
    FsaCase fsa = seed % 5 == 0 ? random_ctc_case(random, 60, sequences, labels, 20)
                                : random_fsa_case(random, 60, sequences, recipe);
    fsa.standard_normal = false;
    fsa.kind = NOPS_KIND_LOGITS;
    fsa.scores = trained_scores(random, fsa.scores.shape, random.between(10, 25));
    check_fsa(fsa, Setup::random(random));
  }
}

// The CPU sums a dense graph in plain doubles, except for states and weights this far behind.
TEST_CASE("fsa: dense graphs whose states lie thousands of nats apart", "[fsa]") {
  Random random(4);
  for (const int64_t sequences : {1, 5, 19}) {
    for (const double spread : {30.0, 300.0, 3000.0}) {
      CAPTURE(sequences, spread);
      FsaCase fsa;
      fsa.automata = bigram(12, spread == 300);
      fsa.scores = random.normals({12, sequences, 12}, spread);
      check_fsa(fsa);
      for (Edge& edge : fsa.automata.edges) {
        edge.weight = random.chance(0.3) ? kInf : static_cast<float>(spread * random.normal());
      }
      check_fsa(fsa);
    }
  }
}

}  // namespace
}  // namespace nops::test
