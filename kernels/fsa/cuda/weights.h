// Arithmetic on the weights of paths. A Wide has a float's precision and an exponent of its own, so
// that sums over paths need no logarithm and no state underflows next to another.
#pragma once

#include <cmath>

#include "kernels/core/cuda/block.h"
#include "kernels/fsa/cuda/workspace.h"

namespace nops::cuda {

// Mantissas are always near 1, so the exponent alone marks a weight as impossible. 2^31 frames of
// the largest cost stay above kDeadBelow, and as many of kDeadExponent stay finite. Exponents add
// exactly up to 2^24, and are rounded beyond.
inline constexpr float kDeadExponent = -1e25F;
inline constexpr float kDeadBelow = -1e20F;
inline constexpr double kLn2 = 0.693147180559945309;

// 2^exponent for exponent <= 127, and 0 from -127 down.
__device__ __forceinline__ float power_of_two(float exponent) {
  // The addition leaves the biased exponent in the low bits.
  return __uint_as_float(__float_as_uint(fmaxf(exponent, -127.0F) + (0x1.8p23F + 127)) << 23);
}

__device__ __forceinline__ Wide times(Wide a, Wide b) {
  return {a.mantissa * b.mantissa, a.exponent + b.exponent};
}
__device__ __forceinline__ double times(double a, double b) { return a + b; }

__device__ __forceinline__ bool is_dead(Wide a) { return a.exponent < kDeadBelow; }

// For a weight that should be at most 1. Inputs beyond the range cannot make it infinite.
__device__ __forceinline__ float probability_of(Wide a) {
  return a.mantissa * power_of_two(fminf(a.exponent, 8.0F));
}

__device__ __forceinline__ double cost_of(Wide a) {
  return is_dead(a) ? INFINITY : -(a.exponent * kLn2 + logf(a.mantissa));
}
__device__ __forceinline__ double cost_of(double a) { return a; }

template <class Weight>
__device__ __forceinline__ Weight impossible() {
  if constexpr (kIsViterbi<Weight>) {
    return INFINITY;
  } else {
    return {1.0F, kDeadExponent};
  }
}

template <class Weight>
__device__ __forceinline__ Weight certain() {
  if constexpr (kIsViterbi<Weight>) {
    return 0.0;
  } else {
    return {1.0F, 0.0F};
  }
}

// NaN, or as good as -inf: the sequence's status becomes kNotFinite.
__device__ __forceinline__ bool is_bad_cost(double cost) { return !(cost >= -kLargestCost); }

// A bad cost gives an impossible weight. The range is reduced in double, since the difference of
// two large logits does not fit a float. Taylor's series to r^7 is within 6e-9 for |r| < ln(2) / 2.
template <class Weight>
__device__ __forceinline__ Weight weight_of(double cost) {
  if (!(fabs(cost) <= kLargestCost)) return impossible<Weight>();
  if constexpr (kIsViterbi<Weight>) {
    return cost;
  } else {
    const double exponent = rint(cost * (-1 / kLn2));
    const auto r = static_cast<float>(-cost - exponent * kLn2);
    float tail = fmaf(r, 1.0F / 5040, 1.0F / 720);
    tail = fmaf(r, tail, 1.0F / 120);
    tail = fmaf(r, tail, 1.0F / 24);
    tail = fmaf(r, tail, 1.0F / 6);
    tail = fmaf(r, tail, 1.0F / 2);
    return {1.0F + fmaf(r * r, tail, r), static_cast<float>(exponent)};
  }
}

// A frame's score for a label, signed so that larger is likelier. Label -1 is never read.
__device__ __forceinline__ float log_score(ScoreKind kind, AnyRow scores, int32_t label) {
  if (label < 0) return -INFINITY;
  return kind == ScoreKind::kCost ? -scores[label] : scores[label];
}

// What logits are taken relative to, from the largest one that the automaton uses.
__device__ __forceinline__ float shift_for(float largest) {
  return largest == -INFINITY ? 0.0F : largest;
}

__device__ __forceinline__ double shifted_cost(float log_score, float shift) {
  return static_cast<double>(shift) - static_cast<double>(log_score);
}

__device__ __forceinline__ float scaled_softmax(Softmax softmax, float logit) {
  return softmax.factor == 0 ? 0.0F : softmax.factor * expf(logit - softmax.largest);
}

// The same shift, found by a whole block.
__device__ __forceinline__ float shift_of_frame(AnyRow logits, const int32_t* labels, int slots,
                                                char* cells) {
  float largest = -INFINITY;
  for (int slot = thread_index(); slot < slots; slot += thread_count()) {
    largest = fmaxf(largest, log_score(ScoreKind::kLogits, logits, labels[slot]));
  }
  return shift_for(block_reduce(largest, Larger{}, cells));
}

// Sum<Weight> combines alternatives. Each comes with a position, by which Viterbi breaks ties.
template <class Weight>
struct Sum;

// Rounded once, in weight(), however many terms it has. A plain float sum would drop each of a
// peaked frame's many small terms, and so err the same way on every frame.
template <>
struct Sum<Wide> {
  float high;
  float low;  // what rounding has taken from `high`
  float exponent;

