// Highway for the one SIMD path that NOPS_SIMD names, and the few operations that it lacks.
//
// Code between HWY_BEFORE_NAMESPACE() and HWY_AFTER_NAMESPACE() is compiled for the path. Include
// headers before, never between.
#pragma once

#include <hwy/highway.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>

// For lambdas that take, return or use vectors.
#define NOPS_LAMBDA HWY_ATTR __attribute__((always_inline))

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Ints = hn::RebindToSigned<Floats>;
using Vec = hn::Vec<Floats>;
inline constexpr int64_t kLanes = hn::MaxLanes(Floats());
inline constexpr float kInfinity = std::numeric_limits<float>::infinity();
inline constexpr float kNan = std::numeric_limits<float>::quiet_NaN();

HWY_INLINE Vec splat(float value) { return hn::Set(Floats(), value); }
HWY_INLINE Vec load(const float* from) { return hn::LoadU(Floats(), from); }
HWY_INLINE void store(Vec v, float* to) { hn::StoreU(v, Floats(), to); }

// These touch only the first `count` floats. Highway's masked accesses may fault below AVX-512.
HWY_INLINE Vec load_first(const float* from, int64_t count, float others = 0) {
  if (HWY_LIKELY(count >= kLanes)) return load(from);
#if HWY_TARGET == HWY_AVX3
  return Vec{_mm512_mask_loadu_ps(splat(others).raw, hn::FirstN(Floats(), count).raw, from)};
#else
  float lanes[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) lanes[i] = i < count ? from[i] : others;
  return load(lanes);
#endif
}

HWY_INLINE void store_first(Vec v, float* to, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return store(v, to);
#if HWY_TARGET == HWY_AVX3
  hn::BlendedStore(v, hn::FirstN(Floats(), count), Floats(), to);
#else
  float lanes[kLanes];
  store(v, lanes);
  for (int64_t i = 0; i < kLanes; ++i) {
    if (i < count) to[i] = lanes[i];
  }
#endif
}

HWY_INLINE float sum_of_lanes(Vec v) { return hn::GetLane(hn::SumOfLanes(Floats(), v)); }
HWY_INLINE float max_of_lanes(Vec v) { return hn::GetLane(hn::MaxOfLanes(Floats(), v)); }

// a b + c with one rounding. Highway's scalar path rounds twice.
HWY_INLINE Vec fused(Vec a, Vec b, Vec c) {
#if HWY_TARGET == HWY_SCALAR
  return splat(static_cast<float>(double{a.raw} * b.raw + c.raw));
#else
  return hn::MulAdd(a, b, c);
#endif
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
