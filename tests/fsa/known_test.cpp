// Results known from elsewhere: RETURNN's, OpenFst's, and those worked out directly for inputs that
// have broken other libraries.
#include <cfloat>
#include <cmath>

#include "tests/fsa/builders/calls.h"
#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

// One sequence with blank 0.
FsaCase ctc(int32_t kind, int64_t labels, const std::vector<double>& scores,
            const std::vector<double>& target) {
  FsaCase fsa;
  fsa.kind = kind;
  fsa.scores = floats({std::ssize(scores) / labels, 1, labels}, scores);
  fsa.set_targets(ints({1, std::ssize(target)}, target));
  return fsa;
}

// The gradient calls that take a CTC case, on every backend.
std::vector<Results> gradients(const FsaCase& fsa) {
  std::vector<Results> all;
  for (const Backend& backend : backends()) {
    for (const Op op : {Op::kCtcLossGradient, Op::kFullSumGradient}) {
      all.push_back(run_fsa(backend, op, fsa));
    }
  }
  return all;
}

void expect_loss(const FsaCase& fsa, double loss, double tolerance = 1e-5) {
  for (const Results& results : gradients(fsa)) {
    expect_close(results, "loss", floats({1}, {loss}), tolerance);
    expect_equal(results, "status", ints({loss == kInf ? 1.0 : 0.0}));
  }
}

TEST_CASE("fsa: RETURNN's Baum-Welch results", "[fsa]") {
  for (const char* name : {"baum_welch_ctc", "baum_welch_cyclic", "baum_welch_staircase"}) {
    INFO(name);
    const Results file = load_vectors(name);
    FsaCase fsa;
    fsa.scores = file["am_scores"];
    fsa.automata = Automata::from_arrays(file);
    fsa.lengths = filled({fsa.sequences()}, 0, NOPS_INT32);
    const Array& mask = file["float_idx"];
    for (int64_t i = 0; i < mask.size(); ++i) fsa.lengths(i % fsa.sequences()) += mask(i);

    std::vector<FsaCase> forms{fsa};  // and the same automata from the library's own builders
    if (file.has("targets")) {
      forms.push_back(fsa);
      forms.back().automata = built(ctc_fsa(file["targets"], file["target_lens"]));
    } else if (file.has("seq_lens")) {
      forms.push_back(fsa);
      forms.back().automata = built(staircase_fsa({file["seq_lens"], true, ints({2})}));
    }
    for (const FsaCase& form : forms) {
      std::vector<Results> runs{reference_fsa(form)};
      for (const Backend& backend : backends()) {
        runs.push_back(run_fsa(backend, Op::kBaumWelch, form));
      }
      for (const Results& run : runs) {
        expect_close(run, "fwdbwd", file["fwdbwd"], 2e-5, 2e-5);
        expect_close(run, "obs_scores", file["obs_scores"], 2e-5, 2e-5);
      }
    }
  }
}

TEST_CASE("fsa: OpenFst's values for the WSJ graphs", "[fsa]") {
  const std::string data = environment("NATIVEOPS_TEST_DATA");
  if (data.empty()) NOPS_SKIP("NATIVEOPS_TEST_DATA is not set: see CONTRIBUTING.md for wsj/");
  struct Row {
    const char* graph;
    int64_t frames;
    double full_sum;
    double viterbi;
  };
  for (const Row& row :
       {Row{"denominator", 20, 49.505850, 58.6643}, Row{"numerator", 250, 596.403105, 615.799},
        Row{"numerator", 160, kInf, kInf}}) {
    FsaCase fsa;
    fsa.automata = built(read_fsa(read_file(data + "/wsj/" + row.graph + ".txt")));
    for (const int64_t sequences : {1, 2}) {  // on its own, and shared
      CAPTURE(row.graph, row.frames, sequences);
      fsa.scores = filled({row.frames, sequences, 84}, 0);
      for (int64_t i = 0; i < fsa.scores.size(); ++i) {
        fsa.scores(i) = static_cast<double>((7 * (i / 84 / sequences) + 13 * (i % 84)) % 29) / 4;
      }
      const Results reference = reference_fsa(fsa);
      for (const Backend& backend : kernel_backends()) {
        const Results sum = run_fsa(backend, Op::kFullSumGradient, fsa);
        expect_close(sum, "loss", filled({sequences}, row.full_sum), fsa.tolerance(), 1e-6);
        expect_fsa(fsa, sum, reference);
        // OpenFst adds tropical weights in float32 and prints six digits.
        const Results best = run_fsa(backend, Op::kViterbi, fsa);
        expect_close(best, "cost", filled({sequences}, row.viterbi), 0, 3e-6);
        expect_fsa(fsa, best, reference);
      }
    }
  }
}

