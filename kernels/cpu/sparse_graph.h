// The sweeps of kernels/fsa_format.h over any edge list.
//
// Each of D's lanes is one sequence, so a shared automaton is read once for all of them: entry i of
// an array is at i N. A row holds all mantissas, then all exponents. The sums over edges are those
// of row_sums.h, which falls back on the exact_* functions here.
//
// A crew divides the states of a large automaton. Every sum keeps its order, and so its bits.
#pragma once

#include "kernels/cpu/row_sums.h"
#include "kernels/cpu/score_reader.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

template <class D>
class SparseGraph {
 public:
  static constexpr int64_t kSequences = hn::MaxLanes(D());

  SparseGraph(const FsaParams& p, const FsaWorker& worker, const FsaView& automaton)
      : p_(p),
        worker_(worker),
        fsa_(automaton),
        slots_{fsa_.slots, worker.slot_label, worker.slot_live},
        padded_states_(round_up(fsa_.states, kPad)),
        usable_(read_slots(fsa_, weights_of(p), worker)),
        ahead_(worker.returning[0]),
        behind_(worker.returning[1]),
        crew_(fsa_.edges >= 2 * kEdgesPerThread ? worker.crew : Crew()) {
    const Vector<const float> weights = weights_of(p);
    for (int32_t e = 0; e < fsa_.edges; ++e) {
      worker.in_weights.m[e] = weights[fsa_.in_edge[e]];
      worker.out_weights.m[e] = weights[fsa_.out_edge[e]];
    }
    exponentiate_costs(worker.in_weights, fsa_.edges);
    exponentiate_costs(worker.out_weights, fsa_.edges);
    if (is_dense()) {
      in_weights_ = plain_weights(worker.in_weights, fsa_.edges, worker.plain_in_weights);
      out_weights_ = plain_weights(worker.out_weights, fsa_.edges, worker.plain_out_weights);
    }
    for (int32_t s = 0; s < fsa_.states; ++s) worker.finals.m[s] = fsa_.final_cost(s);
    exponentiate_costs(worker.finals, fsa_.states);
  }

  [[nodiscard]] const Slots& slots() const { return slots_; }
  [[nodiscard]] bool is_reversed() const { return fsa_.reversed != 0; }
  [[nodiscard]] bool weights_are_usable() const { return usable_; }
  [[nodiscard]] RecordShape shape() const {
    return record_shape(FsaOperation::kFullSum, fsa_.states, fsa_.slots, kSequences);
  }

  void start(float* row) const {
    fill_zero(split(row), padded_states_ * kSequences);
    for (int64_t lane = 0; lane < kSequences; ++lane) put_end(is_reversed(), split(row), lane);
  }

  void advance(int64_t /*step*/, const float* before, WideArray table, float* after) const {
    crew_.together(
        [&](const Crew& crew) { advance_share(crew, split(before), table, split(after)); });
  }

  [[nodiscard]] Total total(const float* row, int64_t lane) const {
    const WideArray x = split(row) + lane;
    Total sum;
    if (is_reversed()) {
      sum.add(x.m[fsa_.start * kSequences], x.e[fsa_.start * kSequences]);
      return sum;
    }
    for (int64_t s = 0; s < fsa_.states; ++s) {
      sum.add(double{x.m[s * kSequences]} * worker_.finals.m[s],
              x.e[s * kSequences] + worker_.finals.e[s]);
    }
    return sum;
  }

  void begin_return() const {
    fill_zero(worker_.slot_sums, round_up(fsa_.slots, kPad) * kSequences);
    for (const WideArray& y : worker_.returning) {
      fill_zero(y + -kPad, padded_states_ * kSequences + 2 * kPad);
    }
    if (p_.d_weights.present) std::fill_n(worker_.edge_counts, fsa_.edges * kSequences, 0.0F);
  }

  void enter_at_end(int64_t lane) const { put_end(!is_reversed(), ahead_, lane); }

  void retreat(int64_t /*step*/, const float* before, WideArray table, const float* /*after*/,
               const float* total_exponents) {
    crew_.together(
        [&](const Crew& crew) { retreat_share(crew, split(before), table, total_exponents); });
    std::swap(ahead_, behind_);
  }

