// The exponential, and the gate functions built on it. NaN passes through all of them.
//
//   exp(x) = 2^n (1 + expm1(r)),  n = round(x / ln 2),  r = x - n ln 2
#pragma once

#include "kernels/core/cpu/simd.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

inline constexpr double kLn2 = 0.6931471805599453;
inline constexpr float kLog2E = 1.442695041F;
// Adding it rounds to an integer, and leaves that integer plus the exponent bias in the low bits.
inline constexpr float kRoundingBias = 0x1.8p23F + 127;

// 2^n from n + kRoundingBias, for -127 <= n <= 127. For -127 it gives 0.
template <class D>
HWY_INLINE hn::Vec<D> power_of_two(D d, hn::Vec<D> biased) {
  return hn::BitCast(d, hn::ShiftLeft<23>(hn::BitCast(hn::RebindToSigned<D>(), biased)));
}

// x - n ln 2, with ln 2 in two parts. The first step is exact for |n| < 2^23.
HWY_INLINE Vec remainder_of(Vec x, Vec n) {
  constexpr auto kHigh = static_cast<float>(kLn2);
  constexpr auto kLow = static_cast<float>(kLn2 - kHigh);
  return fused(n, splat(-kLow), fused(n, splat(-kHigh), x));
}

// Taylor's series to r^7: off by less than 2e-8 for |r| <= 0.4.
HWY_INLINE Vec expm1_near_zero(Vec r) {
  Vec q = hn::MulAdd(r, splat(1.0F / 5040), splat(1.0F / 720));
  q = hn::MulAdd(r, q, splat(1.0F / 120));
  q = hn::MulAdd(r, q, splat(1.0F / 24));
  q = hn::MulAdd(r, q, splat(1.0F / 6));
  q = hn::MulAdd(r, q, splat(0.5F));
  return hn::MulAdd(r * r, q, r);
}

// Unlike Max, it keeps a NaN in x on every target.
HWY_INLINE Vec at_least(Vec x, float lowest) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR
  return hn::Max(splat(lowest), x);  // x86 returns the second operand if either is NaN
#else
  return hn::IfThenElse(x < splat(lowest), splat(lowest), x);
#endif
}

HWY_INLINE Vec at_most(Vec x, float highest) {
#if HWY_ARCH_X86 && HWY_TARGET != HWY_SCALAR
  return hn::Min(splat(highest), x);
#else
  return hn::IfThenElse(x > splat(highest), splat(highest), x);
#endif
}

// exp(x) - minus, for x <= 88. The exponential is 0 from x = -88 down.
HWY_INLINE Vec exp_minus(Vec x, float minus) {
  x = at_least(x, -88.0F);
  const Vec biased = hn::MulAdd(x, splat(kLog2E), splat(kRoundingBias));
  const Vec scale = power_of_two(Floats(), biased);
  const Vec r = remainder_of(x, biased - splat(kRoundingBias));
  return hn::MulAdd(scale, expm1_near_zero(r), scale - splat(minus));
}

HWY_INLINE Vec sigmoid(Vec x) { return splat(1) / exp_minus(at_most(hn::Neg(x), 88.0F), -1); }

// Through expm1, so that it keeps its relative accuracy near 0.
HWY_INLINE Vec tanh(Vec x) {
  const Vec e = exp_minus(at_most(x + x, 40.0F), 1);
  return e / (e + splat(2));
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
