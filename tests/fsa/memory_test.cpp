// Scratch as a budget, padded bounds, and the promise of the same bits.
#include "tests/fsa/reference.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

FsaCase any_case(Random& random, int32_t seed, int32_t frames, int32_t sequences) {
  if (seed % 6 == 0) return random_ctc_case(random, frames, sequences, 8, frames / 4);
  const Recipe recipe{kStructures[seed % 4], seed % 3 == 1 ? 1 : sequences, random.between(5, 40),
                      8, true};
  return random_fsa_case(random, frames, sequences, recipe);
}

std::set<std::string> free_bits(const FsaCase& fsa) {
  if (fsa.shared()) return {"d_weights"};
  return {};
}

struct Traced {
  int64_t frames;
  int64_t sequences;
  int64_t target_len;
  int32_t memory;

  [[nodiscard]] nops_tensor place(nops_tensor tensor) const {
    tensor.memory = memory;
    return tensor;
  }
  template <class Args>
  [[nodiscard]] Args args() const {
    auto args = zeroed<Args>();
    args.kind = NOPS_KIND_LOG_PROB;
    args.scores = place(nops_tensor3(NOPS_FLOAT32, nullptr, frames, sequences, 30));
    return args;
  }
  [[nodiscard]] nops_fsa_bounds bounds() const {
    return {1, 5 * target_len + 1, 30, 2 * target_len + 1, 5 * target_len + 1, {}};
  }
};

// The sizes for CTC automata, asked with no context and no data.
nops_sizes traced_sizes(Op op, const Traced& traced) {
  nops_sizes sizes{};
  if (op == Op::kViterbi) {
    auto args = traced.args<nops_viterbi_args>();
    args.fsa.bounds = traced.bounds();
    args.labels = traced.place(nops_tensor2(NOPS_INT32, nullptr, traced.frames, traced.sequences));
    require_ok(nops_viterbi_sizes(nullptr, &args, &sizes));
  } else if (op == Op::kFullSum || op == Op::kFullSumGradient) {
    auto args = traced.args<nops_full_sum_args>();
    args.fsa.bounds = traced.bounds();
    args.d_scores = args.scores;
    const auto query = op == Op::kFullSum ? nops_full_sum_sizes : nops_full_sum_gradient_sizes;
    require_ok(query(nullptr, &args, &sizes));
  } else {
    auto args = traced.args<nops_ctc_loss_args>();
    args.targets =
        traced.place(nops_tensor2(NOPS_INT32, nullptr, traced.sequences, traced.target_len));
    args.d_scores = args.scores;
    const auto query = op == Op::kCtcLoss ? nops_ctc_loss_sizes : nops_ctc_loss_gradient_sizes;
    require_ok(query(nullptr, &args, &sizes));
  }
  return sizes;
}

TEST_CASE("fsa: the same bits at any scratch size and thread count", "[fsa]") {
  for (int32_t seed = 0; seed < random_cases(18); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const int32_t frames = random.pick({16, 17, 50, 99, 145});
    const FsaCase fsa = any_case(random, seed, frames, seed % 3 == 1 ? 19 : 4);
    const Results reference = reference_fsa(fsa);
    for (const Op op : fsa.operations()) {
      for (const Backend& kernels : kernel_backends()) {
        const Results roomy = run_fsa(kernels, op, fsa);
        expect_fsa(fsa, roomy, reference);
        for (const Backend& backend : backends()) {
          if (!backend.same_kernels(kernels)) continue;
          for (const double share : {0.0, random.uniform() * random.uniform(), 1.5}) {
            if (share > 1 && backend.options.threads > 1) continue;
            const Results results = run_fsa(backend, op, fsa, {.scratch_share = share});
            expect_same_bits(results, roomy, free_bits(fsa));
            if (fsa.shared() && results.has("d_weights")) expect_fsa(fsa, results, reference);
          }
        }
      }
    }
  }
}

