// Sums that are rounded once, however many terms they have.
//
// A plain float sum drops every term below 6e-8 of the largest. A trained model's scores have
// thousands of those in each frame, and the error then points the same way on every frame.
#pragma once

#include "kernels/core/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

// A sum in each lane, of terms from 0 to kOffset. Its error is below 1e-8 where they add up to 0.5
// or more. `high_` starts above every term, which makes each addition's error exactly recoverable
// (Dekker's Fast2Sum); `low_` collects those errors.
template <class D = Floats>
class CompensatedSum {
  using V = hn::Vec<D>;

 public:
  HWY_INLINE CompensatedSum() : high_(hn::Set(D(), kOffset)), low_(hn::Zero(D())) {}

  HWY_INLINE void add(V term) {
    const V next = high_ + term;
    keep(next, term + (high_ - next));
  }

  HWY_INLINE void add_product(V a, V b) {
    const V next = hn::MulAdd(a, b, high_);
    keep(next, hn::MulAdd(a, b, high_ - next));
  }

  [[nodiscard]] HWY_INLINE V each_lane() const { return (high_ - hn::Set(D(), kOffset)) + low_; }

  [[nodiscard]] HWY_INLINE double all_lanes() const {
    // Abs changes no value. Without it, GCC 12 for aarch64 subtracts after summing the lanes.
    const V coarse = hn::Abs(high_ - hn::Set(D(), kOffset));
    // The lanes are multiples of kOffset's last bit, so up to twice kOffset they add up exactly.
    double sum = sum_of_lanes(coarse);
    if (HWY_UNLIKELY(sum >= 2 * kOffset)) {
      float lanes[kLanes];
      store(coarse, lanes);
      sum = 0;
      for (const float lane : lanes) sum += lane;
    }
    return sum + sum_of_lanes(low_);
  }

 private:
  static constexpr float kOffset = 256;
  // After so many terms `low_` is moved into `high_`, before its own rounding starts to matter.
  static constexpr int kTermsPerCarry = 64;

  HWY_INLINE void keep(V next, V error) {
    high_ = next;
    low_ += error;
    if (HWY_LIKELY(++terms_ < kTermsPerCarry)) return;
    terms_ = 0;
    high_ = next + low_;
    low_ += next - high_;
  }

  V high_;
  V low_;
  int terms_ = 0;
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
