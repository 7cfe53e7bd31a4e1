// The CTC recurrence, straight from a target. blank[i] comes before label[i], and blank[L] last:
//
//   u = blank[i] + label[i-1]
//   blank'[i] = p(blank) u        label'[i] = p(target[i]) (label[i] + (skip[i] ? u : blank[i]))
//
// The backward sweep is its mirror image, in place. A row holds, for each vector of positions, the
// blanks' mantissas and exponents and then the labels'. Each frame visits only the positions that
// lie between what the start has reached and what can still reach the end.
#pragma once

#include "kernels/fsa/cpu/score_reader.h"
#include "kernels/fsa/cpu/slot_table.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

class CtcGraph {
 public:
  static constexpr int64_t kMostLanes = 1;

  CtcGraph(const FsaParams& p, const FsaWorker& worker, int64_t sequence, int64_t frames)
      : p_(p),
        worker_(worker),
        frames_(frames),
        length_(p.target_lens.present ? p.target_lens[sequence] : p.max_target_len),
        vectors_(ceil_div(length_ + 1, kLanes)),
        loop_exponent_(p.label_loop ? 0 : kDead) {
    int32_t* labels = worker.slot_label;
    for (int64_t i = 0; i < length_; ++i) labels[i] = p.targets(sequence, i);
    labels[length_] = p.blank;
    std::sort(labels, labels + length_ + 1);
    slots_ = {std::unique(labels, labels + length_ + 1) - labels, labels, worker.slot_live};
    for (int64_t i = 0; i < round_up(slots_.count, kPad); ++i) {
      worker.slot_live[i] = i < slots_.count ? 1 : 0;
      if (i >= slots_.count) labels[i] = 0;
    }
    const auto slot_of = [&](int32_t label) {
      return static_cast<int32_t>(std::lower_bound(labels, labels + slots_.count, label) - labels);
    };
    blank_slot_ = slot_of(p.blank);
    // Positions past the target can have any slot: nothing flows back from them.
    int32_t* slot = worker.ctc.slot;
    for (int64_t i = 0; i < vectors_ * kLanes; ++i) {
      slot[i] = i < length_ ? slot_of(p.targets(sequence, i)) : blank_slot_;
      worker.ctc.skips[i] = !p.label_loop || i == 0 || slot[i] != slot[i - 1] ? 1 : 0;
    }
  }

  [[nodiscard]] static constexpr int64_t lanes() { return 1; }
  [[nodiscard]] const Slots& slots() const { return slots_; }
  [[nodiscard]] static bool is_reversed() { return false; }
  [[nodiscard]] static bool weights_are_usable() { return true; }
  [[nodiscard]] static bool is_in_doubt(int64_t /*lane*/) { return false; }
  [[nodiscard]] RecordShape shape() const { return record_shape(p_, length_ + 1, slots_.count, 1); }

  void start(float* row) const { put_one_at(0, row); }

  HWY_INLINE void forward(int64_t t, const float* before, WideArray table, float* after) const {
    if (t % kFramesPerNormalising == 0) return forward_frame<true>(t, before, table, after);
    forward_frame<false>(t, before, table, after);
  }

  [[nodiscard]] Total total(const float* row, int64_t /*lane*/) const {
    Total sum;
    if (length_ > frames_) return sum;
    const float* blank = row + offset_of(length_, kBlanks);
    sum.add(blank[0], blank[kLanes]);
    if (length_ > 0) {
      const float* label = row + offset_of(length_ - 1, kLabels);
      sum.add(label[0], label[kLanes]);
    }
    return sum;
  }

  void begin_backward() {}
  void enter_at_end(int64_t /*lane*/) const { put_one_at(length_, worker_.ctc.beta); }

  HWY_INLINE void backward(int64_t t, const float* /*before*/, WideArray table, const float* after,
                           const float* total_exponent) const {
    if (t % kFramesPerNormalising == 0)
      return backward_frame<true>(t, table, after, *total_exponent);
    backward_frame<false>(t, table, after, *total_exponent);
  }

  void add_edge_counts(const float* /*scales*/) const {}

 private:
  static constexpr int64_t kBlanks = 0;
  static constexpr int64_t kLabels = 2 * kLanes;
  // A frame multiplies a mantissa by 0.7 to 4.3, so these many leave it within 2^-5 and 2^18.
  static constexpr int64_t kFramesPerNormalising = 8;

  template <bool Normalises>
  static HWY_INLINE Wide<> normalised_if(const Wide<>& value) {
    return Normalises ? normalised(value) : value;
  }

  template <bool Normalises>
  void forward_frame(int64_t t, const float* before, WideArray table, float* after) const {
    const SlotTable probabilities(table, slots_.count, worker_);
    const Wide<> p_blank = wide_splat(Floats(), table, blank_slot_);
    const auto up = rotation(kLanes - 1);
    const auto first_lane = hn::FirstN(Floats(), 1);
    const Vec loop_exponent = splat(loop_exponent_);
    const int32_t* slots = worker_.ctc.slot;
    const float* skips = worker_.ctc.skips;
    const Range window = window_of(t);
    Wide<> carried = wide_zero(Floats());
    for (int64_t v = window.begin; v < window.end; ++v) {
      const Wide<> blank = get(before, v, kBlanks);
      const Wide<> label = get(before, v, kLabels);
      const Wide<> rotated = rotate(label, up);
      const Wide<> u = plus(blank, select(first_lane, carried, rotated));
      carried = rotated;
      const Wide<> entering = select(load(skips + v * kLanes) != splat(0), u, blank);
      const Wide<> staying = {label.m, label.e + loop_exponent};
      put(normalised_if<Normalises>(times(u, p_blank)), after, v, kBlanks);
      put(normalised_if<Normalises>(
              times(plus(staying, entering), probabilities[slots + v * kLanes])),
          after, v, kLabels);
    }
    if (window.end < vectors_) put_zeros(after, window.end);  // the next window may reach it
  }

