#include "tests/fsa/reference.h"

#include <algorithm>
#include <cmath>

namespace nops::test {
namespace {

using Vector = std::vector<double>;

// The cost of either of two alternatives.
double either(double a, double b) {
  if (a > b) std::swap(a, b);
  return b - a < 40 ? a - std::log1p(std::exp(a - b)) : a;  // exp(-40) is below float64's precision
}

bool forbidden(double cost) { return std::isnan(cost) || cost == -kInf; }

// One sequence: its automaton with states numbered densely in the caller's order, and its costs.
struct Problem {
  struct Arc {
    int32_t from, to, label;
    int64_t index;  // in the batch's edge list
    double weight;
  };

  Problem(const FsaCase& fsa, int64_t b) : length(fsa.length(b)) {
    read_automaton(fsa, fsa.automata.count() == 1 ? 0 : b);
    costs = fsa.scores.slice(1, b, 1).slice(0, 0, length);
    costs.shape = {length, fsa.labels()};
    for (int64_t t = 0; t < length; ++t) {
      if (fsa.kind == NOPS_KIND_COST) break;
      double total = kInf;
      for (int64_t d = 0; d < fsa.labels(); ++d) {
        costs(t, d) = -costs(t, d);
        if (fsa.kind != NOPS_KIND_LOGITS) continue;
        finite = finite && !forbidden(costs(t, d));
        total = either(total, costs(t, d));
      }
      for (int64_t d = 0; d < fsa.labels() && total < kInf; ++d) costs(t, d) -= total;
    }
    for (const Arc& arc : arcs) {
      finite = finite && !forbidden(arc.weight);
      for (int64_t t = 0; t < length; ++t) finite = finite && !forbidden(costs(t, arc.label));
    }
  }

  void read_automaton(const FsaCase& fsa, int64_t which) {
    const Automata& automata = fsa.automata;
    std::map<int32_t, int32_t> dense{{automata.starts[which], 0}};
    for (int64_t e = 0; e < automata.edge_count(); ++e) {
      const Edge& edge = automata.edges[e];
      const double weight = fsa.weights.present() ? fsa.weights(e) : edge.weight;
      if (edge.sequence != which || weight == kInf) continue;
      arcs.push_back({edge.from, edge.to, edge.label, e, weight});
      dense[edge.from] = dense[edge.to] = 0;
    }
    for (auto& entry : dense) entry.second = states++;
    for (Arc& arc : arcs) {
      arc.from = dense[arc.from];
      arc.to = dense[arc.to];
    }
    start = dense[automata.starts[which]];
    final_costs.assign(states, kInf);
    const auto make_final = [&](int32_t state, double cost) {
      if (dense.contains(state)) final_costs[dense[state]] = cost;
    };
    if (!automata.final_states.present()) make_final(automata.ends[which], 0);
    for (int64_t f = 0; f < automata.final_states.size(); ++f) {
      make_final(static_cast<int32_t>(automata.final_states(f)),
                 automata.final_weights.present() ? automata.final_weights(f) : 0);
    }
  }

  [[nodiscard]] double cost(int64_t t, const Arc& arc) const {
    return arc.weight + costs(t, arc.label);
  }

  int64_t length;
  int32_t states = 0;
  int32_t start = 0;
  bool finite = true;
  std::vector<Arc> arcs;  // the live edges
  Vector final_costs;
  Array costs;  // (length, D)
};

// Sums over all paths, as costs and not yet normalised.
struct Solution {
  explicit Solution(const Problem& problem)
      : by_label(filled(problem.costs.shape, kInf)), by_arc(problem.arcs.size(), kInf) {}

  // Adds paths of that cost which take arc `a` at frame t.
  void add(const Problem& problem, int64_t t, size_t a, double cost) {
    double& label = by_label(t, problem.arcs[a].label);
    label = either(label, cost);
    by_arc[a] = either(by_arc[a], cost);
  }