TEST_CASE("fsa: no path gives +inf and a zero gradient, and spares the batch", "[fsa]") {
  Random random(1);
  FsaCase fsa;
  fsa.kind = NOPS_KIND_LOGITS;
  fsa.scores = random.normals({2, 2, 3});
  fsa.set_targets(ints({2, 2}, {1, 1, 1, 2}));
  const std::vector<Results> batch = gradients(fsa);
  const std::vector<Results> alone = gradients(fsa.only(1));
  for (size_t i = 0; i < batch.size(); ++i) {
    expect_equal(batch[i], "status", ints({1, 0}));
    expect_equal(batch[i].only(0, true), "loss", filled({1}, kInf));
    expect_equal(batch[i].only(0, true), "d_scores", filled({2, 1, 3}, 0));
    expect_same_bits(batch[i].only(1, true), alone[i]);
  }
  check_fsa(fsa);
}

TEST_CASE("fsa: unnormalised log-probabilities get their true gradient", "[fsa]") {
  FsaCase fsa = ctc(NOPS_KIND_LOG_PROB, 3, {0.5, 2, -1, 3, 0.25, 1, -2, 1.5, 4}, {1});
  const Array differences =
      finite_differences(fsa.scores, 1e-5, [&] { return enumerate_paths(fsa)["loss"](0); });
  for (const Results& results : gradients(fsa)) {
    expect_close(results, "d_scores", differences, 1e-5);
    CHECK(results["d_scores"].slice(2, 2, 1).values == std::vector<double>(3, 0));
  }
}

TEST_CASE("fsa: a probability below float32's range does not underflow", "[fsa]") {
  const FsaCase fsa = ctc(NOPS_KIND_LOGITS, 5, {0, -150, 0, 0, 0}, {1});
  expect_loss(fsa, 150 + std::log(4), 1.6e-4);
  check_fsa(fsa);
}

TEST_CASE("fsa: an impossible class gives no NaN", "[fsa]") {
  const double half = std::log(0.5);
  for (const double never : {-kInf, -1e9, -double{FLT_MAX}}) {
    for (const int32_t kind : {NOPS_KIND_LOG_PROB, NOPS_KIND_LOGITS}) {
      CAPTURE(never, kind);
      const FsaCase fsa = ctc(kind, 3, {half, half, never, half, half, never}, {1});
      expect_loss(fsa, -std::log(0.75));
      check_fsa(fsa);
    }
  }
}

TEST_CASE("fsa: no frames, no target, no sequences, no edges", "[fsa]") {
  for (const int32_t kind : kKinds) {
    CAPTURE(kind);
    expect_loss(ctc(kind, 3, {}, {}), 0, 0);
    expect_loss(ctc(kind, 3, {}, {1}), kInf);
    check_fsa(ctc(kind, 3, {}, {}));
    check_fsa(ctc(kind, 3, {}, {1, 2}));
    check_fsa(ctc(kind, 1, {0.5, -1}, {}));

    FsaCase fsa;
    fsa.kind = kind;
    fsa.scores = filled({4, 0, 3}, 0);
    fsa.set_targets(ints({0, 2}, {}));
    check_fsa(fsa);
    fsa.targets = {};
    fsa.automata = {{{0, 1, 2, 0, 0}}, {0}, {1}};  // one to share among none
    check_fsa(fsa);

    fsa.scores = filled({2, 3, 3}, 1);
    fsa.lengths = ints({0, 2, 0});
    fsa.automata = {{}, {5, 5, 6}, {5, 5, 7}};
    REQUIRE(reference_fsa(fsa)["loss"].values == std::vector<double>{0, kInf, kInf});
    check_fsa(fsa);
    fsa.automata.final_states = ints({6});
    fsa.automata.final_weights = floats({1}, {2.5});
    REQUIRE(reference_fsa(fsa)["loss"].values == std::vector<double>{kInf, kInf, 2.5});
    check_fsa(fsa);
    fsa.automata.final_states = ints({});
    fsa.automata.final_weights = {};
    check_fsa(fsa);
  }
  expect_loss(ctc(NOPS_KIND_COST, 2, {1, 9, 2, 9, 4, 9}, {}), 7);  // the all-blank path
}

