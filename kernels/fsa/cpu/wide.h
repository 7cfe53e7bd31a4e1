// Probabilities that neither underflow nor overflow: a float mantissa m near 1, and an exponent e
// that is a whole number held in a float, for m 2^e. Sums and products need no exp or log.
//
// Zero is any e far below every real one. Floats do not wrap, so such an e stays there whatever is
// added to it, and no mantissa is ever 0: the loops need no clamp and no test.
//
// D is a Highway tag. Every width of it gives the same bits in a lane.
#pragma once

#include "kernels/core/cpu/compensated_sum.h"
#include "kernels/core/cpu/exp.h"
#include "kernels/fsa/cpu/work.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

// 2^31 frames of the largest cost stay above kDeadBelow; as many of kDead stay finite.
inline constexpr float kDead = -1e25F;
inline constexpr float kDeadBelow = -1e20F;

using OneFloat = hn::CappedTag<float, 1>;

template <class D = Floats>
struct Wide {
  hn::Vec<D> m;
  hn::Vec<D> e;
};

template <class D>
HWY_INLINE Wide<D> wide_zero(D d) {
  return {hn::Set(d, 1.0F), hn::Set(d, kDead)};
}

template <class D>
HWY_INLINE Wide<D> wide_one(D d) {
  return {hn::Set(d, 1.0F), hn::Zero(d)};
}

template <class D>
HWY_INLINE Wide<D> wide_load(D d, WideArray from, int64_t i) {
  return {hn::LoadU(d, from.m + i), hn::LoadU(d, from.e + i)};
}

template <class D>
HWY_INLINE Wide<D> wide_splat(D d, WideArray from, int64_t i) {
  return {hn::Set(d, from.m[i]), hn::Set(d, from.e[i])};
}

template <class D>
HWY_INLINE void wide_store(const Wide<D>& value, WideArray to, int64_t i) {
  hn::StoreU(value.m, D(), to.m + i);
  hn::StoreU(value.e, D(), to.e + i);
}

inline void fill_zero(WideArray array, int64_t count) {
  std::fill_n(array.m, count, 1.0F);
  std::fill_n(array.e, count, kDead);
}

inline void copy_entry(WideArray from, int64_t i, WideArray to, int64_t j) {
  to.m[j] = from.m[i];
  to.e[j] = from.e[i];
}

template <class D>
HWY_INLINE hn::Vec<D> clamped_power_of_two(D d, hn::Vec<D> e) {
  return power_of_two(d, hn::Max(e, hn::Set(d, -127.0F)) + hn::Set(d, kRoundingBias));
}

// m 2^e for e <= 127, or 0 where that underflows.
template <class D>
HWY_INLINE hn::Vec<D> scaled([[maybe_unused]] D d, hn::Vec<D> m, hn::Vec<D> e) {
#if HWY_TARGET == HWY_AVX3
  if constexpr (sizeof(m) == 64) {
    return {_mm512_scalef_ps(m.raw, e.raw)};
  } else if constexpr (sizeof(m) == 32) {
    return {_mm256_scalef_ps(m.raw, e.raw)};
  } else {
    return {_mm_scalef_ps(m.raw, e.raw)};
  }
#else
  return m * clamped_power_of_two(d, e);
#endif
}

// sum + m 2^e. The product is exact, so fusing it changes no bit.
template <class D>
HWY_INLINE hn::Vec<D> add_scaled(D d, hn::Vec<D> sum, hn::Vec<D> m, hn::Vec<D> e) {
#if HWY_TARGET == HWY_AVX3
  return sum + scaled(d, m, e);
#else
  return hn::MulAdd(m, clamped_power_of_two(d, e), sum);
#endif
}

// The same number with its mantissa in [1, 2).
template <class D>
HWY_INLINE Wide<D> normalised(const Wide<D>& x) {
  using V = hn::Vec<D>;
#if HWY_TARGET == HWY_AVX3
  if constexpr (sizeof(V) == 64) {
    return {V{_mm512_getmant_ps(x.m.raw, _MM_MANT_NORM_1_2, _MM_MANT_SIGN_zero)},
            x.e + V{_mm512_getexp_ps(x.m.raw)}};
  }
#endif
  const D d;
  const hn::RebindToSigned<D> di;
  const auto bits = hn::BitCast(di, x.m);
  const V m = hn::BitCast(d, hn::Or(hn::And(bits, hn::Set(di, 0x7fffff)), hn::Set(di, 127 << 23)));
  return {m, x.e + hn::ConvertTo(d, hn::ShiftRight<23>(bits) - hn::Set(di, 127))};
}

template <class D>
HWY_INLINE Wide<D> times(const Wide<D>& a, const Wide<D>& b) {
  return {a.m * b.m, a.e + b.e};
}

template <class D>
HWY_INLINE Wide<D> plus(const Wide<D>& a, const Wide<D>& b) {
  const hn::Vec<D> e = hn::Max(a.e, b.e);
  return {add_scaled(D(), scaled(D(), a.m, a.e - e), b.m, b.e - e), e};
}

