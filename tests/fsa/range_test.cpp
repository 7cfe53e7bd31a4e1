// The stated accuracy however the scores are spread, and what happens beyond their stated range.
#include <cfloat>
#include <cmath>

#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

// A case for each kernel: CTC, which is also a banded edge list; scattered; long rows; shared.
std::vector<FsaCase> one_of_each(Random& random, int32_t frames) {
  std::vector<FsaCase> cases{
      random_ctc_case(random, frames, 2, 9, std::min(frames / 3, 40)),
      random_fsa_case(random, frames, 2, {Structure::kScattered, 2, 20, 9, true}),
      random_fsa_case(random, frames, 1, {Structure::kLongRows, 1, 18, 9, true}),
      random_fsa_case(random, frames, 5, {Structure::kHubs, 1, 12, 9, true})};
  for (FsaCase& fsa : cases) fsa.standard_normal = false;
  return cases;
}

using Draw = std::function<double(Random& random, int64_t t, int64_t label)>;

void check_costs(int32_t frames, const Draw& draw) {
  for (const int32_t kind : kKinds) {
    Random random(frames + kind);
    std::vector<FsaCase> cases = one_of_each(random, frames);
    if (slow_backends()) cases = {cases[0], cases[kind]};
    for (FsaCase& fsa : cases) {
      fsa.kind = kind;
      for (int64_t i = 0; i < fsa.scores.size(); ++i) {
        const double cost = draw(random, i / fsa.labels() / fsa.sequences(), i % fsa.labels());
        fsa.scores(i) = static_cast<float>(kind == NOPS_KIND_COST ? cost : -cost);
      }
      check_fsa(fsa, Setup::random(random));
    }
  }
}

// From the start, label 0 leads along one chain to the end, and label 1 along another.
FsaCase two_ways(int64_t frames, int64_t sequences, double first_cost, double second_cost) {
  FsaCase fsa;
  fsa.scores = filled({frames, sequences, 2}, 0);
  for (int64_t i = 0; i < fsa.scores.size(); ++i) fsa.scores(i) = i % 2 ? second_cost : first_cost;
  fsa.scores.round();
  fsa.automata = {
      {{0, 1, 0, 0, 0}, {1, 1, 0, 0, 0}, {0, 2, 1, 0, 0}, {2, 2, 1, 0, 0}}, {0}, {0}, ints({1, 2})};
  return fsa;
}

// Out of range a loss is coarse, and its gradient finite.
void expect_coarse(const Results& results, const Results& reference, const FsaCase& fsa,
                   double tolerance) {
  const char* name = results.has("cost") ? "cost" : "loss";
  expect_equal(results, "status", filled({fsa.sequences()}, NOPS_SEQUENCE_OK));
  expect_close(results, name, reference[name], tolerance, 1e-3);
  if (results.has("d_scores")) expect_close(results, "d_scores", filled(fsa.scores.shape, 0), 2);
}

// `status` is OK unless one cost alone is out of range, which counts as infinite.
void expect_coarse_or(const FsaCase& fsa, int32_t status, double tolerance) {
  const Results reference = reference_fsa(fsa);
  for (const Backend& backend : kernel_backends()) {
    for (const Op op : fsa.operations()) {
      if (op == Op::kBaumWelch) continue;
      const Results results = run_fsa(backend, op, fsa);
      if (status == NOPS_SEQUENCE_OK) {
        expect_coarse(results, reference, fsa, tolerance);
        continue;
      }
      const bool no_path = status == NOPS_SEQUENCE_NO_PATH;
      expect_equal(results, "status", filled({fsa.sequences()}, status));
      expect_equal(results, op == Op::kViterbi ? "cost" : "loss",
                   filled({fsa.sequences()}, no_path ? kInf : kNan));
      if (results.has("d_scores")) {
        expect_equal(results, "d_scores", filled(fsa.scores.shape, no_path ? 0 : kNan));
      }
    }
  }
}

TEST_CASE("fsa: peaked scores", "[fsa]") {
  check_costs(60, [](Random& random, int64_t t, int64_t label) {
    return label == t * 5 % 9 ? 0.01 * random.uniform() : 60 + 30 * random.normal();
  });
}

TEST_CASE("fsa: widely spread scores", "[fsa]") {
  check_costs(30, [](Random& random, int64_t, int64_t) { return 3000 * random.normal(); });
  check_costs(31, [](Random& random, int64_t, int64_t) {
    return random.normal() * std::pow(10, random.between(-6, 4));
  });
}

