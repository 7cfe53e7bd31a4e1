// The two passes over a node's row of scores: the softmax's sum before the sweeps, and the gradient
// after them. Rows are read where they lie, in any dtype.
#pragma once

#include "kernels/core/cpu/compensated_sum.h"
#include "kernels/core/cpu/convert.h"
#include "kernels/core/cpu/exp.h"
#include "kernels/transducer/cpu/work.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

using transducer::Lattice;

// A row is taken as whole vectors and then its last vector, which may overlap the one before. So
// only a row that is shorter than a vector needs a partial one.
HWY_INLINE Vec last_vector(AnyRow row, int64_t count) {
  if (HWY_LIKELY(count >= kLanes)) return load_widened(row, count - kLanes);
  float lanes[kLanes];
  for (int64_t i = 0; i < kLanes; ++i) lanes[i] = i < count ? row[i] : -kInfinity;
  return load(lanes);
}

// The largest logit, or 0 if all are -inf.
HWY_INLINE float shift_of(AnyRow row, int64_t count) {
  Vec largest = last_vector(row, count);
  for (int64_t d = 0; d + kLanes < count; d += kLanes)
    largest = hn::Max(largest, load_widened(row, d));
  const float highest = max_of_lanes(largest);
  return highest == -kInfinity ? 0 : highest;
}

// The sum of exp(logit - shift). Meanwhile the row that lies `ahead` bytes on arrives from memory.
HWY_INLINE double sum_of(AnyRow row, int64_t count, float shift, int64_t ahead) {
  const int64_t item_bytes = row.dtype == Dtype::kFloat32 ? 4 : 2;
  CompensatedSum<> sum;
  int64_t d = 0;
  for (; d + kLanes < count; d += kLanes) {
    __builtin_prefetch(row.as<char>() + ahead + d * item_bytes);
    sum.add(exp_minus(load_widened(row, d) - splat(shift), 0));
  }
  __builtin_prefetch(row.as<char>() + ahead + d * item_bytes);
  const auto counted = hn::FirstN(Floats(), d == 0 ? 0 : d + kLanes - count);
  sum.add(hn::IfThenZeroElse(counted, exp_minus(last_vector(row, count) - splat(shift), 0)));
  return sum.all_lanes();
}

HWY_INLINE void fill_row(AnyRow row, int64_t count, float value) {
  if (value == 0) {
    std::memset(row.data, 0, count * kDtypes[static_cast<int32_t>(row.dtype)].bytes);
  } else {
    for (int64_t d = 0; d < count; ++d) row.set(d, value);
  }
}

// The gradient by a real node's row, in a lattice that has one. `gradient` may be `row` itself.
HWY_INLINE void write_row(const TransducerParams& p, const Lattice& lattice, int64_t t, int64_t u,
                          AnyRow row, AnyRow gradient) {
  const transducer::Shares shares = lattice.shares(t, u);
  const transducer::Softmax term = lattice.softmax_term(t, u, shares);
  const int64_t count = p.labels;
  if (term.factor == 0) {
    fill_row(gradient, count, 0);
    return lattice.write_edges(t, u, shares, gradient);
  }
  const Vec d_loss = splat(lattice.d_loss());
  const Vec clamp = splat(p.clamp);
  // The joint loss computes its logits anew, and they may come out a little above the shift.
  const auto value_at = [&](Vec logits) NOPS_LAMBDA {
    const Vec softmax = exp_minus(at_most(logits - splat(term.shift), 1), 0) * splat(term.factor);
    return hn::Min(softmax, clamp) * d_loss;
  };
  const Vec last = value_at(last_vector(row, count));
  const char* next_row = row.as<char>() + p.scores.stride_bytes[2];
  const int64_t item_bytes = row.dtype == Dtype::kFloat32 ? 4 : 2;
  for (int64_t d = 0; d + kLanes < count; d += kLanes) {
    __builtin_prefetch(next_row + d * item_bytes);
    store_narrowed(value_at(load_widened(row, d)), gradient, d);
  }
  if (HWY_LIKELY(count >= kLanes)) {
    store_narrowed(last, gradient, count - kLanes);
  } else {
    set_first(last, gradient, 0, count);
  }
  lattice.write_edges(t, u, shares, gradient);
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
