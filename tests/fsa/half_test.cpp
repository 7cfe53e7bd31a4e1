// float16 and bfloat16 scores give the bits of their widened values, and round a gradient once.
#include <cmath>

#include <bit>

#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

constexpr int32_t kHalves[] = {NOPS_FLOAT16, NOPS_BFLOAT16};

void check_against_widened(FsaCase fsa, int32_t dtype, const Setup& setup) {
  fsa.scores = narrowed(fsa.scores, dtype);
  FsaCase widened = fsa;
  widened.scores.dtype = NOPS_FLOAT32;
  INFO(fsa.describe() << ", " << nops_dtype_name(dtype));
  std::set<std::string> may_differ;
  if (fsa.shared()) may_differ.insert("d_weights");
  for (const Op op : fsa.operations()) {
    for (const Backend& backend : backends()) {
      if (backend.options.threads > 3) continue;
      Results expected = run_fsa(backend, op, widened, setup);
      fsa.gradient_dtype = NOPS_FLOAT32;
      expect_same_bits(run_fsa(backend, op, fsa, setup), expected, may_differ);
      if (!expected.has("d_scores")) continue;
      fsa.gradient_dtype = dtype;
      expected.arrays["d_scores"] = narrowed(expected["d_scores"], dtype);
      expect_same_bits(run_fsa(backend, op, fsa, setup), expected, may_differ);
    }
  }
}

TEST_CASE("fsa: 16-bit scores on random graphs and targets", "[fsa]") {
  for (int32_t seed = 0; seed < random_cases(40); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const int32_t sequences = random.pick({1, 2, 5});
    const int32_t labels = random.pick({2, 7, 16, 41});
    const Recipe recipe{kStructures[seed % 4], random.pick({1, sequences}), 20, labels, true};
    FsaCase fsa = seed % 3 == 0 ? random_ctc_case(random, 14, sequences, labels, 5)
                                : random_fsa_case(random, 14, sequences, recipe);
    // A trained model's gradient is mostly below float16's normal range.
    if (random.chance(0.5)) {
      for (double& score : fsa.scores.values) score *= 6;
    }
    if (random.chance(0.2)) fsa.scores(0) = random.chance(0.5) ? kNan : -kInf;
    check_against_widened(fsa, kHalves[seed % 2], Setup::random(random));
  }
}

TEST_CASE("fsa: several threads share the softmax of one sequence's 16-bit logits", "[fsa]") {
  Random random(1);
  FsaCase fsa = random_ctc_case(random, slow_backends() ? 8 : 110, 1, 1001, 4);
  fsa.kind = NOPS_KIND_LOGITS;
  fsa.d_loss = floats({1}, {65536 * 4});  // a loss scale that overflows float16 in places
  for (const int32_t dtype : kHalves) check_against_widened(fsa, dtype, {});
}

// One loop for each sequence's one frame: the loss is the score, and the gradient is d_loss.
TEST_CASE("fsa: 16-bit floats convert exactly, at every exponent", "[fsa]") {
  for (const int32_t dtype : kHalves) {
    std::vector<double> scores;
    std::vector<double> d_loss;
    for (int32_t bits = 0; bits < 0xffff; bits += slow_backends() ? 255 : 31) {
      const double value = half_value(dtype, bits);
      const double tie = (value + half_value(dtype, bits + 1)) / 2;
      if (!std::isfinite(tie) || std::abs(value) < 1e-30) continue;
      for (const double factor : {1 - 0x1p-23, 1.0, 1 + 0x1p-23}) {
        scores.push_back(value);
        d_loss.push_back(tie * factor);
      }
    }
    FsaCase fsa;
    fsa.automata = {{{0, 0, 0, 0, 0}}, {0}, {0}};
    fsa.scores = floats({1, std::ssize(scores), 1}, scores);
    fsa.d_loss = floats({std::ssize(scores)}, d_loss);
    check_against_widened(fsa, dtype, {});
  }
}

TEST_CASE("fsa: a gradient is float32 or has the scores' dtype", "[fsa]") {
  Random random(2);
  FsaCase fsa = random_ctc_case(random, 5, 2, 4, 2);
  for (const int32_t dtype : {NOPS_FLOAT32, NOPS_BFLOAT16}) {
    fsa.scores.dtype = dtype;
    Call call = fsa_call(backends().front(), Op::kCtcLossGradient, fsa);
    call.tensor("d_scores").dtype = NOPS_FLOAT16;
    expect_refusal(call, NOPS_ERROR_DTYPE, {"d_scores", "float16", nops_dtype_name(dtype)});
  }
}

TEST_CASE("fsa: the checked mode reads 16-bit scores", "[fsa]") {
  Random random(3);
  FsaCase fsa = random_ctc_case(random, 5, 2, 4, 2);
  fsa.lengths = {};
  for (const int32_t dtype : kHalves) {
    fsa.scores = narrowed(random.normals({5, 2, 4}), dtype);
    fsa.scores(3, 1, 2) = kNan;
    for (const Backend& backend : kernel_backends()) {
      Call call = fsa_call(backend, Op::kCtcLoss, fsa, {.checked = true});
      expect_refusal(call, NOPS_ERROR_NOT_FINITE, {"scores[3, 1, 2]", "NaN"});
    }
  }
}

TEST_CASE("fsa: a NaN with any payload stays one in a 16-bit gradient", "[fsa]") {
  Random random(4);
  FsaCase fsa = random_ctc_case(random, 9, 2, 40, 2);
  fsa.lengths = {};
  fsa.kind = NOPS_KIND_LOGITS;
  // As floats these have the bits 0xffffffff and 0x7fffffff.
  fsa.d_loss =
      floats({2}, {std::bit_cast<double>(~uint64_t{0}), std::bit_cast<double>(~uint64_t{0} / 2)});
  for (const int32_t dtype : kHalves) {
    fsa.scores = narrowed(random.normals({9, 2, 40}), dtype);
    fsa.gradient_dtype = dtype;
    for (const Backend& backend : kernel_backends()) {
      expect_equal(run_fsa(backend, Op::kCtcLossGradient, fsa), "d_scores",
                   filled({9, 2, 40}, kNan));
    }
  }
}

}  // namespace
}  // namespace nops::test
