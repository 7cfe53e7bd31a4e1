// Rows of 16-bit floats to and from float, a vector at a time, with the results of dtypes.h.
#pragma once

#include "kernels/core/cpu/simd.h"
#include "kernels/core/dtypes.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

using Words = hn::RebindToUnsigned<Floats>;
using HalfWords = hn::Rebind<uint16_t, Floats>;
using Halves = hn::Rebind<hwy::float16_t, Floats>;

// The whole vector from element i on. Highway's float16 has no infinities and NaNs on the scalar
// path.
HWY_INLINE Vec load_widened(AnyRow row, int64_t i) {
  if (HWY_LIKELY(row.dtype == Dtype::kFloat32)) return load(row.as<float>() + i);
  if (kLanes == 1) return splat(row[i]);
  if (row.dtype == Dtype::kFloat16) {
    return hn::PromoteTo(Floats(), hn::LoadU(Halves(), row.as<hwy::float16_t>() + i));
  }
  const auto words = hn::PromoteTo(Words(), hn::LoadU(HalfWords(), row.as<uint16_t>() + i));
  return hn::BitCast(Floats(), hn::ShiftLeft<16>(words));
}

HWY_INLINE void store_narrowed(Vec values, AnyRow row, int64_t i) {
  if (HWY_LIKELY(row.dtype == Dtype::kFloat32)) return store(values, row.as<float>() + i);
  if (kLanes == 1) return row.set(i, hn::GetLane(values));
  if (row.dtype == Dtype::kFloat16) {
    return hn::StoreU(hn::DemoteTo(Halves(), values), Halves(), row.as<hwy::float16_t>() + i);
  }
  // Highway's own demotion truncates in older versions. Rounding could carry a NaN's payload into
  // its exponent and sign, so every NaN first becomes the one without a payload.
  const auto bits = hn::BitCast(Words(), hn::IfThenElse(values == values, values, splat(kNan)));
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
  const auto rounded = hn::ShiftRight<16>(bits + odd + hn::Set(Words(), 0x7fff));
  hn::StoreU(hn::DemoteTo(HalfWords(), hn::BitCast(Ints(), rounded)), HalfWords(),
             row.as<uint16_t>() + i);
}

// Sets fewer elements than a vector has, from i on.
HWY_INLINE void set_first(Vec values, AnyRow row, int64_t i, int64_t count) {
  if (row.dtype == Dtype::kFloat32) return store_first(values, row.as<float>() + i, count);
  float lanes[kLanes];
  store(values, lanes);
  for (int64_t j = 0; j < std::min(kLanes, count); ++j) row.set(i + j, lanes[j]);
}

// The row as floats: the row itself, or a copy in `buffer`.
HWY_INLINE const float* widened(AnyRow row, int64_t count, float* buffer) {
  if (row.dtype == Dtype::kFloat32) return row.as<float>();
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store(load_widened(row, i), buffer + i);
  for (; i < count; ++i) buffer[i] = row[i];
  return buffer;
}

// Sets a row to values(i, count left), which gives the vector from i on.
template <class Values>
HWY_INLINE void set_row(AnyRow row, int64_t count, const Values& values) {
  int64_t i = 0;
  for (; i + kLanes <= count; i += kLanes) store_narrowed(values(i, kLanes), row, i);
  if (i < count) set_first(values(i, count - i), row, i, count - i);
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
