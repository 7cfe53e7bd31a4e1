// HMMs over slots of alternatives, such as a word's pronunciations or an optional silence.
//
// Each label of an alternative has a state with a loop, as in a plain HMM. Where alternatives meet,
// at the end of a slot or of the sequence, the edges into their last state are given once more,
// into a common state. The next slot starts from that, so its edges do not multiply with this
// one's.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "src/core/error.h"
#include "src/core/tensor.h"
#include "src/fsa/builders/plan.h"

namespace nops::builders {
namespace {

using Args = nops_lexicon_fsa_args;

// clang-format off
#define F(field) NOPS_FIELD(Args, field)
constexpr Argument kTable[] = {
    {F(slot_counts),         NOPS_INT32,   "B", {Use::kIn}},
    {F(alternative_counts),  NOPS_INT32,   "S", {Use::kIn}},
    {F(label_counts),        NOPS_INT32,   "A", {Use::kIn}},
    {F(labels),              NOPS_INT32,   "N", {Use::kIn}},
    {F(costs),               NOPS_FLOAT32, "A", {Use::kOptionalIn}},
    {F(alternative_outputs), NOPS_INT32,   "A", {Use::kOptionalIn}},
};
#undef F
// clang-format on

// Where each part begins among the `total` items that the counts divide, and where the last ends.
std::vector<int64_t> offsets_of(const char* name, const nops_tensor& counts, const char* items,
                                int64_t total) {
  check_lengths(name, counts, total);
  std::vector<int64_t> offsets = {0};
  for (int64_t i = 0; i < counts.shape[0]; ++i) {
    offsets.push_back(offsets.back() + as_vector<const int32_t>(counts)[i]);
  }
  if (offsets.back() != total) {
    fail(NOPS_ERROR_SHAPE, name, " adds up to ", offsets.back(), ", but ", items, " has ", total,
         " entries");
  }
  return offsets;
}

class Lexicon {
 public:
  explicit Lexicon(const Args& args)
      : loop_(args.loop),
        forward_(args.forward),
        slots_(offsets_of("slot_counts", args.slot_counts, "alternative_counts",
                          args.alternative_counts.shape[0])),
        alternatives_(offsets_of("alternative_counts", args.alternative_counts, "label_counts",
                                 args.label_counts.shape[0])),
        first_labels_(
            offsets_of("label_counts", args.label_counts, "labels", args.labels.shape[0])),
        labels_(as_vector<const int32_t>(args.labels)),
        costs_(as_vector<const float>(args.costs)),
        outputs_(as_vector<const int32_t>(args.alternative_outputs)) {
    check_lengths("labels", args.labels, INT32_MAX);
    check_lengths("alternative_outputs", args.alternative_outputs, INT32_MAX);
    for (int64_t slot = 0; slot < slots_.back(); ++slot) empties_.push_back(find_empty(slot));
    for (int64_t slot = 0; slot < slots_.back(); ++slot) count_states(slot);
    for (size_t b = 0; b + 1 < slots_.size(); ++b) {
      const auto is_optional = [](int64_t empty) { return empty >= 0; };
      has_finals_ = has_finals_ || (slots_[b] < slots_[b + 1] &&
                                    std::all_of(empties_.begin() + slots_[b],
                                                empties_.begin() + slots_[b + 1], is_optional));
    }
  }

  // One end state cannot stand for both no frames and some: the start is then final too.
  [[nodiscard]] bool has_finals() const { return has_finals_; }

  template <class Sink>
  void operator()(Sink& sink) const {
    for (size_t b = 0; b + 1 < slots_.size(); ++b) emit_sequence(slots_[b], slots_[b + 1], sink);
  }

 private:
  // A state that a slot may start from, and the cost of the slots left out in between.
  struct Source {
    int64_t state;
    double cost;
  };

  [[nodiscard]] double cost_of(int64_t a) const { return costs_.present ? costs_[a] : 0; }
  [[nodiscard]] int32_t output_of(int64_t a) const { return outputs_.present ? outputs_[a] : 0; }
  [[nodiscard]] int64_t labels_in(int64_t a) const {
    return first_labels_[a + 1] - first_labels_[a];
  }
  // Its states: one for each label, or none if it repeats another alternative.
  [[nodiscard]] int64_t length_of(int64_t a) const {
    return first_states_[a + 1] - first_states_[a];
  }
  [[nodiscard]] int64_t states_in(int64_t first_slot, int64_t end_slot) const {
    return first_states_[alternatives_[end_slot]] - first_states_[alternatives_[first_slot]];
  }

  // Of the alternatives with the same labels and output label, only the cheapest gets states.
  void count_states(int64_t slot) {
    const auto compare = [&](int64_t a, int64_t b) {
      auto order = std::pair(output_of(a), labels_in(a)) <=> std::pair(output_of(b), labels_in(b));
      for (int64_t k = 0; k < labels_in(a) && std::is_eq(order); ++k) {
        order = labels_[first_labels_[a] + k] <=> labels_[first_labels_[b] + k];
      }
      return order;
    };
    const int64_t first = alternatives_[slot];
    std::vector<int64_t> sorted(alternatives_[slot + 1] - first);
    std::iota(sorted.begin(), sorted.end(), first);
    std::sort(sorted.begin(), sorted.end(), [&](int64_t a, int64_t b) {
      const auto order = compare(a, b);
      return std::is_eq(order) ? std::pair(cost_of(a), a) < std::pair(cost_of(b), b)
                               : std::is_lt(order);
    });
    first_states_.resize(alternatives_[slot + 1] + 1);
    choices_.push_back(0);
    for (size_t i = 0; i < sorted.size(); ++i) {
      if (i > 0 && std::is_eq(compare(sorted[i - 1], sorted[i]))) continue;
      first_states_[sorted[i] + 1] = labels_in(sorted[i]);
      choices_.back() += labels_in(sorted[i]) > 0 ? 1 : 0;
    }
    std::partial_sum(first_states_.begin() + first, first_states_.end(),
                     first_states_.begin() + first);
  }

