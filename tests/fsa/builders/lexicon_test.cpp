// The lexicon builder has each path of each reading's HMM, once.
#include <algorithm>
#include <cmath>
#include <span>

#include "tests/fsa/builders/calls.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

constexpr float kLoop = 0.25;
constexpr float kForward = 1;

// A path: each frame's label and output label, and then its cost.
using Walk = std::vector<double>;
using Walks = std::multiset<Walk>;

Walk joined(Walk walk, std::initializer_list<double> more) {
  walk.insert(walk.end(), more);
  return walk;
}

// From the definition. `said` is a reading's labels, each with its output label.
void add_readings(std::span<const Slot> slots, const Walk& said, double cost, int64_t frames,
                  Walks& walks) {
  if (!slots.empty()) {
    for (const Alternative& each : slots.front()) {
      const auto replaces = [&](const Alternative& other) {
        return other.labels == each.labels && other.output == each.output &&
               std::pair(other.cost, &other) < std::pair(each.cost, &each);
      };
      if (std::ranges::any_of(slots.front(), replaces)) continue;
      Walk longer = said;
      for (const double& label : each.labels) {
        longer = joined(longer, {label, &label == each.labels.data() ? each.output : 0});
      }
      add_readings(slots.subspan(1), longer, cost + each.cost, frames, walks);
    }
    return;
  }
  const std::function<void(const Walk&, size_t, double)> extend = [&](const Walk& walk, size_t next,
                                                                      double total) {
    if (std::ssize(walk) == 2 * frames) {
      if (next == said.size()) walks.insert(joined(walk, {total}));
      return;
    }
    if (next > 0) extend(joined(walk, {said[next - 2], 0}), next, total + kLoop);
    if (next == said.size()) return;
    extend(joined(walk, {said[next], said[next + 1]}), next + 2, total + kForward);
  };
  extend({}, 0, cost);
}

Walks walks_of(const Results& built, int32_t b, int64_t frames) {
  const Automata automata = Automata::from_arrays(built);
  std::map<double, double> outputs;
  std::map<double, double> finals;
  for (int64_t o = 0; o < built["output_labels"].shape[1]; ++o) {
    outputs[built["output_labels"](0, o)] = built["output_labels"](1, o);
  }
  for (int64_t f = 0; f < automata.final_states.size(); ++f) {
    finals[automata.final_states(f)] = automata.final_weights(f);
  }
  if (frames > 0 || finals.empty()) finals = {{automata.ends[b], 0}};  // the end row alone serves
  Walks walks;
  const std::function<void(const Walk&, int32_t, double)> extend = [&](const Walk& walk,
                                                                       int32_t state, double cost) {
    if (std::ssize(walk) == 2 * frames) {
      if (finals.contains(state)) walks.insert(joined(walk, {cost + finals[state]}));
      return;
    }
    for (int64_t e = 0; e < automata.edge_count(); ++e) {
      const Edge& edge = automata.edges[e];
      if (edge.sequence != b || edge.from != state) continue;
      extend(joined(walk, {1.0 * edge.label, outputs[static_cast<double>(e)]}), edge.to,
             cost + edge.weight);
    }
  };
  extend({}, automata.starts[b], 0);
  return walks;
}

Slot random_slot(Random& random) {
  Slot slot(random.between(0, 3));
  for (Alternative& each : slot) {
    each = {random.integers({random.pick({1, 1, 2})}, 0, 3).values, random.between(-2, 2) / 8.0,
            1.0 * random.between(0, 9)};
  }
  if (!slot.empty() && random.chance(0.3)) {
    slot.push_back({slot[0].labels, random.between(-1, 1) / 8.0, slot[0].output});
  }
  if (slot.empty() || random.chance(0.4)) {
    slot.insert(slot.begin() + random.between(0, std::ssize(slot)),
                {{}, random.between(0, 2) / 8.0});
  }
  return slot;
}

TEST_CASE("lexicon: the paths are those of enumerating every reading", "[builders][host]") {
  size_t seen = 0;
  for (int32_t seed = 0; seed < random_cases(80); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    std::vector<std::vector<Slot>> sequences(random.between(1, 2));
    for (std::vector<Slot>& slots : sequences) {
      std::generate_n(std::back_inserter(slots), random.between(0, 4),
                      [&] { return random_slot(random); });
    }
    const Results built = lexicon_fsa(sequences, kLoop, kForward, Setup::random(random)).results();
    for (int32_t b = 0; b < std::ssize(sequences); ++b) {
      for (int64_t frames = 0; frames <= 5; ++frames) {
        CAPTURE(b, frames);
        Walks expected;
        add_readings(sequences[b], {}, 0, frames, expected);
        REQUIRE((walks_of(built, b, frames) == expected));
        seen += expected.size();
      }
    }
  }
  CHECK(seen > 1000);
}

TEST_CASE("lexicon: the edges are linear in the alternatives", "[builders][host]") {
  Slot word;
  for (int32_t k = 0; k < 100; ++k) word.push_back({{1, 1.0 * k}});
  const Slot silence = {{{}}, {{0}}};
  const Automata automata = built(lexicon_fsa({{silence, word, silence, word, silence}}, 0, 0));
  CHECK(automata.edge_count() < 4 * 403);
  CHECK_FALSE(automata.final_states.present());
}

TEST_CASE("lexicon: bad slots are refused by name", "[builders][host]") {
  const auto refused = [](const Slot& slot, nops_status status, const Words& words) {
    expect_count_refused(lexicon_fsa({{{{{1}}}, slot}}, 0, 0), status, words);
  };
  refused({}, NOPS_ERROR_VALUE, {"alternative_counts[1]"});
  refused({{{}}, {{}}}, NOPS_ERROR_VALUE, {"label_counts[2]"});
  refused({{{}, 0, 5}}, NOPS_ERROR_VALUE, {"label_counts[1]", "output"});
  refused({{{2, -1}}}, NOPS_ERROR_INDEX, {"labels[2]"});
  refused({{{2}, kNan}}, NOPS_ERROR_VALUE, {"costs[1]", "NaN"});
  expect_count_refused(lexicon_fsa({}, NAN, 0), NOPS_ERROR_VALUE, {"loop"});
  Call call = lexicon_fsa({{{{{1, 2}}}}}, 0, 0);
  call.argument("label_counts").block->store(ints({1}));
  expect_refusal(call, NOPS_ERROR_SHAPE, {"label_counts", "labels"});
}

}  // namespace
}  // namespace nops::test
