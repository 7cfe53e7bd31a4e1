// The accuracy table of the automaton operations, as assertions.
#include <cmath>

#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

// Within e per unit of d_loss, if `scaled`; exactly 0 in padding and without a path.
void expect_frames(const FsaCase& fsa, const Results& actual, const Results& reference,
                   const std::string& name, bool scaled) {
  const Array& array = actual[name];
  const Array& expected = reference[name];
  REQUIRE(array.shape == expected.shape);
  for (int64_t t = 0; t < fsa.frames(); ++t) {
    for (int64_t b = 0; b < fsa.sequences(); ++b) {
      double bound = fsa.gradient_tolerance() * (scaled ? std::abs(fsa.loss_gradient(b)) : 1);
      if (t >= fsa.length(b) || !is_ok(reference, b)) bound = 0;
      for (int64_t d = 0; d < fsa.labels(); ++d) {
        const double value = array(t, b, d);
        const double wanted = expected(t, b, d);
        if (std::isnan(wanted) ? std::isnan(value) : std::abs(value - wanted) <= bound) continue;
        FAIL(actual.origin << ":\n"
                           << name << to_text({t, b, d}) << " is " << value << ", expected "
                           << wanted << ": off by " << value - wanted << ", allowed " << bound);
      }
    }
  }
}

// The errors of all edges together stay within e of the sum of the counts.
void expect_weight_gradient(const FsaCase& fsa, const Results& actual, const Results& reference) {
  const Array& array = actual["d_weights"];
  const Array& expected = reference["d_weights"];
  double sum = 0;
  for (int64_t b = 0; b < fsa.sequences(); ++b) {
    if (!is_ok(reference, b)) continue;
    sum += std::abs(fsa.loss_gradient(b)) * static_cast<double>(fsa.length(b));
  }
  double error = 0;
  for (int64_t e = 0; e < array.size(); ++e) {
    const double wanted = e < expected.size() ? expected(e) : 0;  // past a padded bound
    if (!(std::isnan(wanted) && std::isnan(array(e)))) error += std::abs(array(e) - wanted);
  }
  INFO(actual.origin << ": d_weights");
  REQUIRE(error <= fsa.tolerance() * sum);
}

void expect_paths(const FsaCase& fsa, const Results& actual, const Results& reference) {
  INFO(actual.origin);
  Array edges = actual["edges"];
  Array labels = edges;
  for (int64_t b = 0; b < fsa.sequences(); ++b) {
    const bool ok = is_ok(reference, b);
    if (ok) {
      const double best = reference["cost"](b);
      const double excess = path_cost(fsa, b, edges) - best;
      if (!(excess <= fsa.tolerance() + 1e-6 * std::abs(best))) {
        FAIL("the path of sequence " << b << " has an excess (NaN: is no path) of " << excess);
      }
    }
    for (int64_t t = 0; t < fsa.frames(); ++t) {
      if (ok && t < fsa.length(b)) {
        labels(t, b) = fsa.automata.edges[static_cast<size_t>(edges(t, b))].label;
      } else {
        labels(t, b) = edges(t, b) = -1;
      }
    }
  }
  expect_equal(actual, "edges", edges);
  if (actual.has("labels")) expect_equal(actual, "labels", labels);
}

}  // namespace

void expect_fsa(const FsaCase& fsa, const Results& actual, const Results& reference) {
  INFO(fsa.describe());
  const double e = fsa.tolerance();
  if (actual.has("status")) expect_equal(actual, "status", reference["status"]);
  for (const char* name : {"loss", "cost", "obs_scores"}) {
    if (actual.has(name)) expect_close(actual, name, reference[name], e, 1e-6);
  }
  if (actual.has("posteriors")) expect_frames(fsa, actual, reference, "posteriors", false);
  if (actual.has("d_scores")) expect_frames(fsa, actual, reference, "d_scores", true);
  if (actual.has("fwdbwd")) expect_close(actual, "fwdbwd", reference["fwdbwd"], 10 * e, 1e-6);
  if (actual.has("d_weights")) expect_weight_gradient(fsa, actual, reference);
  if (actual.has("edges")) expect_paths(fsa, actual, reference);
}

void check_fsa(const FsaCase& fsa, const Results& reference, const std::vector<Op>& operations,
               const Setup& setup) {
  INFO(fsa.describe());
  std::set<std::string> may_differ;
  if (fsa.shared()) may_differ.insert("d_weights");
  FsaCase ready = fsa;
  ready.prepared = std::make_shared<Prepared>(prepare(fsa.automata, setup));
  for (const Op op : operations) {
    const Backend* first = nullptr;
    Results first_results;
    for (const Backend& backend : backends()) {
      Results results = run_fsa(backend, op, ready, setup);
      if (first != nullptr && first->same_kernels(backend)) {
        expect_same_bits(results, first_results, may_differ);
        if (results.has("d_weights")) expect_weight_gradient(fsa, results, reference);
      } else {
        expect_fsa(fsa, results, reference);
        first = &backend;
        first_results = std::move(results);
      }
    }
  }
}

void check_fsa(const FsaCase& fsa, const Setup& setup) {
  check_fsa(fsa, reference_fsa(fsa), fsa.operations(), setup);
}

}  // namespace nops::test
