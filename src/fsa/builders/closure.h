// The epsilons of an automaton as a graph of their own, and what they lead to from a state: its
// *closure*, in which each state has the combined cost of the routes to it.
#pragma once

#include <algorithm>
#include <span>
#include <vector>

#include "kernels/fsa/params.h"

namespace nops::builders {

// Lists of output labels that are joined in constant time. A list is known by its number.
class OutputLists {
 public:
  static constexpr int64_t kEmpty = -1;

  int64_t single(int32_t label) { return label == 0 ? kEmpty : add({label, kEmpty, kEmpty}); }
  int64_t joined(int64_t first, int64_t second) {
    return first == kEmpty || second == kEmpty ? std::max(first, second) : add({0, first, second});
  }
  void append_to(std::vector<int32_t>& labels, int64_t list) const;

  [[nodiscard]] size_t size() const { return nodes_.size(); }
  void keep_first(size_t count) { nodes_.resize(count); }

 private:
  struct Node {
    int32_t label;
    int64_t first, second;
  };
  int64_t add(Node node) {
    nodes_.push_back(node);
    return std::ssize(nodes_) - 1;
  }
  std::vector<Node> nodes_;
};

class Closures {
 public:
  // `numbers` has the text's number for each state that may lie on a cycle, for messages.
  Closures(int32_t states, std::span<const int32_t> numbers, Semiring semiring)
      : numbers_(numbers), semiring_(semiring), states_(states) {}

  void add_epsilon(int32_t from, int32_t to, float cost, int32_t output) {
    epsilons_.push_back({from, to, cost, outputs_.single(output)});
  }
  // A closure is exact for these states. It may lack the others.
  void keep(int32_t state) { states_[state].is_kept = true; }
  // After those two. Refuses the cycles that have no finite cost in the semiring.
  void prepare();

  // The closure of up to 64 states. Bit k of `sources_of` says whether the k-th leads to a state.
  std::span<const int32_t> trace(std::span<const int32_t> sources);
  [[nodiscard]] uint64_t sources_of(int32_t state) const { return states_[state].sources; }

  // The closure of one state, with the cost and the best route's output labels for each member.
  std::span<const int32_t> weigh(int32_t source);
  [[nodiscard]] double cost_of(int32_t state) const { return states_[state].cost; }
  void append_outputs(std::vector<int32_t>& labels, int32_t state) const {
    outputs_.append_to(labels, states_[state].outputs);
  }

 private:
  // An epsilon, or a shortcut that stands for routes of them.
  struct Link {
    int32_t from, to;
    double cost;
    int64_t outputs;
  };
  struct State {
    std::span<const Link> links;
    bool is_kept = false;
    int32_t rank = -1;  // its place in closure_, or -1
    uint64_t sources = 0;
    double cost = 0;
    int64_t outputs = OutputLists::kEmpty;
    int32_t previous = -1;  // on the best route
  };

  void close(std::span<const int32_t> sources);
  void close_all();
  [[nodiscard]] bool leads_back(const Link& link) const {
    return states_[link.to].rank <= states_[link.from].rank;
  }
  void refuse_any_cycle() const;
  void add_shortcuts();
  void settle_costs();
  void refuse_negative_cycle(int32_t improved) const;

  std::span<const int32_t> numbers_;
  Semiring semiring_;
  std::vector<State> states_;
  std::vector<Link> epsilons_, shortcuts_;  // what the states' links point into
  std::vector<int32_t> closure_;
  std::vector<std::pair<int32_t, size_t>> stack_;  // of `close`: a state, and its next link
  OutputLists outputs_;
  size_t links_outputs_ = 0;  // the lists that belong to links
};

}  // namespace nops::builders