  // The slot's alternative without labels, or -1.
  [[nodiscard]] int64_t find_empty(int64_t slot) const {
    if (alternatives_[slot] == alternatives_[slot + 1]) {
      fail(NOPS_ERROR_VALUE, "alternative_counts[", slot,
           "] is 0, but a slot needs an alternative");
    }
    int64_t empty = -1;
    for (int64_t a = alternatives_[slot]; a < alternatives_[slot + 1]; ++a) {
      if (!(cost_of(a) > -INFINITY)) check_cost(concat("costs[", a, "]").c_str(), costs_[a]);
      if (labels_in(a) > 0) continue;
      if (empty >= 0 || output_of(a) != 0) {
        fail(NOPS_ERROR_VALUE, "label_counts[", a, "] is 0, but a slot may have only one ",
             "alternative without labels, and that has no output label");
      }
      empty = a;
    }
    return empty;
  }

  // The edges that enter an alternative's labels: those of the k-th lead to the state `first + k`.
  // `exits` get the edges of the last label too.
  template <class Sink>
  void emit_alternative(int64_t a, std::span<const Source> sources, int64_t first,
                        std::span<const Source> exits, Sink& sink) const {
    const auto enter = [&](int64_t k, int64_t to, double extra) {
      const int32_t label = labels_[first_labels_[a] + k];
      if (k > 0) sink.edge(first + k - 1, to, label, rounded_cost(forward_ + extra));
      for (const Source& source : sources.first(k == 0 ? sources.size() : 0)) {
        sink.edge(source.state, to, label,
                  rounded_cost(source.cost + cost_of(a) + forward_ + extra));
        if (output_of(a) != 0) sink.edge_outputs({&outputs_[a], 1});
      }
      sink.edge(first + k, to, label, rounded_cost(loop_ + extra));
    };
    for (int64_t k = 0; k < length_of(a); ++k) enter(k, first + k, 0);
    for (const Source& exit : exits) enter(length_of(a) - 1, exit.state, exit.cost);
  }

  template <class Sink>
  void emit_sequence(int64_t first_slot, int64_t end_slot, Sink& sink) const {
    // From the slot `closing` on, each is followed by optional ones alone.
    int64_t closing = end_slot;
    std::vector<double> cost_to_end = {0};  // by the number of slots left out
    while (closing > first_slot && empties_[--closing] >= 0) {
      cost_to_end.push_back(cost_to_end.back() + cost_of(empties_[closing]));
    }
    const auto has_junction = [&](int64_t slot) {
      return choices_[slot] > 1 && slot + 1 < end_slot;
    };
    int64_t end = states_in(first_slot, end_slot);
    for (int64_t slot = first_slot; slot < end_slot; ++slot) end += has_junction(slot) ? 1 : 0;
    end += first_slot < end_slot ? 1 : 0;

    std::vector<Source> sources = {{0, 0}};
    std::vector<Source> exits;
    int64_t next = 1;
    for (int64_t slot = first_slot; slot < end_slot; ++slot) {
      const int64_t labels = states_in(slot, slot + 1);
      exits.clear();
      if (has_junction(slot)) exits.push_back({next + labels, 0});
      if (slot >= closing) exits.push_back({end, cost_to_end[end_slot - 1 - slot]});
      for (int64_t a = alternatives_[slot]; a < alternatives_[slot + 1]; ++a) {
        if (length_of(a) > 0) emit_alternative(a, sources, next, exits, sink);
        next += length_of(a);
      }
      next += has_junction(slot) ? 1 : 0;
      if (empties_[slot] < 0) sources.clear();
      for (Source& source : sources) source.cost += cost_of(empties_[slot]);
      if (labels > 0) sources.push_back({next - 1, 0});
    }
    if (end > 0 && sources.front().state == 0)
      sink.final_state(0, rounded_cost(sources.front().cost));
    if (has_finals_) sink.final_state(end, 0);
    sink.end_sequence(end);
  }

  double loop_, forward_;
  std::vector<int64_t> slots_, alternatives_, first_labels_, empties_;
  std::vector<int64_t> first_states_ = {0};  // by alternative
  std::vector<int64_t> choices_;             // by slot: its alternatives that have states
  Vector<const int32_t> labels_;
  Vector<const float> costs_;
  Vector<const int32_t> outputs_;
  bool has_finals_ = false;
};

}  // namespace

Plan make_plan(Args& args) {
  Plan plan;
  plan.counts.sequences = plan.check_inputs(kTable, &args).extent('B');
  check_cost("loop", args.loop);
  check_cost("forward", args.forward);
  Plan().count_edges(2 * args.labels.shape[0]);  // before any is read
  Lexicon lexicon(args);
  plan.counts.has_finals = lexicon.has_finals() ? 1 : 0;
  plan.count_and_keep(std::move(lexicon));
  return plan;
}

}  // namespace nops::builders
