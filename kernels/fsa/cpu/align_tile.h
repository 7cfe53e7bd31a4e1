// The arithmetic of CTC alignment on the CPU: one tile of positions through one block of frames.
// See kernels/fsa/align.h. The lanes hold positions.
#pragma once

#include "kernels/core/cpu/convert.h"
#include "kernels/fsa/cpu/align_work.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

// out[i] = finish(row[labels[i]]), for whole vectors. `buffer` has room for the row.
template <class Finish>
HWY_INLINE void gather_scores(AnyRow row, int64_t width, const int32_t* labels, int64_t count,
                              float* buffer, float* out, const Finish& finish) {
  if (row.dtype != Dtype::kFloat32 && width > 8 * count) {  // too few to widen the row for
    for (int64_t i = 0; i < round_up(count, kLanes); ++i) out[i] = row[labels[i]];
    for (int64_t i = 0; i < count; i += kLanes) store(finish(load(out + i)), out + i);
    return;
  }
  const float* scores = widened(row, width, buffer);
#if HWY_TARGET == HWY_AVX3
  if (width <= 2 * kLanes) {  // an alphabet fits two registers
    const Vec low = finish(load_first(scores, width));
    const Vec high = width > kLanes ? finish(load_first(scores + kLanes, width - kLanes)) : low;
    for (int64_t i = 0; i < count; i += kLanes) {
      const auto indices = hn::LoadU(Ints(), labels + i);
      store(Vec{_mm512_permutex2var_ps(low.raw, indices.raw, high.raw)}, out + i);
    }
    return;
  }
#endif
  for (int64_t i = 0; i < count; i += kLanes) {
    store(finish(hn::GatherIndex(Floats(), scores, hn::LoadU(Ints(), labels + i))), out + i);
  }
}

class AlignTile {
 public:
  // `memory` has a row of tile_row_doubles(positions.size()); with `keeps_rows` one for each frame,
  // and one more.
  AlignTile(const align::Row& from, Range frames, Range positions, double* memory, bool keeps_rows)
      : frames_(frames),
        positions_(positions),
        origin_(std::max(from.begin, positions.begin - frames.size())),
        half_(tile_row_doubles(positions.size()) / 2),
        row_step_(keeps_rows ? 2 * half_ : 0),
        memory_(memory) {
    const align::Row first = row(0);
    const int64_t known = std::clamp<int64_t>(from.end - origin_, 0, positions.end - origin_);
    const int64_t at = std::min(origin_, from.end) - from.origin;
    std::fill(std::copy_n(from.blanks + at, known, first.blanks), first.labels, align::kImpossible);
    std::fill_n(std::copy_n(from.labels + at, known, first.labels), half_ - kPad - known,
                align::kImpossible);
  }

  // The row after so many of the frames. Only the cone below `positions` is valid in it.
  [[nodiscard]] align::Row row(int64_t frames) const {
    double* blanks = memory_ + frames * row_step_ + kPad;
    return {blanks, blanks + half_, origin_, origin_, positions_.end};
  }

  template <bool HasGaps>
  void run(const FsaParams& p, const AlignWorker& worker, int64_t sequence, float* buffer) const {
    using Doubles = hn::ScalableTag<double>;
    const Doubles d;
    constexpr auto kDoubles = static_cast<int64_t>(hn::MaxLanes(d));
    HWY_ALIGN float raw_costs[tile_row_doubles(kTilePositions) / 2];
    const Vec sign = splat(align::sign_of(p.kind));
    const int64_t count = positions_.end - origin_;
    const double* skip_costs = worker.skip_costs + origin_;
    const double* gap_prices = worker.gap_prices + origin_;

    for (int64_t t = frames_.begin; t < frames_.end; ++t) {
      const align::Frame frame = worker.frames[t];
      const int64_t lowest = positions_.begin - (frames_.end - 1 - t);
      const int64_t first = std::max<int64_t>(lowest - origin_, 0) / kLanes * kLanes;
      gather_scores(p.scores.row(t, sequence), p.labels, worker.labels + origin_ + first,
                    count - first, buffer, raw_costs + first, [&](Vec score) NOPS_LAMBDA {
                      const Vec cost = score * sign;
                      return hn::IfThenElse(cost - splat(frame.level) <= splat(kLargestCost), cost,
                                            splat(kInfinity));
                    });
      const auto shift = hn::Set(d, frame.shift);
      const auto blank_cost = hn::Set(d, frame.blank) - shift;
      const align::Row before = row(t - frames_.begin);
      const align::Row after = row(t - frames_.begin + 1);
      after.labels[-1] = align::kImpossible;
      // Downwards, so that the two rows may be one.
      for (int64_t i = round_up(count, kDoubles) - kDoubles; i >= first; i -= kDoubles) {
        const auto blank = hn::LoadU(d, before.blanks + i);
        const auto label = hn::LoadU(d, before.labels + i);
        const auto below = hn::LoadU(d, before.labels + i - 1);
        const auto raw = hn::PromoteTo(d, hn::LoadU(hn::Rebind<float, Doubles>(), raw_costs + i));
        const auto price = HasGaps ? hn::Min(blank_cost, hn::LoadU(d, gap_prices + i)) : blank_cost;
        const auto skipping = below + hn::LoadU(d, skip_costs + i);
        hn::StoreU(hn::Min(blank, below) + price, d, after.blanks + i);
        hn::StoreU(hn::Min(hn::Min(label, blank), skipping) + (raw - shift), d, after.labels + i);
      }
    }
  }

 private:
  Range frames_, positions_;
  int64_t origin_, half_, row_step_;
  double* memory_;
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
