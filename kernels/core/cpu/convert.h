// Rows of 16-bit floats to and from float, a vector at a time, with the results of dtypes.h.
#pragma once

#include "kernels/core/cpu/simd.h"
#include "kernels/core/dtypes.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

using Words = hn::RebindToUnsigned<Floats>;
using HalfWords = hn::Rebind<uint16_t, Floats>;
using Halves = hn::Rebind<hwy::float16_t, Floats>;

// Highway's float16 has no infinities and NaNs on the scalar path.
inline int64_t in_whole_vectors(int64_t count) { return kLanes == 1 ? 0 : count / kLanes * kLanes; }

// The row as floats: the row itself, or a copy in `buffer`.
HWY_INLINE const float* widened(AnyRow row, int64_t count, float* buffer) {
  if (row.dtype == Dtype::kFloat32) return row.as<float>();
  const int64_t whole = in_whole_vectors(count);
  for (int64_t i = 0; i < whole && row.dtype == Dtype::kFloat16; i += kLanes) {
    store(hn::PromoteTo(Floats(), hn::LoadU(Halves(), row.as<hwy::float16_t>() + i)), buffer + i);
  }
  for (int64_t i = 0; i < whole && row.dtype == Dtype::kBfloat16; i += kLanes) {
    const auto words = hn::PromoteTo(Words(), hn::LoadU(HalfWords(), row.as<uint16_t>() + i));
    store(hn::BitCast(Floats(), hn::ShiftLeft<16>(words)), buffer + i);
  }
  for (int64_t i = whole; i < count; ++i) buffer[i] = row[i];
  return buffer;
}

// Sets a row to values(i, count left), which gives the vector from i on.
template <class Values>
HWY_INLINE void set_row(AnyRow row, int64_t count, const Values& values) {
  if (row.dtype == Dtype::kFloat32) {
    for (int64_t i = 0; i < count; i += kLanes) {
      store_first(values(i, count - i), row.as<float>() + i, count - i);
    }
    return;
  }
  const int64_t whole = in_whole_vectors(count);
  for (int64_t i = 0; i < whole && row.dtype == Dtype::kFloat16; i += kLanes) {
    hn::StoreU(hn::DemoteTo(Halves(), values(i, kLanes)), Halves(), row.as<hwy::float16_t>() + i);
  }
  // Highway's own demotion truncates in older versions. A NaN that came from a bfloat16 or from
  // arithmetic has no low bits to carry, and so stays one.
  for (int64_t i = 0; i < whole && row.dtype == Dtype::kBfloat16; i += kLanes) {
    const auto bits = hn::BitCast(Words(), values(i, kLanes));
    const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(Words(), 1));
    const auto rounded = hn::ShiftRight<16>(bits + odd + hn::Set(Words(), 0x7fff));
    hn::StoreU(hn::DemoteTo(HalfWords(), hn::BitCast(Ints(), rounded)), HalfWords(),
               row.as<uint16_t>() + i);
  }
  for (int64_t i = whole; i < count; i += kLanes) {
    float lanes[kLanes];
    store(values(i, count - i), lanes);
    for (int64_t j = 0; j < std::min(kLanes, count - i); ++j) row.set(i + j, lanes[j]);
  }
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
