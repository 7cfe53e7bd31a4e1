// What is particular to the automata on CUDA: the host cannot check a prepared buffer there.
#include "tests/fsa/case.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

void expect_all_bad_index(const Results& results) {
  for (const auto& [output, value] : {std::pair{"status", 3.0},
                                      {"loss", kNan},
                                      {"cost", kNan},
                                      {"d_scores", 0.0},
                                      {"d_weights", 0.0},
                                      {"posteriors", 0.0},
                                      {"labels", -1.0},
                                      {"edges", -1.0}}) {
    if (results.has(output)) expect_equal(results, output, filled(results[output].shape, value));
  }
}

TEST_CASE("cuda fsa: a buffer that is not prepared, cut short or beyond its bounds", "[cuda]") {
  const Backend& backend = backends().back();
  REQUIRE_FALSE(backend.on_cpu());
  const std::function<void(Prepared&)> spoilers[] = {
      [](Prepared& prepared) { prepared.buffer[0] ^= 1; },
      [](Prepared& prepared) { prepared.buffer.resize(400); },
      [](Prepared& prepared) { --prepared.bounds.states_each; },
      [](Prepared& prepared) { --prepared.bounds.edges_each; },
      [](Prepared& prepared) { --prepared.bounds.labels; },
  };
  Random random(1);
  for (const int32_t automata : {1, 3}) {
    FsaCase fsa = random_fsa_case(random, 5, 3, {Structure::kScattered, automata, 20, 5, true});
    for (const auto& spoil : spoilers) {
      CAPTURE(automata, &spoil - spoilers);
      Prepared prepared = prepare(fsa.automata);
      spoil(prepared);
      fsa.prepared = std::make_shared<Prepared>(prepared);
      for (const Op op : {Op::kFullSum, Op::kFullSumGradient, Op::kViterbi}) {
        expect_all_bad_index(run_fsa(backend, op, fsa));
      }
    }
  }
}

}  // namespace
}  // namespace nops::test