  double total = kInf;
  Array by_label;
  Vector by_arc;
  double best_cost = kInf;
  std::vector<size_t> best_path;  // arcs
};

void find_best_path(const Problem& problem, Solution& solution) {
  Vector best(problem.states, kInf);
  best[problem.start] = 0;
  std::vector<uint32_t> arrivals(problem.length * problem.states);
  for (int64_t t = 0; t < problem.length; ++t) {
    Vector next(problem.states, kInf);
    for (size_t a = 0; a < problem.arcs.size(); ++a) {
      const Problem::Arc& arc = problem.arcs[a];
      const double cost = best[arc.from] + problem.cost(t, arc);
      if (cost >= next[arc.to]) continue;
      next[arc.to] = cost;
      arrivals[t * problem.states + arc.to] = a;
    }
    best = next;
  }
  for (int32_t s = 0; s < problem.states; ++s) best[s] += problem.final_costs[s];
  int64_t state = std::min_element(best.begin(), best.end()) - best.begin();
  solution.best_cost = best[state];
  solution.best_path.resize(problem.length);
  for (int64_t t = problem.length; t-- > 0 && solution.best_cost < kInf;) {
    solution.best_path[t] = arrivals[t * problem.states + state];
    state = problem.arcs[solution.best_path[t]].from;
  }
}

Solution forward_backward(const Problem& problem) {
  Solution solution(problem);
  Array forward = filled({problem.length + 1, problem.states}, kInf);
  forward(0, problem.start) = 0;
  for (int64_t t = 0; t < problem.length; ++t) {
    for (const Problem::Arc& arc : problem.arcs) {
      double& sum = forward(t + 1, arc.to);
      sum = either(sum, forward(t, arc.from) + problem.cost(t, arc));
    }
  }
  Vector backward = problem.final_costs;
  for (int64_t t = problem.length; t-- > 0;) {
    Vector earlier(problem.states, kInf);
    for (size_t a = 0; a < problem.arcs.size(); ++a) {
      const Problem::Arc& arc = problem.arcs[a];
      const double rest = problem.cost(t, arc) + backward[arc.to];
      earlier[arc.from] = either(earlier[arc.from], rest);
      solution.add(problem, t, a, forward(t, arc.from) + rest);
    }
    backward = earlier;
  }
  solution.total = backward[problem.start];
  find_best_path(problem, solution);
  return solution;
}

// NOLINTNEXTLINE(misc-no-recursion): as deep as a tiny case is long
void walk(const Problem& problem, int32_t state, double cost, std::vector<size_t>& path,
          Solution& solution) {
  const int64_t t = std::ssize(path);
  if (t < problem.length) {
    for (size_t a = 0; a < problem.arcs.size(); ++a) {
      if (problem.arcs[a].from != state) continue;
      path.push_back(a);
      walk(problem, problem.arcs[a].to, cost + problem.cost(t, problem.arcs[a]), path, solution);
      path.pop_back();
    }
    return;
  }
  cost += problem.final_costs[state];
  if (cost == kInf) return;
  solution.total = either(solution.total, cost);
  for (int64_t frame = 0; frame < t; ++frame) solution.add(problem, frame, path[frame], cost);
  // Among equals the tie rule prefers the lowest final state, then the lowest last edge, and so on.
  const auto rank = [&](const std::vector<size_t>& arcs) {
    std::vector<size_t> key(arcs.rbegin(), arcs.rend());
    if (!arcs.empty()) key.insert(key.begin(), problem.arcs[arcs.back()].to);
    return key;
  };
  if (cost < solution.best_cost ||
      (cost == solution.best_cost && rank(path) < rank(solution.best_path))) {
    solution.best_cost = cost;
    solution.best_path = path;
  }
}

Solution enumerate(const Problem& problem) {
  Solution solution(problem);
  std::vector<size_t> path;
  walk(problem, problem.start, 0, path, solution);
  return solution;
}

// The outputs of every operation. They start as those of sequences without a path.
struct Outputs {
  explicit Outputs(const FsaCase& fsa)
      : fsa(fsa),
        loss(filled({fsa.sequences()}, kInf)),
        cost(loss),
        status(filled({fsa.sequences()}, NOPS_SEQUENCE_NO_PATH, NOPS_INT32)),
        d_scores(filled(fsa.scores.shape, 0)),
        posteriors(d_scores),
        fwdbwd(filled(fsa.scores.shape, kInf)),
        d_weights(filled({fsa.automata.edge_count()}, 0)),
        obs_scores(filled({fsa.frames(), fsa.sequences()}, 0)),
        labels(filled(obs_scores.shape, -1, NOPS_INT32)),
        edges(labels) {}