TEST_CASE("fsa: a final state counts for each sequence that has it", "[fsa]") {
  FsaCase fsa;
  fsa.scores = filled({1, 3, 1}, 0);
  fsa.automata = {{{0, 7, 0, 0, 0}, {1, 7, 0, 1, 0}, {1, 8, 0, 1, 0}, {2, 9, 0, 2, 0}},
                  {0, 1, 2},
                  {0, 8, 9},
                  ints({7, 8, 100}),
                  floats({3}, {1.5, kInf, 0})};
  REQUIRE(reference_fsa(fsa)["loss"].values == std::vector<double>{1.5, 1.5, kInf});
  check_fsa(fsa);
}

TEST_CASE("fsa: viterbi finds a best path among ties", "[fsa]") {
  const FsaCase fsa = ctc(NOPS_KIND_LOG_PROB, 3, {-2, 0, -2, 0, 0, -1, -2, -2, 0}, {1, 2});
  const Results expected = enumerate_paths(fsa);
  for (const Backend& backend : backends()) {
    const Results results = run_fsa(backend, Op::kViterbi, fsa);
    expect_equal(results, "cost", floats({1}, {0}));
    expect_equal(results, "edges", expected["edges"]);
  }
}

TEST_CASE("fsa: posteriors sum to 1 on each of 20,000 frames", "[fsa][large]") {
  const FsaCase fsa = ctc(NOPS_KIND_LOGITS, 5, std::vector<double>(100000), {1, 2, 3, 4, 1});
  const Results reference = reference_fsa(fsa);
  for (Results& results : gradients(fsa)) {
    expect_fsa(fsa, results, reference);
    Array sums = filled({20000}, 0);
    const Array& posteriors = results["posteriors"];
    for (int64_t i = 0; i < posteriors.size(); ++i) sums(i / 5) += posteriors(i);
    results.arrays["sums"] = sums;
    expect_close(results, "sums", filled({20000}, 1), 1e-4);
  }
}

TEST_CASE("fsa: states numbered near 2^31 simply work", "[fsa]") {
  Random random(2);
  FsaCase fsa;
  fsa.scores = random.normals({4, 1, 3});
  fsa.automata = {{{INT32_MAX, 5, 0, 0, 1}, {5, 5, 1, 0, 0}, {5, INT32_MAX - 1, 2, 0, 0}},
                  {INT32_MAX},
                  {INT32_MAX - 1}};
  REQUIRE(is_ok(reference_fsa(fsa), 0));
  check_fsa(fsa);
  nops_fsa prepared{};
  const nops_sizes sizes = fsa_prepare(fsa.automata, prepared).sizes();
  CHECK(sizes.result_bytes + sizes.scratch_bytes < 100000);
  CHECK(prepare(fsa.automata).bounds.states_each < 100);
}

// More than 2^31 pairs of a frame and a state.
TEST_CASE("fsa: viterbi aligns 70,000 frames to 15,500 labels in 256 MiB", "[fsa][large][huge]") {
  constexpr int64_t kFrames = 70000;
  constexpr int64_t kTargetLength = 15500;
  Random random(3);
  FsaCase fsa;
  fsa.set_targets(random.integers({1, kTargetLength}, 1, 29));
  // One labelling costs 0, and every other at least 1.
  fsa.scores = random.integers({kFrames, 1, 30}, 1, 5, NOPS_FLOAT32);
  Array planted = filled({kFrames, 1}, 0, NOPS_INT32);
  for (int64_t k = 0; k < kTargetLength; ++k) {
    const int64_t first = k * kFrames / kTargetLength;
    for (int64_t t = first + random.between(0, 2); t >= first; --t) planted(t) = fsa.targets(k);
  }
  for (int64_t t = 0; t < kFrames; ++t) fsa.scores(t, 0, static_cast<int64_t>(planted(t))) = 0;

  std::vector<Backend> fastest{cpu_backend(0)};
  if (!backends().back().on_cpu()) fastest.push_back(backends().back());
  for (const Backend& backend : fastest) {
    const Results results = run_fsa(backend, Op::kViterbi, fsa, {.scratch_bytes = 256 << 20});
    expect_equal(results, "cost", floats({1}, {0}));
    expect_equal(results, "labels", planted);
    expect_equal(results, "status", ints({0}));
  }
}

}  // namespace
}  // namespace nops::test
