// Writes one sequence's outputs of full_sum, ctc_loss and fast_baum_welch.
#pragma once

#include <hwy/contrib/math/math-inl.h>

#include "kernels/cpu/score_reader.h"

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

  // The gradient of logits starts as d_loss times the softmax, which the outward sweep puts here.
  [[nodiscard]] float* softmax_row(int64_t t) const {
    return p_->d_scores.present && d_loss_ != 0 ? p_->d_scores.row(t, sequence_) : nullptr;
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

  // Follows clear_frame.
  // `sums` are the frame's posteriors by slot, up to a common factor. It overwrites them.
  // Dividing by their own sum also removes the rounding that the sweeps have in common.
  HWY_INLINE void write_frame(int64_t t, const Slots& slots, WideArray sums) const {
    const FsaParams& p = *p_;
    CompensatedSum<> total;
    for (int64_t i = 0; i < slots.count; i += kLanes) {
      const Vec share = relative_to(wide_load(Floats(), sums, i), splat(0));
      total.add(hn::IfThenElseZero(hn::FirstN(Floats(), slots.count - i), share));
    }
    const Vec inverse = splat(1 / std::max(sum_of_lanes(total.each_lane()), 1e-30F));
    if (p.fwdbwd.present) return write_costs(t, slots, sums, inverse);

    for (int64_t i = 0; i < slots.count; i += kLanes) {
      store(relative_to(wide_load(Floats(), sums, i), splat(0)) * inverse, sums.m + i);
    }
    if (p.posteriors.present) {
      float* row = p.posteriors.row(t, sequence_);
      for (int64_t i = 0; i < slots.count; ++i) row[slots.label[i]] = sums.m[i];
    }
    if (p.d_scores.present && d_loss_ != 0) {
      float* row = p.d_scores.row(t, sequence_);
      const float scale = p.kind == ScoreKind::kCost ? d_loss_ : -d_loss_;
      for (int64_t i = 0; i < slots.count; ++i) row[slots.label[i]] += scale * sums.m[i];
    }
  }

  // The rows that write_frame is about to change lie too far apart for the hardware's prefetcher.
  HWY_INLINE void prefetch(int64_t t, const Slots& slots) const {
    const Frames<float>& frames = p_->fwdbwd.present ? p_->fwdbwd : p_->d_scores;
    if (t < 0 || t >= length_ || !frames.present) return;
    const float* row = frames.row(t, sequence_);
    if (p_->labels <= 16 * slots.count) {
      for (int64_t d = 0; d < p_->labels; d += 16) __builtin_prefetch(row + d, 1);
    } else {
      for (int64_t i = 0; i < slots.count; ++i) __builtin_prefetch(row + slots.label[i], 1);
    }
  }

 private:
  HWY_INLINE void write_costs(int64_t t, const Slots& slots, WideArray sums, Vec inverse) const {
    for (int64_t i = 0; i < slots.count; i += kLanes) {
      const Wide<> sum = wide_load(Floats(), sums, i);
      const Wide<> share = normalised(Wide<>{sum.m * inverse, sum.e});
      const Vec cost = hn::NegMulAdd(share.e, splat(static_cast<float>(kLn2)),
                                     hn::Neg(hn::Log(Floats(), share.m)));
      const Vec positive = hn::Max(cost, splat(0));
      store(hn::IfThenElse(sum.e < splat(kDeadBelow), splat(kInfinity), positive), sums.m + i);
    }
    float* row = p_->fwdbwd.row(t, sequence_);
    for (int64_t i = 0; i < slots.count; ++i) row[slots.label[i]] = sums.m[i];
  }

  HWY_INLINE void fill_row(const Frames<float>& frames, int64_t t, float value) const {
    float* row = frames.row(t, sequence_);
    const int64_t labels = p_->labels;
    for (int64_t d = 0; d < labels; d += kLanes) store_first(splat(value), row + d, labels - d);
  }

  void fill(const Frames<float>& frames, bool real_too, float real, float padding) const {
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