  static __device__ __forceinline__ Sum of(Wide term, int /*position*/) {
    return {term.mantissa, 0.0F, term.exponent};
  }

  template <int kCount>
  static __device__ __forceinline__ Sum of(const Wide (&terms)[kCount], int /*first*/,
                                           int /*step*/) {
    float top = terms[0].exponent;
    for (const Wide& term : terms) top = fmaxf(top, term.exponent);
    Sum sum{terms[0].mantissa * power_of_two(terms[0].exponent - top), 0.0F, top};
    for (int k = 1; k < kCount; ++k)
      sum.add(terms[k].mantissa * power_of_two(terms[k].exponent - top));
    return sum;
  }

  // Dekker's Fast2Sum.
  __device__ __forceinline__ void add(float term) {
    const float next = high + term;
    low += fminf(high, term) - (next - fmaxf(high, term));
    high = next;
  }

  __device__ __forceinline__ void add(const Sum& other) {
    const float top = fmaxf(exponent, other.exponent);
    const float own_scale = power_of_two(exponent - top);
    const float other_scale = power_of_two(other.exponent - top);
    *this = {high * own_scale, low * own_scale + other.low * other_scale, top};
    add(other.high * other_scale);
    // Carrying keeps `low` small, and with it its own rounding.
    const float carried = high + low;
    low -= carried - high;
    high = carried;
  }

  [[nodiscard]] __device__ __forceinline__ Sum of_lane_above(int offset) const {
    return {__shfl_down_sync(kAllLanes, high, offset), __shfl_down_sync(kAllLanes, low, offset),
            __shfl_down_sync(kAllLanes, exponent, offset)};
  }

  // With the mantissa in [1, 2).
  [[nodiscard]] __device__ __forceinline__ Wide weight() const {
    const int32_t bits = __float_as_int(high + low);
    return {__int_as_float((bits & 0x007fffff) | 0x3f800000),
            exponent + static_cast<float>((bits >> 23) - 127)};
  }
};

template <>
struct Sum<double> {
  double cost;
  int32_t position;

  static __device__ __forceinline__ Sum of(double term, int position) { return {term, position}; }

  template <int kCount>
  static __device__ __forceinline__ Sum of(const double (&terms)[kCount], int first, int step) {
    Sum best{terms[0], 0};
    for (int k = 1; k < kCount; ++k) {
      if (terms[k] < best.cost) best = {terms[k], k};
    }
    return {best.cost, first + best.position * step};
  }

  __device__ __forceinline__ void add(const Sum& other) {
    if (other.cost < cost || (other.cost == cost && other.position < position)) *this = other;
  }

  [[nodiscard]] __device__ __forceinline__ Sum of_lane_above(int offset) const {
    return {__shfl_down_sync(kAllLanes, cost, offset),
            __shfl_down_sync(kAllLanes, position, offset)};
  }

  [[nodiscard]] __device__ __forceinline__ double weight() const { return cost; }
};

// Gives the first of each `width` neighbouring lanes the sum of them all. Widths are powers of two
// up to `widest`, which is the same in the whole warp.
template <class Weight>
__device__ __forceinline__ void add_neighbours(Sum<Weight>& sum, int width, int widest) {
  for (int offset = 1; offset < widest; offset *= 2) {
    const Sum<Weight> above = sum.of_lane_above(offset);
    if (offset < width) sum.add(above);
  }
}

}  // namespace nops::cuda
