// Joins batches of automata. Each sequence gets state numbers of its own, dense and in their former
// order: numbers near 2^31 cannot overflow, Viterbi's ties fall as before, and a state that is
// final for one sequence never becomes final for another.
#include <unordered_map>

#include "src/core/error.h"
#include "src/core/limits.h"
#include "src/fsa/arrays.h"
#include "src/fsa/builders/plan.h"
#include "src/fsa/counting_sort.h"

namespace nops::builders {
namespace {

using FinalWeights = std::unordered_map<int32_t, float>;

std::string prefix_of(int64_t part) { return "parts[" + std::to_string(part) + "]."; }

FinalWeights final_weights_of(const EdgeLists& part, const std::string& prefix) {
  FinalWeights weights;
  for (int64_t f = 0; f < part.finals; ++f) {
    const float weight = part.final_weights.present ? part.final_weights[f] : 0;
    if (!weights.emplace(part.final_states[f], weight).second) {
      fail(NOPS_ERROR_VALUE, prefix, "final_states[", f, "] is ", part.final_states[f],
           ", which is listed already");
    }
  }
  return weights;
}

class Joiner {
 public:
  explicit Joiner(Plan& plan) : plan_(plan) { lists.edges.reserve(plan.counts.edges); }

  void add(const EdgeLists& part, const FinalWeights& final_weights) {
    std::vector<int32_t> by_sequence(part.edges), begin(part.sequences + 1);
    counting_sort(
        part.edges, part.sequences, [](int64_t e) { return static_cast<int32_t>(e); },
        [&](int32_t e) { return part.sequence[e]; }, by_sequence.data(), begin.data());
    const size_t first_edge = lists.edges.size();
    lists.edges.resize(first_edge + part.edges);
    for (int64_t b = 0; b < part.sequences; ++b) {
      const std::span edges(by_sequence.data() + begin[b], by_sequence.data() + begin[b + 1]);
      add_sequence(part, b, edges, first_edge, final_weights);
    }
  }

  OwnedLists lists;

 private:
  void add_sequence(const EdgeLists& part, int64_t b, std::span<const int32_t> edges,
                    size_t first_edge, const FinalWeights& final_weights) {
    const bool has_end = !part.final_states.present;
    ranks_ = {part.start[b], has_end ? part.end[b] : part.start[b]};
    for (const int32_t e : edges) ranks_.insert(ranks_.end(), {part.from[e], part.to[e]});
    numbers_.resize(ranks_.size());
    table_.resize(ranks_.size() + 1);
    const int32_t states = rank_densely(ranks_, numbers_.data(), table_.data());
    plan_.count_states(states);

    const auto sequence = static_cast<int32_t>(lists.sequences.size());
    const int32_t* rank = ranks_.data() + 2;
    for (const int32_t e : edges) {
      lists.edges[first_edge + e] = {first_state_ + rank[0], first_state_ + rank[1], part.label[e],
                                     sequence, part.weights[e]};
      rank += 2;
    }

    int32_t end = first_state_ + ranks_[1];
    if (!has_end) {
      const size_t first_final = lists.finals.size();
      for (int32_t state = 0; state < states; ++state) {
        const auto found = final_weights.find(numbers_[state]);
        if (found != final_weights.end()) {
          lists.finals.push_back({first_state_ + state, found->second});
        }
      }
      end = OwnedLists::end_state(std::span(lists.finals).subspan(first_final));
    } else if (plan_.counts.has_finals != 0) {
      lists.finals.push_back({end, 0});
    }
    lists.sequences.push_back({first_state_ + ranks_[0], end});
    first_state_ += states;
  }

  Plan& plan_;
  int32_t first_state_ = 0;
  std::vector<int32_t> ranks_;  // the start, the end, then each edge's source and target
  std::vector<int32_t> numbers_, table_;
};

}  // namespace

Plan make_plan(nops_join_fsas_args& args) {
  if (args.part_count < 0) fail(NOPS_ERROR_VALUE, "part_count is ", args.part_count, ", below 0");
  if (args.part_count > kMaxExtent) {
    fail(NOPS_ERROR_TOO_LARGE, "part_count is ", args.part_count, ", above the limit of ",
         kMaxExtent);
  }
  if (args.part_count > 0 && args.parts == nullptr) fail(NOPS_ERROR_NULL, "parts is null");

  // Shapes first, so that a refusal allocates nothing.
  Plan plan;
  for (int64_t i = 0; i < args.part_count; ++i) {
    nops_fsa_arrays arrays = args.parts[i];
    const EdgeLists part = checked_edge_lists(arrays, Purpose::kQuery, prefix_of(i).c_str());
    plan.count_edges(part.edges);
    plan.counts.sequences += part.sequences;
    if (part.final_states.present) plan.counts.has_finals = 1;
  }
  if (plan.counts.sequences > kMaxExtent) {
    fail(NOPS_ERROR_TOO_LARGE, "the parts hold ", plan.counts.sequences,
         " automata, above the limit of ", kMaxExtent);
  }

  Joiner joiner(plan);
  for (int64_t i = 0; i < args.part_count; ++i) {
    nops_fsa_arrays arrays = args.parts[i];
    const std::string prefix = prefix_of(i);
    const EdgeLists part = checked_edge_lists(arrays, Purpose::kCount, prefix.c_str());
    joiner.add(part, final_weights_of(part, prefix));
    plan.inputs.insert(plan.inputs.end(), {{prefix + "edges", arrays.edges},
                                           {prefix + "weights", arrays.weights},
                                           {prefix + "start_end_states", arrays.start_end_states},
                                           {prefix + "final_states", arrays.final_states},
                                           {prefix + "final_weights", arrays.final_weights}});
  }
  plan.counts.finals = std::ssize(joiner.lists.finals);
  plan.write = std::bind_front(&OwnedLists::write, std::move(joiner.lists));
  return plan;
}

}  // namespace nops::builders
