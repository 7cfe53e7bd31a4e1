// The element types, and their conversion to and from float. This is the one place that tells them
// apart; the CPU's vector forms are in cpu/convert.h.
#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/core/views.h"

namespace nops {

// The values of NOPS_ABSENT, NOPS_FLOAT32 and so on.
enum class Dtype : int32_t { kAbsent, kFloat32, kInt32, kUint8, kFloat16, kBfloat16 };

struct DtypeInfo {
  const char* name;
  int32_t bytes;
  bool is_float;
};
inline constexpr DtypeInfo kDtypes[] = {{"absent", 0, false}, {"float32", 4, true},
                                        {"int32", 4, false},  {"uint8", 1, false},
                                        {"float16", 2, true}, {"bfloat16", 2, true}};
inline constexpr int32_t kDtypeCount = sizeof(kDtypes) / sizeof(kDtypes[0]);

template <class To, class From>
NOPS_HOST_DEVICE To same_bits(From from) {
  To to;
  memcpy(&to, &from, sizeof(to));
  return to;
}

// Narrowing rounds to the nearest, and ties to even. None of these needs denormal floats.

NOPS_HOST_DEVICE inline float from_bfloat16(uint16_t bits) {
  return same_bits<float>(uint32_t{bits} << 16);
}

NOPS_HOST_DEVICE inline uint16_t to_bfloat16(float value) {
  const auto bits = same_bits<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return 0x7fc0;
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

// float16 has 5 bits of exponent, whose bias is 112 below a float's, and 10 of mantissa.
NOPS_HOST_DEVICE inline float from_float16(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7fffU;
  const uint32_t rebiased = (magnitude << 13) + ((magnitude >= 0x7c00 ? 224 : 112) << 23);
  const float value =
      magnitude < 0x400 ? static_cast<float>(magnitude) * 0x1p-24F : same_bits<float>(rebiased);
  return (bits & 0x8000) != 0 ? -value : value;
}

NOPS_HOST_DEVICE inline uint16_t to_float16(float value) {
  const uint32_t sign = same_bits<uint32_t>(value) >> 16 & 0x8000;
  const uint32_t bits = same_bits<uint32_t>(value) & 0x7fffffff;
  uint32_t magnitude = (bits - (112 << 23) + 0xfff + (bits >> 13 & 1)) >> 13;
  // A denormal result counts units of 2^-24, which is the last bit of a float near 0.5.
  if (bits < 113 << 23)
    magnitude = same_bits<uint32_t>(same_bits<float>(bits) + 0.5F) - (126 << 23);
  if (bits >= 143 << 23) magnitude = bits > 0x7f800000 ? 0x7e00 : 0x7c00;
  return static_cast<uint16_t>(sign | magnitude);
}

// Dense elements of any dtype, seen as floats.
struct AnyRow {
  void* data = nullptr;
  Dtype dtype = Dtype::kFloat32;

  template <class T>
  [[nodiscard]] NOPS_HOST_DEVICE T* as() const {
    return static_cast<T*>(data);
  }

  NOPS_HOST_DEVICE float operator[](int64_t i) const {
    if (dtype == Dtype::kFloat32) return as<float>()[i];
    if (dtype == Dtype::kBfloat16) return from_bfloat16(as<uint16_t>()[i]);
    if (dtype == Dtype::kFloat16) return from_float16(as<uint16_t>()[i]);
    return static_cast<float>(dtype == Dtype::kInt32 ? as<int32_t>()[i] : as<uint8_t>()[i]);
  }

  // For the floating-point dtypes.
  NOPS_HOST_DEVICE void set(int64_t i, float value) const {
    if (dtype == Dtype::kFloat32) {
      as<float>()[i] = value;
    } else {
      as<uint16_t>()[i] = dtype == Dtype::kFloat16 ? to_float16(value) : to_bfloat16(value);
    }
  }
};

// (T, B, width) of any dtype, with dense rows; or a mask, (T, B).
struct AnyFrames {
  char* data = nullptr;
  int64_t frame_stride_bytes = 0;
  int64_t sequence_stride_bytes = 0;
  Dtype dtype = Dtype::kFloat32;
  bool present = false;

  [[nodiscard]] NOPS_HOST_DEVICE AnyRow row(int64_t t, int64_t b) const {
    return {data + t * frame_stride_bytes + b * sequence_stride_bytes, dtype};
  }
  NOPS_HOST_DEVICE float operator()(int64_t t, int64_t b) const { return row(t, b)[0]; }
  [[nodiscard]] int64_t item_bytes() const { return kDtypes[static_cast<int32_t>(dtype)].bytes; }
  [[nodiscard]] NOPS_HOST_DEVICE bool is_narrow() const {
    return present && dtype != Dtype::kFloat32;
  }
};

}  // namespace nops