  void set_not_finite(int64_t b) {
    status(b) = NOPS_SEQUENCE_NOT_FINITE;
    loss(b) = cost(b) = kNan;
    for (int64_t e = 0; e < d_weights.size() && fsa.loss_gradient(b) != 0; ++e) {
      if (fsa.shared() || fsa.automata.edges[e].sequence == b) d_weights(e) = kNan;
    }
    for (int64_t t = 0; t < fsa.length(b); ++t) {
      obs_scores(t, b) = kNan;
      for (int64_t d = 0; d < fsa.labels(); ++d) {
        posteriors(t, b, d) = fwdbwd(t, b, d) = kNan;
        if (fsa.loss_gradient(b) != 0) d_scores(t, b, d) = kNan;
      }
    }
  }

  void set(int64_t b, const Problem& problem, const Solution& solution) {
    if (solution.total == kInf) return;
    status(b) = NOPS_SEQUENCE_OK;
    loss(b) = solution.total;
    cost(b) = solution.best_cost;
    for (int64_t t = 0; t < problem.length; ++t) {
      obs_scores(t, b) = solution.total;
      labels(t, b) = problem.arcs[solution.best_path[t]].label;
      edges(t, b) = static_cast<double>(problem.arcs[solution.best_path[t]].index);
      for (int64_t d = 0; d < fsa.labels(); ++d) {
        fwdbwd(t, b, d) = solution.by_label(t, d) - solution.total;
        posteriors(t, b, d) = std::exp(-fwdbwd(t, b, d));
        double derivative = fsa.kind == NOPS_KIND_COST ? posteriors(t, b, d) : -posteriors(t, b, d);
        if (fsa.kind == NOPS_KIND_LOGITS) derivative += std::exp(-problem.costs(t, d));
        d_scores(t, b, d) = fsa.loss_gradient(b) * derivative;
      }
    }
    for (size_t a = 0; a < problem.arcs.size(); ++a) {
      d_weights(problem.arcs[a].index) +=
          fsa.loss_gradient(b) * std::exp(solution.total - solution.by_arc[a]);
    }
  }

  const FsaCase& fsa;
  Array loss, cost, status, d_scores, posteriors, fwdbwd, d_weights, obs_scores, labels, edges;
};

Results solve(const FsaCase& fsa, const char* origin, Solution (*method)(const Problem&)) {
  Outputs out(fsa);
  for (int64_t b = 0; b < fsa.sequences(); ++b) {
    const Problem problem(fsa, b);
    if (problem.finite) {
      out.set(b, problem, method(problem));
    } else {
      out.set_not_finite(b);
    }
  }
  return {origin,
          {{"loss", out.loss},
           {"cost", out.cost},
           {"status", out.status},
           {"d_scores", out.d_scores},
           {"posteriors", out.posteriors},
           {"fwdbwd", out.fwdbwd},
           {"d_weights", out.d_weights},
           {"obs_scores", out.obs_scores},
           {"labels", out.labels},
           {"edges", out.edges}},
          {}};
}

}  // namespace

Results reference_fsa(const FsaCase& fsa) { return solve(fsa, "the reference", forward_backward); }

Results enumerate_paths(const FsaCase& fsa) { return solve(fsa, "the enumeration", enumerate); }

double path_cost(const FsaCase& fsa, int64_t sequence, const Array& edges) {
  const Problem problem(fsa, sequence);
  int32_t state = problem.start;
  double cost = 0;
  for (int64_t t = 0; t < problem.length; ++t) {
    const auto index = static_cast<int64_t>(edges(t, sequence));
    const auto arc = std::partition_point(problem.arcs.begin(), problem.arcs.end(),
                                          [&](const Problem::Arc& a) { return a.index < index; });
    if (arc == problem.arcs.end() || arc->index != index || arc->from != state) return kNan;
    cost += problem.cost(t, *arc);
    state = arc->to;
  }
  return problem.final_costs[state] < kInf ? cost + problem.final_costs[state] : kNan;
}

}  // namespace nops::test
