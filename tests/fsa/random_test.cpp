// The automaton operations on seeded graphs of every structure, against float64.
#include <algorithm>

#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

// Random cases prove little unless most of their sequences have a path.
class Survey {
 public:
  void check(const FsaCase& fsa, Random& random) {
    const Results reference = reference_fsa(fsa);
    sequences_ += fsa.sequences();
    for (int64_t b = 0; b < fsa.sequences(); ++b) with_path_ += is_ok(reference, b) ? 1 : 0;
    check_fsa(fsa, reference, fsa.operations(), Setup::random(random));
  }
  void expect_mostly_paths() const { CHECK(2 * with_path_ > sequences_); }

 private:
  int64_t sequences_ = 0;
  int64_t with_path_ = 0;
};

void check_structure(Structure structure, bool shared, int32_t cases) {
  Survey survey;
  for (int32_t seed = 0; seed < random_cases(cases); ++seed) {
    CAPTURE(seed, structure);
    Random random(seed + 1000 * static_cast<int32_t>(structure) + (shared ? 500 : 0));
    const int32_t sequences = shared ? random.between(2, 20) : random.between(1, 5);
    const int32_t states = random.between(1, shared ? 40 : 70);
    const bool shallow = random.chance(0.4);
    const bool must_walk = structure == Structure::kBanded && !shallow;
    const int32_t frames = random.between(1, 20) + (must_walk ? states : 0);
    const Recipe recipe{structure, shared ? 1 : sequences, states, random.between(1, 40), shallow};
    survey.check(random_fsa_case(random, frames, sequences, recipe), random);
  }
  survey.expect_mostly_paths();
}

FsaCase tiny_case(Random& random) {
  const int32_t sequences = random.between(1, 3);
  const Recipe recipe{random.chance(0.5) ? Structure::kScattered : Structure::kBanded,
                      random.chance(0.3) ? 1 : sequences, random.between(1, 5),
                      random.between(1, 4)};
  return random_fsa_case(random, random.between(0, 5), sequences, recipe);
}

// Small integers add up exactly, and so make many ties.
void make_ties(FsaCase& fsa, Random& random) {
  fsa.kind = random.pick({NOPS_KIND_COST, NOPS_KIND_LOG_PROB});
  fsa.scores = random.integers(fsa.scores.shape, 0, random.between(0, 2), NOPS_FLOAT32);
  fsa.weights = {};
  for (Edge& edge : fsa.automata.edges) edge.weight = random.pick({0, 0, 0, 1});
  for (double& weight : fsa.automata.final_weights.values) weight = random.between(0, 1);
}

void expect_tie_rule(const FsaCase& fsa, const Results& expected, const Setup& setup) {
  INFO(fsa.describe());
  for (const Backend& backend : backends()) {
    const Results results = run_fsa(backend, Op::kViterbi, fsa, setup);
    for (const auto& [name, array] : results.arrays) expect_equal(results, name, expected[name]);
  }
}

TEST_CASE("fsa: tiny automata agree with enumerating every path", "[fsa]") {
  for (int32_t seed = 0; seed < random_cases(80); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const FsaCase fsa = tiny_case(random);
    const Results enumerated = enumerate_paths(fsa);
    const Results reference = reference_fsa(fsa);
    for (const char* name : {"loss", "cost", "d_scores", "d_weights", "fwdbwd", "status"}) {
      expect_close(reference, name, enumerated[name], 1e-10);
    }
    check_fsa(fsa, enumerated, fsa.operations(), Setup::random(random));
  }
}

TEST_CASE("fsa: viterbi breaks ties by edge index, then by final state", "[fsa]") {
  for (int32_t seed = 0; seed < random_cases(80); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    FsaCase tiny = tiny_case(random);
    make_ties(tiny, random);
    expect_tie_rule(tiny, enumerate_paths(tiny), Setup::random(random));

    const int32_t sequences = random.pick({1, 2, 9});
    const Recipe recipe{kStructures[seed % 4], random.pick({1, sequences}), random.between(10, 70),
                        5, random.chance(0.5)};
    FsaCase larger = random_fsa_case(random, random.between(10, 50), sequences, recipe);
    make_ties(larger, random);
    expect_tie_rule(larger, reference_fsa(larger), Setup::random(random));
  }
}

TEST_CASE("fsa: gradients match finite differences", "[fsa]") {
  Random random(1);
  for (const int32_t kind : kKinds) {
    for (const int32_t count : {1, 2}) {
      FsaCase fsa;
      fsa.kind = kind;
      fsa.scores = random.normals({4, 2, 3});
      fsa.lengths = ints({4, 3});
      fsa.d_loss = floats({2}, {0.5, -2});
      fsa.automata = random_automata(random, {Structure::kLongRows, count, 3, 3});
      fsa.weights = random.normals({fsa.automata.edge_count()});
      const auto objective = [&](const Results& results) {
        return fsa.d_loss(0) * results["loss"](0) + fsa.d_loss(1) * results["loss"](1);
      };
      REQUIRE(reference_fsa(fsa)["status"].values == std::vector<double>{0, 0});
      for (const auto& [name, input] :
           {std::pair{"d_scores", &fsa.scores}, {"d_weights", &fsa.weights}}) {
        const Array exact =
            finite_differences(*input, 1e-5, [&] { return objective(enumerate_paths(fsa)); });
        expect_close(reference_fsa(fsa), name, exact, 1e-8);
        for (const Backend& backend : kernel_backends()) {
          const Results results = run_fsa(backend, Op::kFullSumGradient, fsa);
          expect_close(results, name, exact, 2e-5);
          const Array own = finite_differences(
              *input, 0x1p-5, [&] { return objective(run_fsa(backend, Op::kFullSum, fsa)); });
          expect_close(results, name, own, 2e-3);
        }
      }
    }
  }
}

