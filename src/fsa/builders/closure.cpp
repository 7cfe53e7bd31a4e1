#include "src/fsa/builders/closure.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <utility>

#include "src/core/error.h"
#include "src/fsa/builders/transducer.h"

namespace nops::builders {

void OutputLists::append_to(std::vector<int32_t>& labels, int64_t list) const {
  if (list == kEmpty) return;
  for (std::vector<int64_t> stack = {list}; !stack.empty();) {
    const Node node = nodes_[stack.back()];
    stack.pop_back();
    if (node.label != 0) {
      labels.push_back(node.label);
    } else {
      stack.insert(stack.end(), {node.second, node.first});
    }
  }
}

// Lists the closure in reverse postorder, in which only a link that closes a cycle leads back.
void Closures::close(std::span<const int32_t> sources) {
  for (const int32_t s : closure_) states_[s].rank = -1;
  closure_.clear();
  const auto enter = [&](int32_t s) {
    if (states_[s].rank >= 0) return;
    states_[s].rank = 0;
    stack_.emplace_back(s, 0);
  };
  for (const int32_t source : sources) {
    for (enter(source); !stack_.empty();) {
      const int32_t s = stack_.back().first;
      const size_t next = stack_.back().second++;
      if (next < states_[s].links.size()) {
        enter(states_[s].links[next].to);
      } else {
        closure_.push_back(s);
        stack_.pop_back();
      }
    }
  }
  std::reverse(closure_.begin(), closure_.end());
  for (int32_t rank = 0; const int32_t s : closure_) states_[s].rank = rank++;
}

void Closures::close_all() {
  std::vector<int32_t> all(states_.size());
  std::iota(all.begin(), all.end(), 0);
  close(all);
}

void Closures::prepare() {
  if (semiring_ != Semiring::kSum) {  // no best path takes these, and they would block shortcuts
    std::erase_if(epsilons_,
                  [](const Link& link) { return link.to == link.from && link.cost >= 0; });
  }
  std::ranges::stable_sort(epsilons_, {}, &Link::from);
  for (const Link& link : epsilons_) {
    std::span<const Link>& own = states_[link.from].links;
    own = {&link - own.size(), own.size() + 1};
  }
  close_all();
  if (semiring_ == Semiring::kSum) refuse_any_cycle();
  add_shortcuts();
  links_outputs_ = outputs_.size();
  if (semiring_ == Semiring::kSum) return;
  close_all();
  settle_costs();  // from a cost of 0 everywhere, which finds a negative cycle anywhere
}

void Closures::refuse_any_cycle() const {
  for (const int32_t s : closure_) {
    for (const Link& link : states_[s].links) {
      if (!leads_back(link)) continue;
      fail(NOPS_ERROR_PARSE, "the state ", numbers_[s],
           " lies on a cycle of epsilons. A path can go round it any number of times without a "
           "frame, so the sum over paths has no end. For viterbi, set epsilons=\"best\" (in C, "
           "NOPS_EPSILONS_BEST). For full_sum, remove the epsilon from ",
           numbers_[s], " to ", numbers_[link.to],
           link.to == s && link.cost <= 0
               ? ", which makes the sum infinite"
               : "; or, if the probabilities of going round add up to less than 1, let OpenFst sum "
                 "them: `fstcompile --arc_type=log64 | fstproject | fstrmepsilon --delta=1e-12 | "
                 "fstprint`. An acceptor needs --acceptor in the first and the last command");
    }
  }
}

// A link into a state that is not kept, and has few links, is replaced by links to where those
// lead. Otherwise each closure that enters a long chain of epsilons would walk all of it.
void Closures::add_shortcuts() {
  constexpr size_t kFewLinks = 8;
  std::vector<std::pair<size_t, size_t>> ranges(states_.size());  // of shortcuts_, by state
  std::vector<size_t> latest(states_.size());  // one past the last shortcut into a state
  const auto add = [&](const Link& link) {
    if (latest[link.to] <= ranges[link.from].first) {
      shortcuts_.push_back(link);
      latest[link.to] = shortcuts_.size();
      return;
    }
    Link& parallel = shortcuts_[latest[link.to] - 1];
    if (link.cost < parallel.cost) parallel.outputs = link.outputs;
    parallel.cost = combined(semiring_, parallel.cost, link.cost);
  };
  for (auto s = closure_.rbegin(); s != closure_.rend(); ++s) {
    ranges[*s].first = shortcuts_.size();
    for (const Link& link : states_[*s].links) {
      const auto [first, end] = ranges[link.to];
      if (leads_back(link) || states_[link.to].is_kept || end - first > kFewLinks) {
        add(link);
        continue;
      }
      for (size_t i = first; i < end; ++i) {
        const Link on = shortcuts_[i];
        add({*s, on.to, link.cost + on.cost, outputs_.joined(link.outputs, on.outputs)});
      }
    }
    ranges[*s].second = shortcuts_.size();
  }
  for (const int32_t s : closure_) {
    states_[s].links = {shortcuts_.data() + ranges[s].first, shortcuts_.data() + ranges[s].second};
  }
}

std::span<const int32_t> Closures::trace(std::span<const int32_t> sources) {
  close(sources);
  for (const int32_t s : closure_) states_[s].sources = 0;
  for (size_t k = 0; k < sources.size(); ++k) states_[sources[k]].sources = uint64_t{1} << k;
  for (bool again = true; std::exchange(again, false);) {
    for (const int32_t s : closure_) {
      for (const Link& link : states_[s].links) {
        const uint64_t added = states_[s].sources & ~states_[link.to].sources;
        states_[link.to].sources |= added;
        again = again || (added != 0 && leads_back(link));
      }
    }
  }
  return closure_;
}

std::span<const int32_t> Closures::weigh(int32_t source) {
  close({&source, 1});
  outputs_.keep_first(links_outputs_);
  for (const int32_t s : closure_) {
    states_[s].cost = s == source ? 0 : INFINITY;
    states_[s].outputs = OutputLists::kEmpty;
    states_[s].previous = -1;
  }
  settle_costs();
  return closure_;
}

// Bellman-Ford. Without cycles, and so for every sum, it is one pass.
void Closures::settle_costs() {
  // The rounded weights of a cycle that costs nothing may add up to just below 0.
  constexpr double kRounding = 1e-6;
  for (int32_t improved = 0; improved >= 0;) {
    improved = -1;
    for (const int32_t s : closure_) {
      for (const Link& link : states_[s].links) {
        const double cost = states_[s].cost + link.cost;
        State& to = states_[link.to];
        if (leads_back(link)) {
          if (!(cost < to.cost - kRounding * (1 + std::abs(link.cost)))) continue;
          improved = link.to;
        }
        if (cost < to.cost) {
          to.outputs = outputs_.joined(states_[s].outputs, link.outputs);
          to.previous = s;
        }
        to.cost = combined(semiring_, to.cost, cost);
      }
    }
    refuse_negative_cycle(improved);
  }
}

// The way back along the best route ends at its source, unless it runs into a negative cycle.
void Closures::refuse_negative_cycle(int32_t improved) const {
  int32_t s = improved;
  for (size_t step = 0; step < closure_.size() && s >= 0; ++step) s = states_[s].previous;
  if (s < 0) return;
  fail(NOPS_ERROR_PARSE, "the state ", numbers_[s],
       " lies on a cycle of epsilons whose costs add up to less than 0. Each time round makes a "
       "path cheaper, so none is the best. Correct its weights, or take an edge off it");
}

}  // namespace nops::builders
