// Reads one sequence's scores a frame at a time, for the labels that its automaton uses.
//
// Logits are not normalised one by one, which would round them. A frame's are shifted by their
// maximum, exactly, and the logarithms of the frames' sums go into the loss at the end.
#pragma once

#include <utility>

#include "kernels/core/cpu/convert.h"
#include "kernels/fsa/cpu/wide.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

// The labels of an automaton. Both arrays are padded to kPad, with label 0, not live.
struct Slots {
  int64_t count = 0;
  const int32_t* label = nullptr;
  const float* live = nullptr;
};

// Fills the worker's arrays from a prepared automaton. Says whether every weight is usable.
inline bool read_slots(const FsaView& fsa, Vector<const float> weights, const FsaWorker& worker) {
  const int64_t padded = round_up(fsa.slots, kPad);
  std::fill(std::copy_n(fsa.labels, fsa.slots, worker.slot_label), worker.slot_label + padded, 0);
  std::fill_n(worker.slot_live, padded, 0.0F);
  bool usable = true;
  for (int32_t i = 0; i < fsa.edges; ++i) {
    const float weight = weights[fsa.arrival_edge[i]];
    usable = usable && weight >= -kLargestCost;
    if (weight < kInfinity) worker.slot_live[fsa.arrival_slot[i]] = 1;
  }
  for (int32_t s = 0; s < fsa.states; ++s) usable = usable && fsa.final_cost(s) >= -kLargestCost;
  return usable;
}

inline Vector<const float> weights_of(const FsaParams& p) {
  return p.weights.present ? p.weights : Vector<const float>{fsa_weights(p.fsa.data), 1, true};
}

class ScoreReader {
 public:
  ScoreReader() = default;
  ScoreReader(const FsaParams& p, int64_t sequence) : p_(&p), sequence_(sequence) {}

  // For logits it also writes `scale` times the softmax to `softmax`, unless that has no data.
  // `buffer` has room for a row, where the scores have 16 bits.
  HWY_INLINE FrameNorm norm_of(int64_t t, float* buffer, AnyRow softmax = {},
                               float scale = 1) const {
    if (p_->kind != ScoreKind::kLogits) return {};
    const float* row = widened(row_of(t), p_->labels, buffer);
    const float shift = largest_of(row);
    if (softmax.data == nullptr) return {shift, sum_exponentials<false>(t, row, shift, nullptr)};
    float* kept = softmax.dtype == Dtype::kFloat32 ? softmax.as<float>() : buffer;
    const FrameNorm norm = {shift, sum_exponentials<true>(t, row, shift, kept)};
    const Vec factor = softmax_factor(norm, scale);
    set_row(softmax, p_->labels, [&](int64_t d, int64_t count) NOPS_LAMBDA {
      return load_first(kept + d, count) * factor;
    });
    return norm;
  }

  // What norm_of writes at the slots' labels, before it is narrowed.
  HWY_INLINE void softmax_by_slot(int64_t t, FrameNorm norm, float scale, const Slots& slots,
                                  float* to) const {
    for (int64_t i = 0; i < slots.count; i += kLanes) {
      const Vec value = exp_minus(gather(row_of(t), slots.label + i) - splat(norm.shift), 0);
      store(value * softmax_factor(norm, scale), to + i);
    }
  }

  // Call once for each frame, in the order of the sweep. Returns its shift.
  HWY_INLINE float count_in(FrameNorm norm) {
    if (norm.sum > 0) {
      // One logarithm serves many frames.
      sum_product_ *= norm.sum;
      if (sum_product_ > 1e250) log_sums_ += std::log(std::exchange(sum_product_, 1.0));
    } else {
      not_finite_ = not_finite_ || norm.sum != 0;
    }
    return norm.shift;
  }

  [[nodiscard]] HWY_INLINE float shift_of(int64_t t, float* buffer) const {
    return p_->kind == ScoreKind::kLogits ? largest_of(widened(row_of(t), p_->labels, buffer)) : 0;
  }

  // The frame's shifted probabilities, by slot.
  HWY_INLINE void read(int64_t t, float shift, const Slots& slots, WideArray table,
                       bool first_time) {
    const AnyRow row = row_of(t);
    const Vec sign = splat(p_->kind == ScoreKind::kCost ? -1 : 1);
    const Vec b = splat(-shift);
    for (int64_t i = 0; i < slots.count; i += kLanes) {
      const auto live = load(slots.live + i) != splat(0);
      const Vec score = gather(row, slots.label + i);
      const Vec a = hn::IfThenElse(live, score * sign, splat(-kInfinity));
      // Knuth's two-sum: a + b is exactly x + low.
      const Vec x = a + b;
      const Vec b_part = x - a;
      const Vec low = (a - (x - b_part)) + (b - b_part);
      not_finite_ = not_finite_ || !hn::AllTrue(Floats(), x <= splat(kLargestCost));
      wide_store(wide_exp(x, low), table, i);
    }
    if (p_->kind == ScoreKind::kLogits && slots.count > 0 && HWY_UNLIKELY(table.e[0] < -1000)) {
      take_out_lead(slots, table, first_time);
    }
  }

