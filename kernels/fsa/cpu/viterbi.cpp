// Viterbi alignment, in double:
//
//   best'[s] = the least, over the edges into s, of (best[source] + weight) + cost[slot]
//
// The sweep keeps no back-pointers. The way back finds each one again from the tape, for the one
// state that it needs, by the same arithmetic and in the order of the tie rule.
#include <tuple>

#include "kernels/core/cpu/entry_points.h"
#include "kernels/fsa/cpu/band_graph.h"
#include "kernels/fsa/cpu/tape.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {
namespace {

constexpr double kImpossible = std::numeric_limits<double>::infinity();

float usable(float cost) { return std::abs(cost) <= kLargestCost ? cost : kInfinity; }

class Viterbi {
 public:
  Viterbi(const FsaParams& p, const FsaWorker& worker, int64_t sequence, int64_t length)
      : p_(p),
        worker_(worker),
        sequence_(sequence),
        length_(length),
        fsa_(p.fsa.data, p.shares_automaton() ? 0 : sequence),
        slots_{fsa_.slots, worker.slot_label, worker.slot_live},
        padded_states_(round_up(fsa_.states, kPad)),
        // A reversed graph's nodes are true targets, so its diagonals are the ones needed here.
        diagonals_(fsa_.reversed != 0 ? fsa_.diagonals : 0),
        weights_are_usable_(read_slots(fsa_, weights_of(p), worker)),
        reader_(p, sequence) {
    const Vector<const float> weights = weights_of(p);
    for (int32_t i = 0; i < fsa_.edges; ++i) {
      worker.sparse.costs[i] = usable(weights[fsa_.arrival_edge[i]]);
    }
    if (diagonals_ == 0) return;
    std::fill_n(worker.band.costs, diagonals_ * padded_states_, kImpossible);
    irregular_ = lay_on_diagonals(fsa_, worker, [&](int32_t k, int32_t s, int32_t e) {
      worker.band.costs[k * padded_states_ + s] = usable(weights[fsa_.out_edge[e]]);
    });
  }

  void run() {
    const Tape tape(worker_, record_shape(p_, fsa_.states, fsa_.slots, 1), length_,
                    p_.sweeps_twice());
    double* first = states_of(tape.first_row());
    std::fill_n(first - kPad, padded_states_ + 2 * kPad, kImpossible);
    first[fsa_.start] = 0;
    const double* last = states_of(
        tape.sweep_forward([&](int64_t t, const float* before, float* table, float* after) {
          forward(t, reader_.count_in(reader_.norm_of(t, worker_.wide_rows)), before, table, after);
        }));

    int64_t state = 0;
    double best = kImpossible;
    for (int64_t s = 0; s < fsa_.states; ++s) {
      const double cost = last[s] + usable(fsa_.final_cost(s));
      if (cost < best) std::tie(best, state) = std::pair(cost, s);
    }
    const ScoreReader::Result result = reader_.result(best, weights_are_usable_);
    p_.loss[sequence_] = result.loss;
    if (p_.status.present) p_.status[sequence_] = result.status;
    for (int64_t t = result.status == kOk ? length_ : 0; t < p_.frames; ++t) write(t, -1, -1);
    if (result.status != kOk || !p_.sweeps_twice()) return;

    tape.sweep_backward(
        [&](int64_t t, const float* before, float* table, float* after) {
          forward(t, reader_.shift_of(t, worker_.wide_rows), before, table, after);
        },
        [&](int64_t t, const float* before, float* table, const float* /*after*/) {
          const int64_t i = best_arrival(state, states_of(before), doubles(table));
          write(t, fsa_.labels[fsa_.arrival_slot[i]], fsa_.arrival_edge[i]);
          state = fsa_.arrival_source[i];
        });
  }

 private:
  static double* doubles(const float* floats) {
    return reinterpret_cast<double*>(const_cast<float*>(floats));
  }
  static double* states_of(const float* row) { return doubles(row) + kPad; }

  [[nodiscard]] double arrival_cost(int64_t i, const double* best, const double* costs) const {
    return (best[fsa_.arrival_source[i]] + worker_.sparse.costs[i]) + costs[fsa_.arrival_slot[i]];
  }

  [[nodiscard]] double least_cost(int64_t s, const double* best, const double* costs) const {
    double least = kImpossible;
    for (int64_t i = fsa_.arrival_begin[s]; i < fsa_.arrival_begin[s + 1]; ++i) {
      least = std::min(least, arrival_cost(i, best, costs));
    }
    return least;
  }

  [[nodiscard]] int64_t best_arrival(int64_t s, const double* best, const double* costs) const {
    const double least = least_cost(s, best, costs);
    int64_t i = fsa_.arrival_begin[s];
    while (arrival_cost(i, best, costs) > least) ++i;
    return i;
  }

  void forward(int64_t t, float shift, const float* before, float* table, float* after) {
    reader_.prefetch(t + 4, length_);
    reader_.read_costs(t, shift, slots_, doubles(table));
    const double* costs = doubles(table);
    const double* best = states_of(before);
    double* next = states_of(after);
    if (diagonals_ == 0) {
      for (int64_t s = 0; s < fsa_.states; ++s) next[s] = least_cost(s, best, costs);
      return;
    }
    std::fill_n(next - kPad, kPad, kImpossible);
    std::fill_n(next + padded_states_, kPad, kImpossible);
    forward_diagonals(best, costs, next);
    for (int64_t i = 0; i < irregular_; ++i) {
      next[worker_.band.irregular[i]] = least_cost(worker_.band.irregular[i], best, costs);
    }
  }

  void forward_diagonals(const double* best, const double* costs, double* next) const {
    const hn::ScalableTag<double> d;
    constexpr auto kDoubles = static_cast<int64_t>(hn::MaxLanes(d));
    const int32_t* slots = worker_.band.slot;
    const double* weights = worker_.band.costs;
    const int64_t states = padded_states_;
    const int64_t diagonals = diagonals_;
    for (int64_t s = 0; s < states; ++s) next[s] = costs[slots[s]];
    for (int64_t s = 0; s < states; s += kDoubles) {
      auto least = hn::Set(d, kImpossible);
      for (int64_t k = 0; k < diagonals; ++k) {
        least = hn::Min(least, hn::LoadU(d, best + s + fsa_.diagonal_offsets[k]) +
                                   hn::LoadU(d, weights + k * states + s));
      }
      hn::StoreU(least + hn::LoadU(d, next + s), d, next + s);
    }
  }

  void write(int64_t t, int32_t label, int32_t edge) const {
    if (p_.path_labels.present) p_.path_labels(t, sequence_) = label;
    if (p_.path_edges.present) p_.path_edges(t, sequence_) = edge;
  }

  const FsaParams& p_;
  const FsaWorker& worker_;
  int64_t sequence_;
  int64_t length_;
  FsaView fsa_;
  Slots slots_;
  int64_t padded_states_;
  int64_t diagonals_;
  bool weights_are_usable_;
  ScoreReader reader_;
  int64_t irregular_ = 0;
};

}  // namespace

void viterbi(const FsaParams& p, const FsaWork& work, const FsaWorker& worker,
             const Team& /*team*/) {
  for (int64_t job = (*work.next_job)++; job < p.sequences; job = (*work.next_job)++) {
    const int32_t sequence = work.longest_first[job];
    Viterbi(p, worker, sequence, work.lengths[sequence]).run();
  }
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
