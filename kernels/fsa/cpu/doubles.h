// Probabilities as plain doubles, relative to the largest of their kind, so that a sum of products
// costs one multiply-add a term and its rounding does not grow with their number. Zero stays zero,
// and any other value too small for the chosen range is raised to its floor.
//
// D is a Highway tag for floats. Each of its lanes is one sequence, with its own scale.
#pragma once

#include "kernels/fsa/cpu/wide.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

// Powers of two: where the largest value is put, and the least that any other becomes.
struct PlainRange {
  float top;
  float floor;
};

// A double for each of D's lanes, in one or two vectors.
template <class D>
struct Doubles {
  using Tag = hn::CappedTag<double, hn::MaxLanes(D())>;
  using Narrow = hn::Rebind<float, Tag>;
  using V = hn::Vec<Tag>;
  static constexpr int64_t kCount = hn::MaxLanes(D());
  static constexpr int64_t kWidth = hn::MaxLanes(Tag());
  static constexpr bool kIsPair = kCount > kWidth;

  V low;
  V high;  // unused unless kIsPair

  // Applies a function of vectors to each half.
  template <class Function, class... More>
  HWY_INLINE Doubles map(const Function& function, const More&... more) const {
    const V first = function(low, more.low...);
    return {first, kIsPair ? function(high, more.high...) : first};
  }

  static HWY_INLINE Doubles all(double value) {
    return {hn::Set(Tag(), value), hn::Set(Tag(), value)};
  }
  // Entry i of an array that has kCount doubles in each.
  static HWY_INLINE Doubles load(const double* from, int64_t i = 0) {
    from += i * kCount;
    return {hn::LoadU(Tag(), from), hn::LoadU(Tag(), from + kCount - kWidth)};
  }
  HWY_INLINE void store(double* to, int64_t i = 0) const {
    hn::StoreU(low, Tag(), to + i * kCount);
    if (kIsPair) hn::StoreU(high, Tag(), to + i * kCount + kWidth);
  }

  static HWY_INLINE Doubles widened(hn::Vec<D> floats) {
#if HWY_TARGET != HWY_SCALAR
    if constexpr (kIsPair) {
      return {hn::PromoteTo(Tag(), hn::LowerHalf(Narrow(), floats)),
              hn::PromoteTo(Tag(), hn::UpperHalf(Narrow(), floats))};
    } else
#endif
    {
      return {hn::PromoteTo(Tag(), floats), hn::Zero(Tag())};
    }
  }
  HWY_INLINE hn::Vec<D> narrowed() const {
#if HWY_TARGET != HWY_SCALAR
    if constexpr (kIsPair) {
      return hn::Combine(D(), hn::DemoteTo(Narrow(), high), hn::DemoteTo(Narrow(), low));
    } else
#endif
    {
      return hn::DemoteTo(Narrow(), low);
    }
  }

  // For whole exponents from -1022 to 1023.
  static HWY_INLINE Doubles power_of_two(hn::Vec<D> exponent) {
    // The addition leaves the biased exponent in the low bits.
    return (widened(exponent) + all(0x1p52 + 1023)).map([](V biased) NOPS_LAMBDA {
      return hn::BitCast(Tag(),
                         hn::ShiftLeft<52>(hn::BitCast(hn::RebindToUnsigned<Tag>(), biased)));
    });
  }

  HWY_INLINE Doubles operator+(const Doubles& b) const {
    return map([](V x, V y) NOPS_LAMBDA { return x + y; }, b);
  }
  HWY_INLINE Doubles operator*(const Doubles& b) const {
    return map([](V x, V y) NOPS_LAMBDA { return x * y; }, b);
  }
  HWY_INLINE Doubles max(const Doubles& b) const {
    return map([](V x, V y) NOPS_LAMBDA { return hn::Max(x, y); }, b);
  }
  HWY_INLINE Doubles plus_product(const Doubles& a, const Doubles& b) const {
    return map([](V sum, V x, V y) NOPS_LAMBDA { return hn::MulAdd(x, y, sum); }, a, b);
  }
};

// The largest of `count` entries' exponents, in each lane.
template <class D>
HWY_INLINE hn::Vec<D> top_exponent(D d, const float* exponents, int64_t count) {
  constexpr int64_t kStride = hn::MaxLanes(d);
  if constexpr (kStride == 1) {
    Vec top = splat(kDead);
    for (int64_t i = 0; i < count; i += kLanes) {
      top = hn::Max(top, load_first(exponents + i, count - i, kDead));
    }
    return hn::Set(d, max_of_lanes(top));
  } else {
    hn::Vec<D> top = hn::Set(d, kDead);
    for (int64_t i = 0; i < count; ++i) top = hn::Max(top, hn::LoadU(d, exponents + i * kStride));
    return top;
  }
}

// x 2^(range.top - top), where `top` is at least x's exponent.
template <class D>
HWY_INLINE Doubles<D> to_plain(const Wide<D>& x, hn::Vec<D> top, PlainRange range) {
  const D d;
  const auto m = hn::IfThenZeroElse(x.e < hn::Set(d, kDeadBelow), x.m);
  const auto e = hn::Max(x.e - top + hn::Set(d, range.top), hn::Set(d, range.floor));
  return Doubles<D>::widened(m) * Doubles<D>::power_of_two(e);
}

// The way back, normalised.
template <class D>
HWY_INLINE Wide<D> to_wide(const Doubles<D>& x) {
  using V = typename Doubles<D>::V;
  const D d;
  const typename Doubles<D>::Tag dd;
  const hn::RebindToUnsigned<decltype(dd)> bits;
  const auto mantissa = [&](V part) NOPS_LAMBDA {
    return hn::Or(hn::AndNot(hn::Set(dd, INFINITY), part), hn::Set(dd, 1.0));
  };
  const auto exponent = [&](V part) NOPS_LAMBDA {
    const V biased = hn::BitCast(dd, hn::ShiftRight<52>(hn::BitCast(bits, part)));
    return hn::Or(biased, hn::Set(dd, 0x1p52)) - hn::Set(dd, 0x1p52 + 1023);
  };
  const auto e = x.map(exponent).narrowed();
  return {x.map(mantissa).narrowed(),
          hn::IfThenElse(e == hn::Set(d, -1023.0F), hn::Set(d, kDead), e)};
}

// Weights that all lanes have in common. Each is values[i] 2^exponent.
struct PlainWeights {
  const double* values = nullptr;
  float exponent = 0;
};

// `weights` and `to` are padded to a whole number of vectors.
inline PlainWeights plain_weights(WideArray weights, int64_t count, PlainRange range, double* to) {
  const float top = hn::GetLane(top_exponent(OneFloat(), weights.e, count));
  for (int64_t e = 0; e < count; e += kLanes)
    to_plain(wide_load(Floats(), weights, e), splat(top), range).store(to + e);
  return {to, top - range.top};
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