// The two factors of one term of a sum. The product of their mantissas is from 0.4 to 256.
template <class D = Floats>
struct Factors {
  Wide<D> a;
  Wide<D> b;

  HWY_INLINE hn::Vec<D> exponent() const { return a.e + b.e; }
  // The product over 2^top, where no term has a larger exponent.
  HWY_INLINE hn::Vec<D> over(hn::Vec<D> top) const {
    return scaled(D(), a.m * b.m, exponent() - top);
  }
  HWY_INLINE void add_to(CompensatedSum<D>& sum, hn::Vec<D> top) const {
    sum.add_product(scaled(D(), a.m, exponent() - top), b.m);
  }
};

// The sum of a few products, rounded once.
template <class... More>
HWY_INLINE Wide<> sum_of_products(const Factors<>& first, const More&... more) {
  if constexpr (sizeof...(more) == 1) {
    return plus(times(first.a, first.b), times(more.a, more.b)...);
  }
  Vec top = first.exponent();
  ((top = hn::Max(top, more.exponent())), ...);
  if constexpr (sizeof...(more) == 2) {
    // Adding the largest last is as good for three terms, and quicker.
    const Vec terms[] = {first.over(top), more.over(top)...};
    const Vec larger = hn::Max(terms[0], terms[1]);
    const Vec lesser_two = hn::Min(terms[0], terms[1]) + hn::Min(larger, terms[2]);
    return {lesser_two + hn::Max(larger, terms[2]), top};
  }
  CompensatedSum<> sum;
  first.add_to(sum, top);
  (more.add_to(sum, top), ...);
  return {sum.each_lane(), top};
}

// The sum of the products term(i) over a range, rounded once. A first pass finds the exponent.
template <class D, class Term>
HWY_INLINE Wide<D> sum_over(D d, Range range, const Term& term) {
  if (range.size() == 0) return wide_zero(d);
  const Factors<D> first = term(range.begin);
  if (range.size() == 1) return times(first.a, first.b);
  if (range.size() == 2) {
    const Factors<D> second = term(range.begin + 1);
    return plus(times(first.a, first.b), times(second.a, second.b));
  }
  hn::Vec<D> top = first.exponent();
  for (int64_t i = range.begin + 1; i < range.end; ++i) top = hn::Max(top, term(i).exponent());
  CompensatedSum<D> sum;
  for (int64_t i = range.begin; i < range.end; ++i) term(i).add_to(sum, top);
  return {sum.each_lane(), top};
}

template <class D>
HWY_INLINE Wide<D> select(hn::Mask<D> mask, const Wide<D>& yes, const Wide<D>& no) {
  return {hn::IfThenElse(mask, yes.m, no.m), hn::IfThenElse(mask, yes.e, no.e)};
}

// x / 2^e as a plain float. The cap only matters where exponents beyond 2^24 have been rounded.
template <class D>
HWY_INLINE hn::Vec<D> relative_to(const Wide<D>& x, hn::Vec<D> e) {
  return scaled(D(), x.m, hn::Min(x.e - e, hn::Set(D(), 64.0F)));
}

// exp(x + low), where `low` is what rounding took from x. Zero for NaN and below -kLargestCost.
HWY_INLINE Wide<> wide_exp(Vec x, Vec low) {
  const auto alive = x >= splat(-kLargestCost);
  x = hn::IfThenElseZero(alive, hn::Min(x, splat(kLargestCost)));
  // Rounding the product leaves r a little outside +-ln(2)/2; a second step brings it back.
  Vec n = hn::Round(x * splat(kLog2E));
  n += hn::Round(remainder_of(x, n) * splat(kLog2E));
  const Vec r = remainder_of(x, n) + hn::IfThenElseZero(alive, low);
  return {expm1_near_zero(r) + splat(1), hn::IfThenElse(alive, n, splat(kDead))};
}

// Turns the costs in array.m into probabilities, a whole number of vectors of them.
inline void exponentiate_costs(WideArray array, int64_t count) {
  std::fill(array.m + count, array.m + round_up(count, kLanes), kInfinity);
  for (int64_t i = 0; i < count; i += kLanes) {
    wide_store(wide_exp(hn::Neg(load(array.m + i)), splat(0)), array, i);
  }
}

// A sum over all paths.
struct Total {
  double m = 1;
  float e = kDead;

  void add(double other_m, float other_e) {
    if (other_e < kDeadBelow) return;
    const auto shrunk = [](double value, float by) {
      return std::ldexp(value, static_cast<int>(std::max(by, -2000.0F)));
    };
    const float larger = std::max(e, other_e);
    m = shrunk(m, e - larger) + shrunk(other_m, other_e - larger);
    e = larger;
  }

  [[nodiscard]] double cost() const {
    return e < kDeadBelow ? INFINITY : -(std::log(m) + kLn2 * e);
  }
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
