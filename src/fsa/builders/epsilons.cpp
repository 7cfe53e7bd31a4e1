// Epsilon removal. The *closure* of a state is what epsilons lead to from it, each with the
// combined cost of the routes. A state gets the real edges and final weights of its whole closure.
// Only the start and the targets of real edges need them, and the other states vanish.
#include <bit>
#include <cmath>
#include <memory>
#include <utility>

#include "src/core/error.h"
#include "src/fsa/builders/transducer.h"
#include "src/fsa/counting_sort.h"

namespace nops::builders {
namespace {

using Edge = Transducer::Edge;

bool is_epsilon(const Edge& edge) { return edge.label == Transducer::kEpsilon; }

// An output label as a list of none or one.
std::span<const int32_t> listed(const int32_t& output) { return {&output, output != 0 ? 1U : 0U}; }

class Removal {
 public:
  Removal(Transducer transducer, Semiring semiring)
      : in_(std::move(transducer)), semiring_(semiring) {
    std::erase_if(in_.edges,
                  [](const Edge& edge) { return is_epsilon(edge) && edge.weight == INFINITY; });
    number_states();
    const auto states = std::ssize(numbers_);
    sorted_.resize(in_.edges.size());
    begin_.resize(2 * states + 1);
    counting_sort(
        std::ssize(in_.edges), 2 * states, [](int64_t e) { return static_cast<int32_t>(e); },
        [&](int32_t e) { return 2 * in_.edges[e].from + (is_epsilon(in_.edges[e]) ? 1 : 0); },
        sorted_.data(), begin_.data());
    states_.resize(states);
    for (const Transducer::Final& final : in_.finals) states_[final.state].final = &final;

    std::vector<bool> stays(states);
    stays[in_.start] = true;
    for (const Edge& edge : in_.edges) stays[edge.to] = stays[edge.to] || !is_epsilon(edge);
    for (int32_t s = 0; s < states; ++s) {
      if (stays[s]) staying_.push_back(s);
    }
    std::vector<int32_t> all(states);
    std::iota(all.begin(), all.end(), 0);
    close(all);  // refuses a cycle anywhere
  }

  // The result can have the square of the text's edges. Taking 64 closures at once, as bits, counts
  // up to the limit in a moment.
  void refuse_too_many_edges() {
    Plan trial;
    for (size_t first = 0; first < staying_.size(); first += 64) {
      const auto sources =
          std::span(staying_).subspan(first, std::min<size_t>(64, staying_.size() - first));
      close(sources);
      for (size_t k = 0; k < sources.size(); ++k) states_[sources[k]].sources = uint64_t{1} << k;
      for (const int32_t s : closure_) {
        const uint64_t bits = std::exchange(states_[s].sources, 0);
        for (const int32_t e : edges_of(s, true)) states_[in_.edges[e].to].sources |= bits;
        trial.count_edges(std::popcount(bits) * std::ssize(edges_of(s, false)));
      }
    }
  }

  template <class Sink>
  void emit(Sink& sink) {
    for (const int32_t source : staying_) {
      weigh_closure(source);
      double final_cost = INFINITY;
      int32_t final = -1;
      for (const int32_t s : closure_) {
        const State& state = states_[s];
        if (!edges_of(s, false).empty()) collect_outputs(s);
        for (const int32_t e : edges_of(s, false)) {
          const Edge& edge = in_.edges[e];
          sink.edge(numbers_[source], numbers_[edge.to], edge.label,
                    rounded_cost(state.cost + edge.weight));
          sink.edge_outputs(outputs_);
          sink.edge_outputs(listed(edge.output));
        }
        if (state.final == nullptr) continue;
        const double cost = state.cost + state.final->weight;
        if (final < 0 || cost < final_cost) final = s;
        final_cost = combined(semiring_, final_cost, cost);
      }
      if (final < 0) continue;
      collect_outputs(final);
      sink.final_state(numbers_[source], rounded_cost(final_cost));
      sink.final_outputs(numbers_[source], outputs_);
      sink.final_outputs(numbers_[source], listed(states_[final].final->output));
    }
    sink.end_only_sequence(numbers_[in_.start]);
  }

 private:
  enum class Mark : uint8_t { kNew, kOpen, kClosed };
  struct State {
    const Transducer::Final* final = nullptr;
    double cost = 0;
    uint64_t sources = 0;
    int32_t last_output = -1;  // the last edge with an output label on the best route here
    Mark mark = Mark::kNew;
  };

