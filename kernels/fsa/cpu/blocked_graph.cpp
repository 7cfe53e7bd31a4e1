// Finds twins by sorting the states, and builds the blocks greedily. Until number_states, a merged
// state goes by the automaton's number for its *leader*, the lowest of its twins.
#include "kernels/fsa/cpu/blocked_graph.h"

#include <algorithm>
#include <bit>
#include <numeric>
#include <tuple>

namespace nops::cpu {
namespace {

// A block's next node is chosen among so many.
constexpr int32_t kCandidates = 16;

// What a block takes, in multiply-adds: fetching a target is worth about three.
int64_t work_of(int64_t nodes, int64_t targets) { return (nodes + 3) * targets; }

class Builder {
 public:
  Builder(const FsaView& fsa, const BlockedGraph& memory)
      : fsa_(fsa),
        graph_(memory),
        leader_(memory.leaders),
        place_(memory.scratch),
        loop_(place_ + fsa.states),
        degree_(loop_ + fsa.states),
        hub_(degree_ + fsa.nodes) {}

  BlockedGraph build(Vector<const float> costs, const double* weights) {
    find_twins(costs);
    sort_nodes();
    write_blocks(weights);
    number_states();
    write_loops(weights);
    return graph_;
  }

 private:
  [[nodiscard]] int32_t in_degree(int32_t s) const {
    return fsa_.in_begin[s + 1] - fsa_.in_begin[s];
  }

  // An order of the states in which exactly the twins are equal.
  [[nodiscard]] std::strong_ordering compare(Vector<const float> costs, int32_t a,
                                             int32_t b) const {
    const auto head = [&](int32_t s) {
      return std::pair(in_degree(s),
                       fsa_.reversed != 0 ? fsa_.final_bits[s] : int32_t{s == fsa_.start});
    };
    const auto edge = [&](int32_t s, int32_t i) {
      const int32_t e = fsa_.in_begin[s] + i;
      return std::pair(fsa_.in_node[e], std::bit_cast<int32_t>(costs[fsa_.in_edge[e]]));
    };
    std::strong_ordering order = head(a) <=> head(b);
    for (int32_t i = 0; i < in_degree(a) && std::is_eq(order); ++i) {
      order = edge(a, i) <=> edge(b, i);
    }
    return order;
  }

  void find_twins(Vector<const float> costs) {
    int32_t* order = place_;
    std::iota(order, order + fsa_.states, 0);
    std::sort(order, order + fsa_.states, [&](int32_t a, int32_t b) {
      const std::strong_ordering result = compare(costs, a, b);
      return std::is_eq(result) ? a < b : std::is_lt(result);
    });
    for (int32_t i = 0; i < fsa_.states; ++i) {
      const bool is_twin = i > 0 && std::is_eq(compare(costs, order[i - 1], order[i]));
      leader_[order[i]] = is_twin ? leader_[order[i - 1]] : order[i];
    }
  }

  // Calls visit(out position, target) on the node's edges that merging leaves.
  template <class Visit>
  void for_each_edge(int32_t node, const Visit& visit) const {
    for (int32_t e = fsa_.out_begin[node]; e < fsa_.out_begin[node + 1]; ++e) {
      const int32_t target = fsa_.out_target[e];
      if (leader_[target] == target) visit(e, target);
    }
  }

  // Sets the loops aside, and lists the other nodes. Those with the same hub are likely to share
  // other targets too, so they become neighbours.
  void sort_nodes() {
    const auto rank = [&](int32_t s) { return std::pair(s < 0 ? 0 : in_degree(s), s); };
    std::fill_n(loop_, fsa_.states, -1);
    for (int32_t node = 0; node < fsa_.nodes; ++node) {
      int32_t degree = 0;
      int32_t hub = -1;
      for_each_edge(node, [&](int32_t /*e*/, int32_t target) {
        ++degree;
        if (rank(target) > rank(hub)) hub = target;
      });
      degree_[node] = degree;
      hub_[node] = hub;
      const int32_t state = leader_[fsa_.node_state[node]];
      if (degree == 1 && hub == state && loop_[state] < 0) {
        loop_[state] = node;
      } else {
        graph_.nodes[nodes_++] = {node, state, fsa_.node_slot[node]};
      }
    }
    const auto key = [&](int32_t node) { return std::tuple(hub_[node], -degree_[node], node); };
    std::sort(graph_.nodes, graph_.nodes + nodes_,
              [&](BlockNode a, BlockNode b) { return key(a.number) < key(b.number); });
  }

