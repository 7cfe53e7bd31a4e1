// Looks up a vector of slots in a frame's table, which is padded to kPad.
//
// Gather instructions would take much of a sweep's time. AVX-512 holds a small table in registers
// instead, and AVX2 fetches each mantissa with its exponent in one plain load.
#pragma once

#include "kernels/fsa/cpu/wide.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

#if HWY_TARGET == HWY_AVX2

class SlotTable {
 public:
  // Overwrites worker.slot_pairs.
  HWY_INLINE SlotTable(WideArray table, int64_t slots, const FsaWorker& worker)
      : pairs_(worker.slot_pairs) {
    for (int64_t i = 0; i < slots; i += kLanes) {
      const Wide<> entries = wide_load(Floats(), table, i);
      hn::StoreInterleaved2(entries.m, entries.e, Floats(), worker.slot_pairs + 2 * i);
    }
  }

  HWY_INLINE Wide<> operator[](const int32_t* slots) const {
    const __m256 even = _mm256_set_m128(two_pairs(slots + 4), two_pairs(slots));
    const __m256 odd = _mm256_set_m128(two_pairs(slots + 6), two_pairs(slots + 2));
    return {Vec{_mm256_shuffle_ps(even, odd, _MM_SHUFFLE(2, 0, 2, 0))},
            Vec{_mm256_shuffle_ps(even, odd, _MM_SHUFFLE(3, 1, 3, 1))}};
  }

 private:
  HWY_INLINE __m128 two_pairs(const int32_t* slots) const {
    const auto pair = [&](int64_t slot) { return pairs_ + 2 * slot; };
    return _mm_loadh_pi(_mm_castsi128_ps(_mm_loadu_si64(pair(slots[0]))),
                        reinterpret_cast<const __m64*>(pair(slots[1])));
  }

  const float* pairs_;
};

#else

class SlotTable {
 public:
  HWY_INLINE SlotTable(WideArray table, int64_t slots, const FsaWorker& /*worker*/)
      : table_(table), slots_(slots) {}

  HWY_INLINE Wide<> operator[](const int32_t* slots) const {
    const auto indices = hn::LoadU(Ints(), slots);
    return {look_up(table_.m, indices), look_up(table_.e, indices)};
  }

 private:
  HWY_INLINE Vec look_up(const float* values, hn::Vec<Ints> indices) const {
#if HWY_TARGET == HWY_AVX3
    const auto among_32 = [&](int64_t first) NOPS_LAMBDA {
      const int64_t second = first + 16 < slots_ ? first + 16 : first;
      return Vec{
          _mm512_permutex2var_ps(load(values + first).raw, indices.raw, load(values + second).raw)};
    };
    if (slots_ <= 32) return among_32(0);
    if (slots_ <= 256) {
      Vec found = among_32(0);
      for (int32_t first = 32; first < slots_; first += 32) {
        const auto beyond = hn::RebindMask(Floats(), indices > hn::Set(Ints(), first - 1));
        found = hn::IfThenElse(beyond, among_32(first), found);
      }
      return found;
    }
#endif
    return hn::GatherIndex(Floats(), values, indices);
  }

  WideArray table_;
  [[maybe_unused]] int64_t slots_;
};

#endif

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
