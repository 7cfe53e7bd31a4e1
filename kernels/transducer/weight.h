// Probabilities that neither underflow nor overflow: m 2^e, for a double m near 1 and an integer e.
// Their sums and products need no exp or log, and add no error that a float could show.
#pragma once

#include <cmath>

#include "kernels/core/dtypes.h"
#include "kernels/core/scores.h"

namespace nops::transducer {

// Zero is any exponent far below the real ones, which 2^32 edges of the largest cost keep above
// -2^55. Four of these can be added without overflow. No mantissa is ever 0.
inline constexpr int64_t kDead = -(int64_t{1} << 60);
inline constexpr double kLn2 = 0.6931471805599453;

// 2^e for e <= 1023, and 0 where that underflows.
NOPS_HOST_DEVICE inline double power_of_two(int64_t e) {
  return same_bits<double>((e < -1023 ? 0 : e + 1023) << 52);
}

struct Weight {
  double m = 1;
  int64_t e = kDead;

  [[nodiscard]] NOPS_HOST_DEVICE bool is_dead() const { return e < kDead / 2; }
  // For a weight that is not far above 1.
  [[nodiscard]] NOPS_HOST_DEVICE double value() const { return m * power_of_two(e); }
  [[nodiscard]] NOPS_HOST_DEVICE double cost() const {
    return is_dead() ? INFINITY : 0 - (log(m) + kLn2 * static_cast<double>(e));
  }
  NOPS_HOST_DEVICE Weight operator*(Weight other) const { return {m * other.m, e + other.e}; }
};

// factor exp(x), within 3e-10 for |x| <= 1e6. Zero unless |x| <= kLargestCost.
NOPS_HOST_DEVICE inline Weight weight_of(double x, double factor = 1) {
  if (!(fabs(x) <= kLargestCost)) return {};
  // Adding it rounds to an integer, and leaves that in the low bits.
  constexpr double kRounder = 0x1.8p52;
  const double biased = x * (1 / kLn2) + kRounder;
  const double r = x - (biased - kRounder) * kLn2;
  // Taylor's series to r^8, in pairs of terms so that few steps wait for each other.
  const double r2 = r * r;
  const double low = (1 + r) + r2 * (0.5 + r * (1.0 / 6));
  const double high = (1.0 / 24 + r * (1.0 / 120)) + r2 * (1.0 / 720 + r * (1.0 / 5040));
  const double r4 = r2 * r2;
  return {(low + r4 * (high + r4 * (1.0 / 40320))) * factor,
          same_bits<int64_t>(biased) - same_bits<int64_t>(kRounder)};
}

// The sum, or the largest, of the weights with which terms(use) calls `use`. It runs twice: first
// for the exponent.
template <class Terms>
NOPS_HOST_DEVICE inline Weight combine(Semiring semiring, const Terms& terms) {
  int64_t top = kDead;
  terms([&](Weight term) { top = term.e > top ? term.e : top; });
  double total = 0;
  terms([&](Weight term) {
    const double scaled = term.m * power_of_two(term.e - top);
    total = semiring == Semiring::kSum ? total + scaled : (scaled > total ? scaled : total);
  });
  // The mantissa goes back into [1, 2).
  const auto bits = same_bits<int64_t>(total);
  return {same_bits<double>((bits & ((int64_t{1} << 52) - 1)) | int64_t{1023} << 52),
          top + (bits >> 52) - 1023};
}

}  // namespace nops::transducer