  // How much less work a node is in the block than alone.
  [[nodiscard]] int64_t saving(BlockSize size, int32_t node) const {
    int32_t shared = 0;
    for (int32_t e = fsa_.out_begin[node]; e < fsa_.out_begin[node + 1]; ++e) {
      shared += place_[fsa_.out_target[e]] >= first_target_ ? 1 : 0;
    }
    return work_of(size.nodes, size.targets) + work_of(1, degree_[node]) -
           work_of(size.nodes + 1, int64_t{size.targets} + degree_[node] - shared);
  }

  // Starts a block with the node at `first`, moves the best companions behind it, and lists their
  // targets.
  BlockSize gather_block(int32_t first) {
    BlockSize size = {0, 0};
    for (BlockNode* next = graph_.nodes + first;;) {
      for_each_edge(next->number, [&](int32_t /*e*/, int32_t target) {
        if (place_[target] >= first_target_) return;
        place_[target] = first_target_ + size.targets++;
        graph_.targets[place_[target]] = target;
      });
      if (++size.nodes == kMostBlockNodes) return size;
      ++next;
      BlockNode* best = nullptr;
      int64_t most = 0;
      for (int32_t i = 0; i < std::min(kCandidates, nodes_ - first - size.nodes); ++i) {
        const int64_t saved = saving(size, next[i].number);
        if (saved > most) std::tie(best, most) = std::pair(next + i, saved);
      }
      if (best == nullptr) return size;
      std::rotate(next, best, best + 1);
    }
  }

  void write_blocks(const double* weights) {
    std::fill_n(place_, fsa_.states, -1);
    double* matrix = graph_.weights;
    int64_t work = 0;
    for (int32_t first = 0; first < nodes_;) {
      const BlockSize size = graph_.sizes[graph_.blocks++] = gather_block(first);
      double* end = std::fill_n(matrix, int64_t{size.nodes} * size.targets, 0.0);
      for (int32_t i = 0; i < size.nodes; ++i) {
        for_each_edge(graph_.nodes[first + i].number, [&](int32_t e, int32_t target) {
          matrix[int64_t{place_[target] - first_target_} * size.nodes + i] += weights[e];
        });
      }
      matrix = end;
      first += size.nodes;
      first_target_ += size.targets;
      work += work_of(size.nodes, size.targets);
    }
    graph_.saves_work = 3 * work <= 2 * work_of(1, fsa_.edges);
  }

  // In the order in which the blocks read alpha, which then streams in from the tape.
  void number_states() {
    int32_t* number = place_;
    std::fill_n(number, fsa_.states, -1);
    const auto merged = [&](int32_t s) {
      if (number[leader_[s]] < 0) number[leader_[s]] = graph_.states++;
      return number[leader_[s]];
    };
    for (int32_t i = 0; i < nodes_; ++i) graph_.nodes[i].state = merged(graph_.nodes[i].state);
    for (int32_t s = 0; s < fsa_.states; ++s) graph_.state_of[s] = merged(s);
    for (int32_t i = 0; i < first_target_; ++i) graph_.targets[i] = merged(graph_.targets[i]);
  }

  void write_loops(const double* weights) const {
    std::fill_n(graph_.loops, graph_.states, Loop());
    for (int32_t s = 0; s < fsa_.states; ++s) {
      const int32_t node = loop_[s];
      if (node < 0) continue;
      for_each_edge(node, [&](int32_t e, int32_t /*target*/) {
        graph_.loops[graph_.state_of[s]] = {node, fsa_.node_slot[node], weights[e]};
      });
    }
  }

  const FsaView& fsa_;
  BlockedGraph graph_;
  int32_t* leader_;           // by state
  int32_t* place_;            // by leader: its latest entry in graph_.targets
  int32_t* loop_;             // by leader: the node that is its Loop, or -1
  int32_t* degree_;           // by node: its edges to leaders
  int32_t* hub_;              // by node: the target with the most incoming edges
  int32_t nodes_ = 0;         // in blocks
  int32_t first_target_ = 0;  // where the present block's entries in graph_.targets begin
};

}  // namespace

BlockedGraph block_graph(const FsaView& fsa, Vector<const float> costs, const double* weights,
                         const BlockedGraph& memory) {
  return Builder(fsa, memory).build(costs, weights);
}

}  // namespace nops::cpu