TEST_CASE("fsa: close rivals among large scores", "[fsa]") {
  check_costs(24, [](Random& random, int64_t t, int64_t) {
    return (t % 3 == 0 ? -9000 : 7000) + 2000 * random.between(0, 1) + random.normal();
  });
}

TEST_CASE("fsa: offset scores", "[fsa]") {
  check_costs(40, [](Random& random, int64_t, int64_t) { return 20000 + random.normal(); });
  check_costs(41, [](Random& random, int64_t, int64_t) { return -300 + random.normal(); });
  check_costs(12, [](Random& random, int64_t t, int64_t) {
    return (t % 2 == 0 ? 9e5 : -9e5) + random.normal();
  });
}

TEST_CASE("fsa: scattered impossible scores", "[fsa]") {
  check_costs(15, [](Random& random, int64_t, int64_t) {
    return random.chance(0.15) ? kInf : random.normal();
  });
}

TEST_CASE("fsa: large weights and final weights", "[fsa]") {
  Random random(1);
  for (const double offset : {0.0, 150.0, -20000.0}) {
    for (FsaCase& fsa : one_of_each(random, 20)) {
      fsa.targets = {};
      const auto draw = [&] {
        return static_cast<float>(offset + 500 * random.pick({-1, 0, 0, 0, 1}) + random.normal());
      };
      for (Edge& edge : fsa.automata.edges) edge.weight = draw();
      for (double& weight : fsa.weights.values) weight = draw();
      fsa.automata.final_weights = filled(fsa.automata.final_states.shape, 0);
      for (double& weight : fsa.automata.final_weights.values) weight = draw();
      check_fsa(fsa, Setup::random(random));
    }
  }
}

TEST_CASE("fsa: a path that falls far behind and then wins is not pruned", "[fsa]") {
  for (const int64_t sequences : {1, 3}) {
    FsaCase fsa = two_ways(40, sequences, 0, 20000);
    for (int64_t i = fsa.scores.size() / 2; i < fsa.scores.size(); i += 2) {
      fsa.scores(i) = 20000.0625;
      fsa.scores(i + 1) = 0;
    }
    REQUIRE(reference_fsa(fsa)["posteriors"](0, 0, 1) > 0.7);
    check_fsa(fsa);
  }
}

TEST_CASE("fsa: 4,000 frames of random scores keep a gradient error of 1e-5", "[fsa][large]") {
  Random random(2);
  FsaCase speech = random_ctc_case(random, large(4000), 1, 32, large(800));
  speech.kind = NOPS_KIND_LOGITS;
  check_fsa(speech, reference_fsa(speech), {Op::kCtcLossGradient, Op::kFullSumGradient});
  for (FsaCase& fsa : one_of_each(random, large(4000))) {
    fsa.standard_normal = true;
    check_fsa(fsa, Setup::random(random));
  }
}

TEST_CASE("fsa: long inputs whose rounding errors all point one way", "[fsa][large]") {
  check_costs(large(3000), [](Random&, int64_t, int64_t label) { return 0.1 + 0.37 * label; });
  for (const int64_t sequences : {1, 2}) {
    FsaCase fsa = two_ways(large(20000), sequences, 0.3, 33.7);
    fsa.automata.edges[1].weight = 33.4F;
    check_fsa(fsa);
  }
}

TEST_CASE("fsa: a cost beyond the range spares the paths that avoid it", "[fsa]") {
  for (const double huge : {9e5, 2e6, 1e7, 3e9, 1e30, double{FLT_MAX}}) {
    for (const int64_t sequences : {1, 2}) {
      CAPTURE(huge, sequences);
      const std::vector<Op> operations{Op::kFullSum, Op::kFullSumGradient, Op::kViterbi};
      const int64_t frames = huge == 9e5 && !slow_backends() ? 5000 : 20;  // past 2^32 in total
      FsaCase fsa = two_ways(frames, sequences, 0.5, huge);
      check_fsa(fsa, reference_fsa(fsa), operations);
      fsa = two_ways(20, sequences, 0.5, 0.25);
      fsa.automata.edges[3].weight = static_cast<float>(huge);
      check_fsa(fsa, reference_fsa(fsa), operations);
      fsa.automata.edges[3].weight = 0;
      fsa.automata.final_weights = floats({2}, {0, huge});
      check_fsa(fsa, reference_fsa(fsa), operations);
    }
  }
}

