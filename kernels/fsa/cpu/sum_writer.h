// Writes one sequence's outputs of full_sum, ctc_loss and fast_baum_welch.
#pragma once

#include <hwy/contrib/math/math-inl.h>

#include "kernels/fsa/cpu/score_reader.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

class SumWriter {
 public:
  SumWriter() = default;
  SumWriter(const FsaParams& p, int64_t sequence, int64_t length)
      : p_(&p),
        sequence_(sequence),
        length_(length),
        d_loss_(p.d_loss.present ? p.d_loss[sequence] : 1.0F) {}

  [[nodiscard]] float d_loss() const { return d_loss_; }

  // The gradient of logits starts as d_loss times the softmax, which the forward sweep puts here.
  [[nodiscard]] AnyRow softmax_row(int64_t t) const {
    return p_->d_scores.present && d_loss_ != 0 ? p_->d_scores.row(t, sequence_) : AnyRow{};
  }

  // All but the real frames of a sequence that is ok.
  void write_result(ScoreReader::Result result) const {
    const FsaParams& p = *p_;
    if (p.loss.present) p.loss[sequence_] = result.loss;
    if (p.status.present) p.status[sequence_] = result.status;
    const bool ok = result.status == kOk;
    const bool not_finite = result.status == kNotFinite;
    fill(p.d_scores, !ok || d_loss_ == 0, not_finite && d_loss_ != 0 ? kNan : 0, 0);
    fill(p.posteriors, !ok, not_finite ? kNan : 0, 0);
    fill(p.fwdbwd, !ok, not_finite ? kNan : kInfinity, kInfinity);
    for (int64_t t = 0; t < p.frames && p.obs_scores.present; ++t) {
      p.obs_scores(t, sequence_) = t < length_ && result.status != kNoPath ? result.loss : 0;
    }
  }

  // Gives a real frame's outputs the values of the labels that no edge has.
  HWY_INLINE void clear_frame(int64_t t) const {
    const FsaParams& p = *p_;
    if (p.fwdbwd.present) fill_row(p.fwdbwd, t, kInfinity);
    if (p.posteriors.present) fill_row(p.posteriors, t, 0);
    if (p.d_scores.present && p.kind != ScoreKind::kLogits) fill_row(p.d_scores, t, 0);
  }

  // Follows clear_frame. `sums` are the frame's posteriors by slot, times a common factor, which it
  // returns. Dividing by their own sum also removes the rounding that the sweeps have in common.
  // A 16-bit gradient is rounded only once, so softmax(to) has to give its softmax by slot again.
  template <class Softmax>
  HWY_INLINE float write_frame(int64_t t, const Slots& slots, WideArray sums,
                               const Softmax& softmax) const {
    CompensatedSum<> total;
    for (int64_t i = 0; i < slots.count; i += kLanes) {
      const Vec share = relative_to(wide_load(Floats(), sums, i), splat(0));
      total.add(hn::IfThenElseZero(hn::FirstN(Floats(), slots.count - i), share));
    }
    const float factor = std::max(sum_of_lanes(total.each_lane()), 1e-30F);
    if (p_->fwdbwd.present) {
      write_costs(t, slots, sums, splat(1 / factor));
    } else {
      write_shares(t, slots, sums, splat(1 / factor), softmax);
    }
    return factor;
  }

  // The rows that write_frame is about to change lie too far apart for the hardware's prefetcher.
  HWY_INLINE void prefetch(int64_t t, const Slots& slots) const {
    const AnyFrames& frames = p_->fwdbwd.present ? p_->fwdbwd : p_->d_scores;
    if (t < 0 || t >= length_ || !frames.present) return;
    const char* row = frames.row(t, sequence_).as<char>();
    const int64_t item_bytes = frames.item_bytes();
    if (p_->labels <= 16 * slots.count) {
      for (int64_t at = 0; at < p_->labels * item_bytes; at += 64) __builtin_prefetch(row + at, 1);
    } else {
      for (int64_t i = 0; i < slots.count; ++i)
        __builtin_prefetch(row + slots.label[i] * item_bytes, 1);
    }
  }

 private:
  template <class Softmax>
  HWY_INLINE void write_shares(int64_t t, const Slots& slots, WideArray sums, Vec inverse,
                               const Softmax& softmax) const {
    const FsaParams& p = *p_;
    for (int64_t i = 0; i < slots.count; i += kLanes) {
      store(relative_to(wide_load(Floats(), sums, i), splat(0)) * inverse, sums.m + i);
    }
    if (p.posteriors.present) {
      float* row = p.posteriors.row(t, sequence_).as<float>();
      for (int64_t i = 0; i < slots.count; ++i) row[slots.label[i]] = sums.m[i];
    }
    if (!p.d_scores.present || d_loss_ == 0) return;
    const AnyRow row = p.d_scores.row(t, sequence_);
    const float scale = p.kind == ScoreKind::kCost ? d_loss_ : -d_loss_;
    if (!p.d_scores.is_narrow()) {
      for (int64_t i = 0; i < slots.count; ++i)
        row.as<float>()[slots.label[i]] += scale * sums.m[i];
      return;
    }
    const bool logits = p.kind == ScoreKind::kLogits;
    if (logits) softmax(sums.e);
    for (int64_t i = 0; i < slots.count; ++i)
      row.set(slots.label[i], (logits ? sums.e[i] : 0) + scale * sums.m[i]);
  }

  HWY_INLINE void write_costs(int64_t t, const Slots& slots, WideArray sums, Vec inverse) const {
    for (int64_t i = 0; i < slots.count; i += kLanes) {
      const Wide<> sum = wide_load(Floats(), sums, i);
      const Wide<> share = normalised(Wide<>{sum.m * inverse, sum.e});
      const Vec cost = hn::NegMulAdd(share.e, splat(static_cast<float>(kLn2)),
                                     hn::Neg(hn::Log(Floats(), share.m)));
      const Vec positive = hn::Max(cost, splat(0));
      store(hn::IfThenElse(sum.e < splat(kDeadBelow), splat(kInfinity), positive), sums.m + i);
    }
    float* row = p_->fwdbwd.row(t, sequence_).as<float>();
    for (int64_t i = 0; i < slots.count; ++i) row[slots.label[i]] = sums.m[i];
  }

  HWY_INLINE void fill_row(const AnyFrames& frames, int64_t t, float value) const {
    set_row(frames.row(t, sequence_), p_->labels,
            [&](int64_t, int64_t) NOPS_LAMBDA { return splat(value); });
  }

  void fill(const AnyFrames& frames, bool real_too, float real, float padding) const {
    if (!frames.present || p_->labels == 0) return;
    for (int64_t t = real_too ? 0 : length_; t < p_->frames; ++t) {
      fill_row(frames, t, t < length_ ? real : padding);
    }
  }

  const FsaParams* p_ = nullptr;
  int64_t sequence_ = 0;
  int64_t length_ = 0;
  float d_loss_ = 1;
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