  template <bool Normalises>
  void backward_frame(int64_t t, WideArray table, const float* after, float total_exponent) const {
    const SlotTable probabilities(table, slots_.count, worker_);
    const Wide<> p_blank = wide_splat(Floats(), table, blank_slot_);
    const auto down = rotation(1);
    const auto inner_lanes = hn::FirstN(Floats(), kLanes - 1);
    const Vec loop_exponent = splat(loop_exponent_);
    const Vec total = splat(total_exponent);
    const int32_t* slots = worker_.ctc.slot;
    const float* skips = worker_.ctc.skips;
    float* row = worker_.ctc.beta;
    float* label_shares = worker_.ctc.label_shares;
    const Range window = window_of(t);
    Wide<> carried = wide_zero(Floats());
    Vec blank_share = splat(0);
    for (int64_t v = window.end - 1; v >= window.begin; --v) {
      const Wide<> blank = get(row, v, kBlanks);
      const Wide<> label = get(row, v, kLabels);
      const Wide<> from_blank = plus(blank, label);
      const Wide<> rotated =
          rotate(select(load(skips + v * kLanes) != splat(0), from_blank, blank), down);
      const Wide<> staying = {label.m, label.e + loop_exponent};
      const Wide<> from_label = plus(staying, select(inner_lanes, rotated, carried));
      carried = rotated;
      blank_share += relative_to(times(get(after, v, kBlanks), from_blank), total);
      store(relative_to(times(get(after, v, kLabels), from_label), total),
            label_shares + v * kLanes);
      put(normalised_if<Normalises>(times(from_blank, p_blank)), row, v, kBlanks);
      put(normalised_if<Normalises>(times(from_label, probabilities[slots + v * kLanes])), row, v,
          kLabels);
    }
    sum_by_slot(window, sum_of_lanes(blank_share));
  }

  // Frame t matters at positions L - (T - t) to t. One more on each side makes it safe to carry
  // zero into a window's first lane.
  [[nodiscard]] Range window_of(int64_t t) const {
    return {std::max<int64_t>(0, length_ - (frames_ - t) - 1) / kLanes,
            std::min(vectors_, (t + 1) / kLanes + 1)};
  }

  HWY_INLINE void sum_by_slot(Range window, float blank_share) const {
    const WideArray sums = worker_.slot_sums;
    for (int64_t i = 0; i < slots_.count; i += kLanes)
      wide_store(Wide<>{splat(0), splat(0)}, sums, i);
    for (int64_t v = window.begin; v < window.end; ++v) {
      const float* shares = worker_.ctc.label_shares + v * kLanes;
      const int32_t* slots = worker_.ctc.slot + v * kLanes;
      if (hn::AllTrue(Floats(), load(shares) == splat(0))) continue;
#pragma GCC unroll 16
      for (int64_t i = 0; i < kLanes; ++i) sums.m[slots[i]] += shares[i];
    }
    sums.m[blank_slot_] = blank_share;
  }

  static int64_t offset_of(int64_t position, int64_t part) {
    return position / kLanes * 4 * kLanes + part + position % kLanes;
  }
  static HWY_INLINE Wide<> get(const float* row, int64_t vector, int64_t part) {
    const float* from = row + vector * 4 * kLanes + part;
    return {load(from), load(from + kLanes)};
  }
  static HWY_INLINE void put(const Wide<>& value, float* row, int64_t vector, int64_t part) {
    float* to = row + vector * 4 * kLanes + part;
    store(value.m, to);
    store(value.e, to + kLanes);
  }
  static HWY_INLINE void put_zeros(float* row, int64_t vector) {
    put(wide_zero(Floats()), row, vector, kBlanks);
    put(wide_zero(Floats()), row, vector, kLabels);
  }
  void put_one_at(int64_t blank, float* row) const {
    for (int64_t v = 0; v < vectors_; ++v) put_zeros(row, v);
    row[offset_of(blank, kBlanks) + kLanes] = 0;
  }

  // Lane i takes lane i + by.
  using Rotation = decltype(hn::IndicesFromVec(Floats(), hn::Zero(Ints())));
  static HWY_INLINE Rotation rotation(int32_t by) {
    return hn::IndicesFromVec(Floats(), hn::And(hn::Iota(Ints(), by), hn::Set(Ints(), kLanes - 1)));
  }
  static HWY_INLINE Wide<> rotate(const Wide<>& value, Rotation by) {
    return {hn::TableLookupLanes(value.m, by), hn::TableLookupLanes(value.e, by)};
  }

  const FsaParams& p_;
  const FsaWorker& worker_;
  int64_t frames_;
  int64_t length_;
  int64_t vectors_;
  float loop_exponent_;
  Slots slots_;
  int32_t blank_slot_ = 0;
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