  // `scales` has each lane's d_loss over its total's mantissa, or 0.
  void add_edge_counts(const float* scales) const {
    for (int64_t e = 0; e < fsa_.edges; ++e) {
      double sum = 0;
      for (int64_t lane = 0; lane < kSequences; ++lane) {
        if (scales[lane] != 0)
          sum += double{scales[lane]} * worker_.edge_counts[e * kSequences + lane];
      }
      if (p_.shares_automaton()) {
        worker_.edge_totals[fsa_.out_edge[e]] += sum;
      } else {
        p_.d_weights[fsa_.out_edge[e]] = static_cast<float>(sum);
      }
    }
  }

 protected:
  [[nodiscard]] WideArray split(const float* row) const {
    auto* floats = const_cast<float*>(row);
    return {floats, floats + padded_states_ * kSequences};
  }
  static HWY_INLINE Wide<D> get(WideArray from, int64_t i) {
    return wide_load(D(), from, i * kSequences);
  }
  static HWY_INLINE void put(const Wide<D>& value, WideArray to, int64_t i) {
    wide_store(value, to, i * kSequences);
  }

  [[nodiscard]] Range edges_into(int64_t s) const {
    return {fsa_.in_begin[s], fsa_.in_begin[s + 1]};
  }

  HWY_INLINE Wide<D> node_value(int64_t node, WideArray x, WideArray table) const {
    return times(get(x, fsa_.node_state[node]), get(table, fsa_.node_slot[node]));
  }

  HWY_INLINE Wide<D> exact_sum_into(int64_t s, WideArray x, WideArray table) const {
    return sum_over(D(), edges_into(s), [&](int64_t e) NOPS_LAMBDA {
      return Factors<D>{wide_splat(D(), worker_.in_weights, e),
                        node_value(fsa_.in_node[e], x, table)};
    });
  }

  HWY_INLINE Wide<D> exact_sum_ahead(Range edges) const {
    return sum_over(D(), edges, [&](int64_t e) NOPS_LAMBDA {
      return Factors<D>{wide_splat(D(), worker_.out_weights, e), get(ahead_, fsa_.out_target[e])};
    });
  }

  // Writes a state's y, and the u of its nodes. sum_ahead(edges) is the sum of w y' over them.
  template <class SumAhead>
  HWY_INLINE void retreat_state(int64_t s, WideArray x, WideArray table, hn::Vec<D> total,
                                WideArray u, const SumAhead& sum_ahead) const {
    const Range nodes = {fsa_.node_begin[s], fsa_.node_begin[s + 1]};
    for (int64_t node = nodes.begin; node < nodes.end; ++node) {
      const Range edges = {fsa_.out_begin[node], fsa_.out_begin[node + 1]};
      const Wide<D> probability = get(table, fsa_.node_slot[node]);
      put(normalised(times(probability, sum_ahead(edges))), u, node);
      if (p_.d_weights.present) count_edges(edges, times(over(get(x, s), total), probability));
    }
    const auto term = [&](int64_t node) NOPS_LAMBDA {
      return Factors<D>{get(u, node), wide_one(D())};
    };
    put(nodes.size() == 1 ? get(u, nodes.begin) : normalised(sum_over(D(), nodes, term)), behind_,
        s);
  }

  // x / 2^exponent.
  static HWY_INLINE Wide<D> over(const Wide<D>& x, hn::Vec<D> exponent) {
    return {x.m, x.e - exponent};
  }

  const FsaParams& p_;
  const FsaWorker& worker_;
  FsaView fsa_;
  Slots slots_;
  int64_t padded_states_;
  bool usable_;
  WideArray ahead_;   // y of the step after
  WideArray behind_;  // y of this step

 private:
  // With fewer edges, converting the values for row_sums.h costs more than it saves.
  [[nodiscard]] bool is_dense() const {
    return fsa_.diagonals == 0 && fsa_.edges >= int64_t{4} * fsa_.nodes;
  }

  // This thread's states, which have about as many edges as the others'. A state's first edge is
  // first_edge(its entry of `begin`).
  template <class FirstEdge>
  Range own_states(const Crew& crew, const int32_t* begin, const FirstEdge& first_edge) const {
    if (crew.size == 1) return {0, fsa_.states};
    const auto state_at = [&](int64_t work) {
      const auto is_before = [&](const int32_t& entry) {
        return first_edge(entry) + (&entry - begin) < work;
      };
      return std::partition_point(begin, begin + fsa_.states, is_before) - begin;
    };
    const Range work = crew.share(int64_t{fsa_.edges} + fsa_.states);
    return {state_at(work.begin), state_at(work.end)};
  }