TEST_CASE("fsa: totals beyond the range never wrap around", "[fsa]") {
  for (const auto& [frames, cost] : {std::pair{1, 3e6},
                                     {1, 3e9},
                                     {3, 1e38},
                                     {9, 9e5},
                                     {40, 9e5},
                                     {slow_backends() ? 100 : 5000, 9e5}}) {
    for (const int64_t sequences : {1, 2}) {
      for (const double sign : {1, -1}) {
        CAPTURE(frames, cost, sequences, sign);
        int32_t status = sign > 0 ? NOPS_SEQUENCE_NO_PATH : NOPS_SEQUENCE_NOT_FINITE;
        if (cost < 5e6) status = NOPS_SEQUENCE_OK;
        FsaCase fsa = two_ways(frames, sequences, sign * cost, sign * cost);
        expect_coarse_or(fsa, status, 0);
        fsa.set_targets(filled({sequences, 1}, 1, NOPS_INT32));
        expect_coarse_or(fsa, status, 0);
      }
    }
  }
}

TEST_CASE("fsa: a total that leaves the range and returns is coarse", "[fsa]") {
  for (const double sign : {1, -1}) {
    for (const int64_t sequences : {1, 2}) {
      CAPTURE(sign, sequences);
      FsaCase fsa = two_ways(80, sequences, sign * 9e5, sign * 9e5);
      for (int64_t i = fsa.scores.size() / 2; i < fsa.scores.size(); ++i) fsa.scores(i) *= -1;
      expect_coarse_or(fsa, NOPS_SEQUENCE_OK, 1000);
      fsa.set_targets(filled({sequences, 1}, 1, NOPS_INT32));
      expect_coarse_or(fsa, NOPS_SEQUENCE_OK, 1000);
    }
  }
}

TEST_CASE("fsa: a diverged model has a finite loss", "[fsa]") {
  Random random(3);
  FsaCase fsa;
  fsa.kind = NOPS_KIND_LOGITS;
  fsa.scores = random.normals({300, 1, 6});
  fsa.set_targets(ints({1, 4}, {1, 2, 2, 3}));
  const auto lead_by = [&](int64_t label, double lead) {
    for (int64_t t = 0; t < fsa.frames(); ++t) fsa.scores(t, 0, label) = lead;
  };
  // The lead of a label outside the target leaves the gradient as accurate as ever.
  lead_by(5, 5e4);
  REQUIRE(std::abs(reference_fsa(fsa)["loss"](0) - 1.5e7) < 1e3);
  check_fsa(fsa);
  // A blank that far ahead makes each of the target's labels cost as much.
  lead_by(0, 4e6);
  expect_coarse_or(fsa, NOPS_SEQUENCE_OK, 0);
  lead_by(5, 1e30);
  expect_coarse_or(fsa, NOPS_SEQUENCE_NO_PATH, 0);
  // Log-probabilities of the same size.
  fsa.kind = NOPS_KIND_LOG_PROB;
  for (double& score : fsa.scores.values) score = static_cast<float>(random.normal() - 5e4);
  expect_coarse_or(fsa, NOPS_SEQUENCE_OK, 0);
}

TEST_CASE("fsa: far beyond the range, each frame still has posteriors", "[fsa]") {
  FsaCase fsa;
  fsa.scores = filled({300, 1, 4}, 2e5);
  fsa.set_targets(ints({1, 3}, {1, 2, 3}));
  for (const Backend& backend : kernel_backends()) {
    for (const Op op : {Op::kCtcLossGradient, Op::kFullSumGradient}) {
      const Results results = run_fsa(backend, op, fsa);
      for (int64_t t = 0; t < fsa.frames(); ++t) {
        const std::vector<double> frame = results["posteriors"].slice(0, t, 1).values;
        INFO(results.origin << ", frame " << t);
        REQUIRE(frame[0] + frame[1] + frame[2] + frame[3] > (backend.on_cpu() ? 0.999 : 1e-3));
      }
    }
  }
}

TEST_CASE("fsa: a useless branch has no effect, unless its weight counts as -inf", "[fsa]") {
  FsaCase fsa = two_ways(20, 1, 0.5, 0.25);
  fsa.automata.final_states = ints({1});
  const std::vector<Op> operations{Op::kFullSum, Op::kFullSumGradient, Op::kViterbi};
  for (const double weight : {-9e5, -4.9e6}) {
    fsa.automata.edges[3].weight = weight;
    check_fsa(fsa, reference_fsa(fsa), operations);
  }
  fsa.automata.edges[3].weight = -1e7;
  expect_coarse_or(fsa, NOPS_SEQUENCE_NOT_FINITE, 0);
}

}  // namespace
}  // namespace nops::test
