// The lattice-free MMI objective and its gradient, from two graphs in OpenFst text format:
//
//   objective = sum over b of (denominator cost - numerator cost)
//
// Each graph is stored once and shared by the batch. In real training every sequence has a
// numerator of its own: read them one by one and join them with nops_join_fsas.
#include <charconv>
#include <cmath>
#include <cstdio>
#include <string_view>

#include <nativeops/nativeops.hpp>

namespace {

using namespace nativeops;

struct Term {
  Floats cost, d_cost;  // (B) and (T, B, D)
  Ints status;
};

// The costs of one graph, and their gradient weighted by `factors` (B).
Term full_sum(const Context& context, const Automata& graph, const Floats& costs,
              const Ints& lengths, const Floats& factors) {
  Term term;
  auto args = make_args<nops_full_sum_args>();
  args.kind = NOPS_KIND_COST;
  args.scores = costs.tensor();
  args.lengths = lengths.tensor();
  args.fsa = graph.prepared();
  args.d_loss = factors.tensor();
  args.loss = term.cost.reshape(lengths.size());
  args.status = term.status.reshape(lengths.size());
  args.d_scores = term.d_cost.reshape(costs.shape(0), costs.shape(1), costs.shape(2));
  Workspace workspace;
  run(context, kFullSumGradient, args, workspace);
  return term;
}

struct Objective {
  double value = 0;
  Floats gradient;  // with respect to the costs
  Term numerator, denominator;
};

Objective lf_mmi(const Context& context, const Automata& numerator, const Automata& denominator,
                 const Floats& costs, const Ints& lengths) {
  Objective result;
  Floats factors(lengths.size());
  factors.fill(-1);
  result.numerator = full_sum(context, numerator, costs, lengths, factors);

  // A numerator without a path has a gradient of 0. A factor of 0 leaves its denominator out too.
  for (int64_t b = 0; b < lengths.size(); ++b) {
    factors[b] = result.numerator.status[b] == NOPS_SEQUENCE_NO_PATH ? 0 : 1;
  }
  result.denominator = full_sum(context, denominator, costs, lengths, factors);

  for (int64_t b = 0; b < lengths.size(); ++b) {
    if (factors[b] == 0) continue;
    if (result.denominator.status[b] == NOPS_SEQUENCE_NO_PATH) {
      throw std::runtime_error("the numerator has a path of " + std::to_string(lengths[b]) +
                               " frames, but the denominator has none");
    }
    result.value += result.denominator.cost[b] - result.numerator.cost[b];
  }
  result.gradient = result.numerator.d_cost;
  for (int64_t i = 0; i < costs.size(); ++i) result.gradient[i] += result.denominator.d_cost[i];
  return result;
}

Ints parse_lengths(int count, char** words) {
  Ints lengths(count);
  for (int b = 0; b < count; ++b) {
    const std::string_view word = words[b];
    const auto [end, error] = std::from_chars(word.begin(), word.end(), lengths[b]);
    if (error != std::errc{} || end != word.end() || lengths[b] < 0) {
      throw std::runtime_error("'" + std::string(word) + "' is not a number of frames");
    }
  }
  return lengths;
}

// A fixed pattern takes the place of a network's negated outputs.
Floats pattern_of_costs(const Ints& lengths, int64_t labels) {
  Floats costs(*std::max_element(lengths.begin(), lengths.end()), lengths.size(), labels);
  for (int64_t t = 0; t < costs.shape(0); ++t) {
    for (int64_t b = 0; b < costs.shape(1); ++b) {
      for (int64_t d = 0; d < labels; ++d) costs.row(t, b)[d] = (7 * t + 13 * d) % 29 / 4.0F;
    }
  }
  return costs;
}

void print(const Objective& objective, const Ints& lengths) {
  const Floats& gradient = objective.gradient;
  for (int64_t b = 0; b < lengths.size(); ++b) {
    double square = 0;
    for (int64_t t = 0; t < gradient.shape(0); ++t) {
      for (int64_t d = 0; d < gradient.shape(2); ++d) square += std::pow(gradient.row(t, b)[d], 2);
    }
    std::printf("%d frames: ", lengths[b]);
    if (objective.numerator.status[b] == NOPS_SEQUENCE_NO_PATH) {
      std::printf("left out, as the numerator has no path");
    } else {
      std::printf("numerator cost %.3f, denominator cost %.3f", objective.numerator.cost[b],
                  objective.denominator.cost[b]);
    }
    std::printf(", gradient norm %.3f\n", std::sqrt(square));
  }
  std::printf("objective: %.3f\n", objective.value);
}

}  // namespace

int main(int argc, char** argv) try {
  if (argc < 4) {
    std::fprintf(stderr, "usage: lf_mmi NUMERATOR.txt DENOMINATOR.txt FRAMES...\n");
    return 2;
  }
  const Context context;
  const Automata numerator = read_automaton(argv[1]);
  const Automata denominator = read_automaton(argv[2]);
  const Ints lengths = parse_lengths(argc - 3, argv + 3);
  Floats costs =
      pattern_of_costs(lengths, std::max(numerator.bounds.labels, denominator.bounds.labels));

  const Objective objective = lf_mmi(context, numerator, denominator, costs, lengths);
  print(objective, lengths);

  constexpr float kStep = 0.01F;
  double predicted = 0;
  for (int64_t i = 0; i < costs.size(); ++i) {
    costs[i] += kStep * objective.gradient[i];
    predicted += kStep * objective.gradient[i] * objective.gradient[i];
  }
  const double gain =
      lf_mmi(context, numerator, denominator, costs, lengths).value - objective.value;
  std::printf("a small step along the gradient gains %.3f (predicted: %.3f)\n", gain, predicted);
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "error: %s\n", error.what());
  return 1;
}