  void advance_share(const Crew& crew, WideArray x, WideArray table, WideArray next) const {
    const Range states = own_states(crew, fsa_.in_begin, [](int32_t edge) { return edge; });
    if (!is_dense()) {
      for (int64_t s = states.begin; s < states.end; ++s)
        put(normalised(exact_sum_into(s, x, table)), next, s);
      return;
    }
    const hn::Vec<D> top =
        top_exponent(D(), x.e, fsa_.states) + top_exponent(D(), table.e, fsa_.slots);
    convert_to_plain(crew, fsa_.nodes, top,
                     [&](int64_t node) NOPS_LAMBDA { return node_value(node, x, table); });
    const RowSums<D> sums(in_weights_, fsa_.in_node, worker_.plain_values, top);
    for (int64_t s = states.begin; s < states.end; ++s) {
      put(sums(edges_into(s), [&]() NOPS_LAMBDA { return exact_sum_into(s, x, table); }), next, s);
    }
  }

  // Fills worker.plain_values with value(i), and waits for the rest of the crew to do so.
  template <class Value>
  HWY_INLINE void convert_to_plain(const Crew& crew, int64_t count, hn::Vec<D> top,
                                   const Value& value) const {
    const Range own = crew.share(count);
    double* plain = worker_.plain_values;
    for (int64_t i = own.begin; i < own.end; ++i)
      store_plain(value(i), top, plain + i * kSequences);
    crew.wait();
  }

  void retreat_share(const Crew& crew, WideArray x, WideArray table,
                     const float* total_exponents) const {
    const hn::Vec<D> total = hn::LoadU(D(), total_exponents);
    const WideArray u = worker_.node_values;
    const Range states =
        own_states(crew, fsa_.node_begin, [&](int32_t node) { return fsa_.out_begin[node]; });
    const auto retreat_states = [&](const auto& sum_ahead) NOPS_LAMBDA {
      for (int64_t s = states.begin; s < states.end; ++s)
        retreat_state(s, x, table, total, u, sum_ahead);
    };
    if (is_dense()) {
      const hn::Vec<D> top = top_exponent(D(), ahead_.e, fsa_.states);
      convert_to_plain(crew, fsa_.states, top,
                       [&](int64_t s) NOPS_LAMBDA { return get(ahead_, s); });
      const RowSums<D> sums(out_weights_, fsa_.out_target, worker_.plain_values, top);
      retreat_states([&](Range edges) NOPS_LAMBDA {
        return sums(edges, [&]() NOPS_LAMBDA { return exact_sum_ahead(edges); });
      });
    } else {
      retreat_states([&](Range edges) NOPS_LAMBDA { return exact_sum_ahead(edges); });
    }
    crew.wait();

    const auto posterior = [&](int64_t i) NOPS_LAMBDA {
      const int32_t node = fsa_.slot_node[i];
      return Factors<D>{get(x, fsa_.node_state[node]), get(u, node)};
    };
    const Range slots = crew.share(fsa_.slots);
    for (int64_t slot = slots.begin; slot < slots.end; ++slot) {
      const Range nodes = {fsa_.slot_begin[slot], fsa_.slot_begin[slot + 1]};
      put(over(sum_over(D(), nodes, posterior), total), worker_.slot_sums, slot);
    }
  }

  // One lane of `to` becomes the final weights, or 1 in the start state.
  void put_end(bool finals, WideArray to, int64_t lane) const {
    for (int64_t s = 0; s < fsa_.states; ++s) {
      const int64_t i = s * kSequences + lane;
      to.m[i] = finals ? worker_.finals.m[s] : 1;
      to.e[i] = finals ? worker_.finals.e[s] : (s == fsa_.start ? 0 : kDead);
    }
  }

  HWY_INLINE void count_edges(Range edges, const Wide<D>& entering) const {
    const D d;
    for (int64_t e = edges.begin; e < edges.end; ++e) {
      const Wide<D> leaving =
          times(wide_splat(d, worker_.out_weights, e), get(ahead_, fsa_.out_target[e]));
      float* count = worker_.edge_counts + e * kSequences;
      hn::StoreU(hn::LoadU(d, count) + relative_to(times(entering, leaving), hn::Zero(d)), d,
                 count);
    }
  }

  Crew crew_;
  PlainWeights in_weights_;
  PlainWeights out_weights_;
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