  // The frame's shifted costs, by slot; +inf for impossible.
  void read_costs(int64_t t, float shift, const Slots& slots, double* costs) {
    const AnyRow row = row_of(t);
    const double sign = p_->kind == ScoreKind::kCost ? 1 : -1;
    for (int64_t i = 0; i < slots.count; ++i) {
      const double cost = slots.live[i] != 0 ? sign * row[slots.label[i]] + shift : INFINITY;
      not_finite_ = not_finite_ || !(cost >= -kLargestCost);
      costs[i] = std::abs(cost) <= kLargestCost ? cost : INFINITY;
    }
  }

  // A sequence's frames lie too far apart for the hardware's prefetcher.
  HWY_INLINE void prefetch(int64_t t, int64_t length) const {
    if (t < 0 || t >= length) return;
    const int64_t bytes = std::min<int64_t>(p_->labels, 128) * p_->scores.item_bytes();
    for (int64_t at = 0; at < bytes; at += 64) __builtin_prefetch(row_of(t).as<char>() + at);
  }

  struct Result {
    SequenceStatus status;
    float loss;
  };
  // From the cost that the sweep found with the shifted scores.
  [[nodiscard]] Result result(double shifted_cost, bool weights_are_usable) const {
    const double loss = shifted_cost + log_sums_ + std::log(sum_product_);
    if (not_finite_ || !weights_are_usable) return {kNotFinite, kNan};
    return {loss == INFINITY ? kNoPath : kOk, static_cast<float>(loss)};
  }

 private:
  [[nodiscard]] AnyRow row_of(int64_t t) const { return p_->scores.row(t, sequence_); }

  static HWY_INLINE Vec gather(AnyRow row, const int32_t* labels) {
    // Labels ascend, and padding has label 0. Most automata use long runs of them.
    if (labels[kLanes - 1] == labels[0] + kLanes - 1) return load_widened(row, labels[0]);
    if (HWY_LIKELY(row.dtype == Dtype::kFloat32)) {
      return hn::GatherIndex(Floats(), row.as<float>(), hn::LoadU(Ints(), labels));
    }
    float lanes[kLanes];
    for (int64_t i = 0; i < kLanes; ++i) lanes[i] = row[labels[i]];
    return load(lanes);
  }

  static HWY_INLINE Vec softmax_factor(FrameNorm norm, float scale) {
    return splat(static_cast<float>(norm.sum > 0 ? scale / norm.sum : 0));
  }

  [[nodiscard]] HWY_INLINE float largest_of(const float* row) const {
    const int64_t labels = p_->labels;
    Vec even = splat(-kInfinity);
    Vec odd = even;
    int64_t d = 0;
    for (; d + 2 * kLanes <= labels; d += 2 * kLanes) {
      even = hn::Max(even, load(row + d));
      odd = hn::Max(odd, load(row + d + kLanes));
    }
    for (; d < labels; d += kLanes)
      even = hn::Max(even, load_first(row + d, labels - d, -kInfinity));
    const float highest = max_of_lanes(hn::Max(even, odd));
    return highest == -kInfinity ? 0 : highest;
  }

  // Where a label outside the automaton is far ahead, as in a diverged model, its lead goes from
  // the exponents to the loss. Their sums over the frames then stay small enough to be exact.
  void take_out_lead(const Slots& slots, WideArray table, bool first_time) {
    const float top = *std::max_element(table.e, table.e + slots.count);
    if (top < kDeadBelow) return;
    for (int64_t i = 0; i < slots.count; ++i) table.e[i] -= top;
    if (first_time) log_sums_ -= kLn2 * top;
  }

  template <bool Keeps>
  HWY_INLINE double sum_exponentials(int64_t t, const float* row, float shift, float* kept) const {
    const int64_t labels = p_->labels;
    CompensatedSum<> sum;
    const auto add = [&](int64_t d, int64_t count) NOPS_LAMBDA {
      const Vec value = exp_minus(load_first(row + d, count, -kInfinity) - splat(shift), 0);
      if (Keeps) store_first(value, kept + d, count);
      sum.add(value);
    };
    // The next frame arrives from memory while this one is worked on.
    const char* next_row = row_of(t + 1).as<char>();
    const int64_t item_bytes = p_->scores.item_bytes();
    int64_t d = 0;
    for (; d + 2 * kLanes <= labels; d += 2 * kLanes) {
      __builtin_prefetch(next_row + d * item_bytes, 0, 2);
      if (kLanes == 16) __builtin_prefetch(next_row + (d + kLanes) * item_bytes, 0, 2);
      add(d, kLanes);
      add(d + kLanes, kLanes);
    }
    for (; d < labels; d += kLanes) add(d, labels - d);
    return sum.all_lanes();
  }

  const FsaParams* p_ = nullptr;
  int64_t sequence_ = 0;
  bool not_finite_ = false;
  double sum_product_ = 1;
  double log_sums_ = 0;
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
