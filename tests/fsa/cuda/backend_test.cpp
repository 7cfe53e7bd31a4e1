// What is particular to the automata on CUDA: a prepared buffer that the host cannot check, and the
// choice of kernel.
#include <cstring>

#include "kernels/fsa/cuda/workspace.h"
#include "tests/fsa/reference.h"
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

TEST_CASE("cuda fsa: CTC keeps its states in registers, with the bits of the tables",
          "[cuda][short]") {
  const Backend& backend = backends().back();
  Random random(2);
  for (const bool label_loop : {true, false}) {
    FsaCase fsa = random_ctc_case(random, 40, 2, 6, 3);
    fsa.label_loop = label_loop;
    const Array targets = random.integers({2, 4200}, 0, 4);
    fsa.blank = 5;
    fsa.set_targets(targets, ints({19, 0}));
    const Results reference = reference_fsa(fsa);
    const Results tables = run_fsa(backend, Op::kCtcLossGradient, fsa);
    CHECK(tables.plan.starts_with("tables"));
    expect_fsa(fsa, tables, reference);
    for (const auto& [width, per_thread] :
         {std::pair{19, 1}, {1023, 1}, {1024, 2}, {2048, 8}, {4095, 8}}) {
      fsa.set_targets(targets.slice(1, 0, width), fsa.target_lens);
      const Results results = run_fsa(backend, Op::kCtcLossGradient, fsa, Setup::random(random));
      CHECK(planned(results, "targets_per_thread") == per_thread);
      expect_same_bits(results, tables);
    }
  }
}

// 4,900 edges with seeded weights. With `by_state` an edge has the label of the state it enters.
FsaCase dense_graph(Random& random, int64_t frames, int64_t sequences, bool by_state) {
  constexpr int32_t kStates = 70;
  FsaCase fsa = random_scores(random, frames, sequences, 9);
  fsa.automata = {{}, {3}, {5}};
  for (int32_t e = 0; e < kStates * kStates; ++e) {
    const int32_t to = e % kStates;
    const double weight =
        to == 7 || random.chance(0.1) ? kInf : static_cast<float>(3 * random.normal());
    fsa.automata.edges.push_back({e / kStates, to, (by_state || e != 11 ? to : 1) % 9, 0, weight});
  }
  return fsa;
}

// The first array in scratch is the first automaton's Graph.
bool was_summed_by_state(Call& call) {
  const Block& scratch = *call.argument("scratch").block;
  const auto address = reinterpret_cast<uintptr_t>(scratch.tensor().data);
  cuda::Graph graph{};
  std::memcpy(&graph, scratch.load_bytes().data() + -address % 128, sizeof graph);
  return graph.by_state;
}

TEST_CASE("cuda fsa: a graph whose states have one incoming label is summed by state",
          "[cuda][short]") {
  Random random(3);
  for (const bool by_state : {true, false}) {
    for (const int32_t kind : kKinds) {
      FsaCase fsa = dense_graph(random, 6, 2, by_state);
      fsa.kind = kind;
      const std::vector<Op> operations = by_state ? fsa.operations() : std::vector{Op::kFullSum};
      check_fsa(fsa, reference_fsa(fsa), operations, Setup::random(random));
      Call call = fsa_call(backends().back(), Op::kFullSum, fsa);
      call.results();
      CHECK(was_summed_by_state(call) == by_state);
    }
  }
}

TEST_CASE("cuda fsa: a large shared graph serves two sequences with each read of its table",
          "[cuda]") {
  const Backend& backend = backends().back();
  cudaDeviceProp gpu{};
  REQUIRE(cudaGetDeviceProperties(&gpu, 0) == cudaSuccess);
  Random random(4);
  for (const bool by_state : {true, false}) {
    // The batch is odd, so that one block has a single sequence.
    const int64_t sequences = (gpu.multiProcessorCount + 1) | 1;
    FsaCase fsa = dense_graph(random, gpu.multiProcessorCount > 8 && slow_backends() ? 2 : 70,
                              sequences, by_state);
    const Results reference = reference_fsa(fsa);
    for (const Op op : {Op::kFullSumGradient, Op::kViterbi}) {
      const Results results = run_fsa(backend, op, fsa, {.omit = {"d_weights"}});
      CHECK(planned(results, "sequences_per_block") == 2);
      expect_fsa(fsa, results, reference);
      if (gpu.multiProcessorCount > 8 && slow_backends()) break;
      const Results alone = run_fsa(backend, op, fsa, {.scratch_share = 0, .omit = {"d_weights"}});
      CHECK(planned(alone, "sequences_per_block") == 1);
      expect_same_bits(results, alone);
    }
  }
}

TEST_CASE("cuda fsa: the WSJ denominator prefers under 1 GiB of scratch", "[cuda]") {
  auto args = zeroed<nops_full_sum_args>();
  args.kind = NOPS_KIND_LOG_PROB;
  args.scores = args.d_scores = nops_in_cuda(nops_tensor3(NOPS_FLOAT32, nullptr, 700, 128, 84));
  args.fsa.bounds = {1, 51022, 84, 3033, 51022, {}};
  nops_sizes sizes{};
  require_ok(nops_full_sum_gradient_sizes(nullptr, &args, &sizes));
  CHECK(sizes.scratch_bytes < int64_t{1} << 30);
  CHECK(sizes.scratch_bytes > int64_t{3} << 28);
}

}  // namespace
}  // namespace nops::test