  // From 0 up, with the text's numbers in numbers_.
  void number_states() {
    std::vector<int32_t> ranks;
    const auto for_each_state = [&](auto visit) {
      visit(in_.start);
      for (Transducer::Final& final : in_.finals) visit(final.state);
      for (Edge& edge : in_.edges) {
        visit(edge.from);
        visit(edge.to);
      }
    };
    for_each_state([&](int32_t state) { ranks.push_back(state); });
    numbers_.resize(ranks.size());
    std::vector<int32_t> table(ranks.size());
    numbers_.resize(rank_densely(ranks, numbers_.data(), table.data()));
    Plan().count_states(2 * std::ssize(numbers_));  // each is two keys of the sort
    for_each_state([rank = ranks.data()](int32_t& state) mutable { state = *rank++; });
  }

  [[nodiscard]] std::span<const int32_t> edges_of(int32_t state, bool epsilons) const {
    const int32_t key = 2 * state + (epsilons ? 1 : 0);
    return {sorted_.data() + begin_[key], sorted_.data() + begin_[key + 1]};
  }

  // Lists the sources' closures in closure_, so that every epsilon leads to a later entry.
  void close(std::span<const int32_t> sources) {
    closure_.clear();
    const auto open = [&](int32_t s) {
      if (states_[s].mark == Mark::kOpen) {
        fail(NOPS_ERROR_PARSE, "the state ", numbers_[s],
             " lies on a cycle of epsilons, which takes no frame. Take an edge off it, or let "
             "OpenFst remove it. For the sum over paths, which drops the output labels: "
             "`fstcompile --arc_type=log64 | fstproject | fstrmepsilon --delta=1e-12 | fstprint`. "
             "For the best path, if the cycle has no output label: `fstcompile | fstrmepsilon | "
             "fstprint`. An acceptor needs --acceptor in the first and the last command");
      }
      if (states_[s].mark != Mark::kNew) return;
      states_[s].mark = Mark::kOpen;
      stack_.emplace_back(s, 0);
    };
    for (const int32_t source : sources) {
      for (open(source); !stack_.empty();) {
        const int32_t s = stack_.back().first;
        const size_t next = stack_.back().second++;
        if (next < edges_of(s, true).size()) {
          open(in_.edges[edges_of(s, true)[next]].to);
          continue;
        }
        states_[s].mark = Mark::kClosed;
        closure_.push_back(s);
        stack_.pop_back();
      }
    }
    std::ranges::reverse(closure_);
    for (const int32_t s : closure_) states_[s].mark = Mark::kNew;
  }

  void weigh_closure(int32_t source) {
    close({&source, 1});
    for (const int32_t s : closure_) states_[s].cost = INFINITY;
    states_[source].cost = 0;
    states_[source].last_output = -1;
    for (const int32_t s : closure_) {
      for (const int32_t e : edges_of(s, true)) {
        const Edge& edge = in_.edges[e];
        const double cost = states_[s].cost + edge.weight;
        State& to = states_[edge.to];
        if (cost < to.cost) to.last_output = edge.output != 0 ? e : states_[s].last_output;
        to.cost = combined(semiring_, to.cost, cost);
      }
    }
  }

  // Those on the best route to a state of the closure.
  void collect_outputs(int32_t state) {
    outputs_.clear();
    for (int32_t e = states_[state].last_output; e >= 0;
         e = states_[in_.edges[e].from].last_output) {
      outputs_.push_back(in_.edges[e].output);
    }
    std::ranges::reverse(outputs_);
  }

  Transducer in_;
  Semiring semiring_;
  std::vector<int32_t> numbers_;
  std::vector<int32_t> sorted_, begin_;  // the edges by source; of each the real ones first
  std::vector<State> states_;
  std::vector<int32_t> staying_, closure_, outputs_;
  std::vector<std::pair<int32_t, size_t>> stack_;  // a state, and its next epsilon
};

}  // namespace

double combined(Semiring semiring, double a, double b) {
  const double least = std::min(a, b);
  if (semiring == Semiring::kBest || least == INFINITY) return least;
  return least - std::log1p(std::exp(-std::abs(a - b)));
}

void plan_without_epsilons(Plan& plan, Transducer transducer, Semiring semiring) {
  plan.counts.sequences = plan.counts.has_finals = 1;
  if (std::ranges::any_of(transducer.edges, is_epsilon)) {
    const auto removal = std::make_shared<Removal>(std::move(transducer), semiring);
    removal->refuse_too_many_edges();
    return plan.count_and_keep([removal](auto& sink) { removal->emit(sink); });
  }
  plan.count_and_keep([in = std::move(transducer)](auto& sink) {
    for (const Edge& edge : in.edges) {
      sink.edge(edge.from, edge.to, edge.label, edge.weight);
      sink.edge_outputs(listed(edge.output));
    }
    for (const Transducer::Final& final : in.finals) {
      sink.final_state(final.state, final.weight);
      sink.final_outputs(final.state, listed(final.output));
    }
    sink.end_only_sequence(in.start);
  });
}

}  // namespace nops::builders