TEST_CASE("fsa: the same bits when threads have enough work to share", "[fsa][large]") {
  Random random(1);
  for (const FsaCase& fsa :
       {random_ctc_case(random, 600, 1, 20, 250), random_ctc_case(random, 90, 21, 300, 30),
        random_fsa_case(random, 60, 9, {Structure::kLongRows, 9, 90, 50, true}),
        random_fsa_case(random, 30, 3, {Structure::kHubs, 1, 2500, 50, true}),
        random_fsa_case(random, 25, 70, {Structure::kScattered, 1, 300, 50, true})}) {
    const Results reference = reference_fsa(fsa);
    for (const double share : {0.0, 1.0}) {
      if (slow_backends() && (share == 0) == (fsa.sequences() % 2 == 0)) continue;
      check_fsa(fsa, reference, fsa.operations(), {.scratch_share = share});
    }
  }
}

TEST_CASE("fsa: the same bits when there are more threads than sequences", "[fsa][host]") {
  for (int32_t seed = 0; seed < 3; ++seed) {
    CAPTURE(seed);
    Random random(seed);
    FsaCase many_labels = random_ctc_case(random, 70, 1 + seed % 2, 1501, 9);
    many_labels.kind = kKinds[seed];
    FsaCase many_edges =
        random_fsa_case(random, 6, 1 + 2 * seed, {Structure::kScattered, 1, 5000, 9, true});
    many_edges.kind = kKinds[seed];
    REQUIRE(many_edges.automata.edge_count() > 10000);
    for (const FsaCase& fsa : {many_labels, many_edges}) {
      const Results reference = reference_fsa(fsa);
      for (const double share : {0.0, 1.0}) {
        check_fsa(fsa, reference, fsa.operations(), {.scratch_share = share});
      }
    }
  }
}

TEST_CASE("fsa: a sequence has the same bits in any batch", "[fsa]") {
  for (int32_t seed = 0; seed < random_cases(30); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const FsaCase fsa = any_case(random, seed, random.between(8, 60), 4);
    if (fsa.shared()) continue;
    const int32_t b = random.between(0, 3);
    FsaCase alone = fsa.only(b);
    const int64_t length = fsa.length(b);
    alone.scores = alone.scores.slice(0, 0, length);
    alone.lengths = {};
    if (alone.target_lens.present()) {
      alone.targets = alone.targets.slice(1, 0, static_cast<int64_t>(alone.target_lens(0)));
    }
    for (const Op op : fsa.operations()) {
      for (const Backend& backend : kernel_backends()) {
        const Results batch = run_fsa(backend, op, fsa);
        Results part = batch.only(b, true);
        for (auto& [name, array] : part.arrays) {
          if (array.shape.size() > 1) array = array.slice(0, 0, length);
        }
        if (batch.has("d_weights")) {
          Array& own = part.arrays["d_weights"] = filled({alone.automata.edge_count()}, 0);
          for (int64_t e = 0, kept = 0; e < fsa.automata.edge_count(); ++e) {
            if (fsa.automata.edges[e].sequence == b) own(kept++) = batch["d_weights"](e);
          }
        }
        expect_same_bits(part, run_fsa(backend, op, alone), {"edges"});  // which are renumbered
      }
    }
  }
}

TEST_CASE("fsa: poison in padding and scratch leaves the bits of a clean run", "[fsa]") {
  for (int32_t seed = 0; seed < 6; ++seed) {
    Random random(seed);
    FsaCase fsa = any_case(random, seed, 4, 2);
    fsa.kind = kKinds[seed / 2];
    fsa.scores = random.normals(fsa.scores.shape);
    fsa.lengths = ints({3, 1});
    for (const Op op : fsa.operations()) {
      for (const Backend& backend : kernel_backends()) {
        fsa.fill_padding(0);
        const Results clean = run_fsa(backend, op, fsa, {.buffer_fill = 0});
        expect_fsa(fsa, clean, reference_fsa(fsa));
        for (const double poison : {kNan, kInf, -kInf}) {
          fsa.fill_padding(poison);
          expect_same_bits(run_fsa(backend, op, fsa), clean);
        }
      }
    }
  }
}