TEST_CASE("fsa: random scattered graphs", "[fsa]") {
  check_structure(Structure::kScattered, false, 30);
}
TEST_CASE("fsa: random banded graphs", "[fsa]") { check_structure(Structure::kBanded, false, 80); }
TEST_CASE("fsa: random graphs with long rows", "[fsa]") {
  check_structure(Structure::kLongRows, false, 30);
}
TEST_CASE("fsa: random graphs with hubs", "[fsa]") { check_structure(Structure::kHubs, false, 24); }
TEST_CASE("fsa: random shared graphs", "[fsa]") {
  for (const Structure structure : kStructures) check_structure(structure, true, 12);
}

TEST_CASE("fsa: random CTC targets", "[fsa]") {
  Survey survey;
  for (int32_t seed = 0; seed < random_cases(60); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const int32_t target_len = random.between(0, 20);
    const int32_t frames = random.between(target_len, 3 * target_len + 4);
    const int32_t sequences = random.between(1, 6);
    const int32_t labels = random.pick({2, 3, 5, 12, 40});
    survey.check(random_ctc_case(random, frames, sequences, labels, target_len), random);
  }
  survey.expect_mostly_paths();
}

TEST_CASE("fsa: states around vector, warp and block widths", "[fsa]") {
  Survey survey;
  Random random(2);
  for (const int32_t states : {3,  4,  5,  7,   8,   9,   15,  16,  17,  31,  32,   33,   47,  49,
                               63, 64, 65, 127, 128, 129, 255, 256, 257, 513, 1023, 1024, 1025}) {
    for (const Structure structure : {Structure::kBanded, kStructures[states % 4]}) {
      CAPTURE(states, structure);
      const Recipe recipe{structure, random.pick({1, 2, 2}), states, 11, true};
      survey.check(random_fsa_case(random, 4, 2, recipe), random);
    }
  }
  survey.expect_mostly_paths();
}

TEST_CASE("fsa: more states than shared memory holds", "[fsa]") {
  Survey survey;
  Random random(3);
  // Of 48, 64, 100 and 227 KiB, at 8 to 32 bytes a state.
  for (const int32_t states : {1500, 2100, 3100, 4200, 6200, 8300, 14600, 30000}) {
    if (slow_backends() && states % 700 != 0 && states < 30000) continue;
    CAPTURE(states);
    const Structure structure = states % 200 == 0 ? Structure::kScattered : Structure::kBanded;
    const int32_t sequences = states % 3 == 0 ? 1 : 2;
    survey.check(random_fsa_case(random, 3, sequences, {structure, 1, states, 7, true}), random);
  }
  survey.expect_mostly_paths();
}

TEST_CASE("fsa: CTC targets around vector, warp and block widths", "[fsa]") {
  Survey survey;
  Random random(4);
  for (const int32_t target_len :
       {3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 47, 48, 63, 64, 65, 127, 128, 129}) {
    if (slow_backends() && target_len > 65 && target_len != 128) continue;
    survey.check(random_ctc_case(random, target_len * 4 / 3 + 4, 2, 30, target_len), random);
  }
  survey.expect_mostly_paths();
}

TEST_CASE("fsa: long CTC targets around block and shared-memory sizes", "[fsa][large]") {
  Random random(5);
  for (const int32_t target_len : {255, 256, 511, 512, 513, 1024, 1600}) {
    if (slow_backends() && target_len > 256) break;
    const FsaCase fsa = random_ctc_case(random, target_len * 9 / 8, 1, 40, target_len);
    const Results reference = reference_fsa(fsa);
    REQUIRE(is_ok(reference, 0));
    check_fsa(fsa, reference, {Op::kCtcLossGradient}, Setup::random(random));
  }
}

TEST_CASE("fsa: B and D around vector, warp and block widths", "[fsa]") {
  Survey survey;
  Random random(6);
  for (const int32_t size : {3, 4, 5, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 127, 129, 257}) {
    CAPTURE(size);
    const Structure structure = kStructures[size % 4];
    survey.check(random_fsa_case(random, 4, size, {structure, 1, 9, 5, true}), random);
    if (slow_backends() && size > 33) continue;
    survey.check(random_ctc_case(random, 5, size, 4, 2), random);
  }
  for (const int32_t labels :
       {2, 3, 4, 7, 8, 9, 15, 16, 17, 31, 32, 33, 63, 64, 65, 255, 257, 1023, 1025, 5000, 13000}) {
    CAPTURE(labels);
    FsaCase ctc = random_ctc_case(random, 4, 2, labels, 2);
    ctc.kind = NOPS_KIND_LOGITS;
    survey.check(ctc, random);
    const Recipe recipe{Structure::kScattered, random.pick({1, 3}), std::min(labels, 600), labels,
                        true};
    survey.check(random_fsa_case(random, 3, 3, recipe), random);
  }
  survey.expect_mostly_paths();
}

TEST_CASE("fsa: more sequences than a grid's second axis holds", "[fsa][large]") {
  Survey survey;
  Random random(7);
  survey.check(random_fsa_case(random, 2, large(66000), {Structure::kLongRows, 1, 3, 2}), random);
  survey.expect_mostly_paths();
}

}  // namespace
}  // namespace nops::test