TEST_CASE("fsa: any choice of the optional outputs", "[fsa]") {
  for (int32_t seed = 0; seed < random_cases(48); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const FsaCase fsa = any_case(random, seed, 12, 3);
    Setup setup = Setup::random(random);
    for (const char* name :
         {"status", "d_scores", "d_weights", "posteriors", "obs_scores", "labels", "edges"}) {
      if (random.chance(0.5)) setup.omit.insert(name);
    }
    const Results reference = reference_fsa(fsa);
    for (const Op op : fsa.operations()) {
      for (const Backend& backend : kernel_backends()) {
        const Results results = run_fsa(backend, op, fsa, setup);
        expect_fsa(fsa, results, reference);
        if (results.has("labels")) {
          expect_equal(results, "labels", run_fsa(backend, op, fsa)["labels"]);
        }
      }
    }
  }
}

TEST_CASE("fsa: padded bounds give one set of sizes and the same results", "[fsa]") {
  const Setup padded{.pad_to = {0, 6000, 8, 100, 1500, {}}};
  std::map<int32_t, std::vector<int64_t>> seen;  // by the number of automata
  for (int32_t seed = 0; seed < random_cases(24); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const FsaCase fsa = any_case(random, seed, 14, 3);
    const Prepared prepared = prepare(fsa.automata, padded);
    const nops_fsa_bounds& bounds = prepared.bounds;
    const std::vector<int64_t> sizes{bounds.edges, bounds.labels, bounds.states_each,
                                     bounds.edges_each, std::ssize(prepared.buffer)};
    CHECK(bounds.sequences == fsa.automata.count());
    CHECK(std::vector(sizes.begin(), sizes.end() - 1) == std::vector<int64_t>{6000, 8, 100, 1500});
    CHECK(seen.emplace(fsa.automata.count(), sizes).first->second == sizes);

    const Results reference = reference_fsa(fsa);
    for (const Op op : fsa.operations()) {
      for (const Backend& backend : kernel_backends()) {
        const Results results = run_fsa(backend, op, fsa, padded);
        expect_fsa(fsa, results, reference);
        if (!fsa.shared()) expect_same_bits(results, run_fsa(backend, op, fsa), {"d_weights"});
      }
    }
  }
}

TEST_CASE("fsa: bounds cover the automata when pad_to is too small", "[fsa][host]") {
  const Automata automata{{{0, 1, 4, 0, 0}, {1, 2, 0, 0, 0}, {7, 7, 2, 1, 0}}, {0, 7}, {2, 7}};
  for (const int64_t least : {0, 1}) {
    const nops_fsa_bounds bounds =
        prepare(automata, {.pad_to = {99, least, least, least, least, {}}}).bounds;
    CHECK(bounds.sequences == 2);
    CHECK(bounds.edges == 3);
    CHECK(bounds.labels == 5);
    CHECK(bounds.states_each >= 3);
    CHECK(bounds.edges_each >= 2);
  }
}

TEST_CASE("fsa: scratch keeps to the stated growth", "[fsa]") {
  for (const Backend& backend : kernel_backends()) {
    const int32_t memory = backend.device->memory();
    for (const Op op : {Op::kCtcLossGradient, Op::kFullSumGradient, Op::kViterbi}) {
      CAPTURE(backend.name, op);
      CHECK(traced_sizes(op, {70000, 1, 15500, memory}).min_scratch_bytes <= 256 << 20);
      for (const int64_t sequences : {1, 16}) {
        const nops_sizes shorter = traced_sizes(op, {1000, sequences, 5000, memory});
        const nops_sizes longer = traced_sizes(op, {100000, sequences, 5000, memory});
        CHECK(longer.min_scratch_bytes <= 11 * shorter.min_scratch_bytes);  // as sqrt(T)
      }
    }
    for (const Op op : {Op::kCtcLoss, Op::kFullSum}) {
      CAPTURE(backend.name, op);
      CHECK(traced_sizes(op, {1000000, 4, 5000, memory}).min_scratch_bytes <=
            2 * traced_sizes(op, {1000, 4, 5000, memory}).min_scratch_bytes);
    }
  }
}

}  // namespace
}  // namespace nops::test
