// The quick way to the sums over a sparse automaton's edges:
//
//   sum[row] = the sum over the row's edges e of weights[e] values[index[e]]
//
// Both factors are turned into plain doubles, relative to the largest of their kind, so that an
// edge costs one multiply-add and rounding does not grow with the row. Zero stays zero, and any
// other factor too small for that is raised to a floor. A sum small enough to feel the floor is *in
// doubt*, and the caller takes it again with exponents. That happens about 600 nats behind the best
// state.
//
// Each of D's lanes is one sequence, with its own scale. No lane's bits depend on another's.
#pragma once

#include "kernels/fsa/cpu/wide.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

// Powers of two. No product overflows or underflows, and 2^30 floored terms together stay below
// 2^-32 of a sum that is not in doubt.
inline constexpr float kPlainTop = 480;
inline constexpr float kPlainFloor = -500;
inline constexpr float kDoubtBelow = 45;

// The largest of `count` entries' exponents, in each lane.
template <class D>
HWY_INLINE hn::Vec<D> top_exponent(D d, const float* exponents, int64_t count) {
  constexpr int64_t kStride = hn::MaxLanes(d);
  if constexpr (kStride == 1) {
    Vec top = splat(kDead);
    for (int64_t i = 0; i < count; i += kLanes) {
      top = hn::Max(top, load_first(exponents + i, count - i, kDead));
    }
    return hn::Set(d, max_of_lanes(top));
  } else {
    hn::Vec<D> top = hn::Set(d, kDead);
    for (int64_t i = 0; i < count; ++i) top = hn::Max(top, hn::LoadU(d, exponents + i * kStride));
    return top;
  }
}

// A vector of floats takes one or two vectors of doubles, its *parts*.
template <class D>
struct Doubles {
  using Tag = hn::CappedTag<double, hn::MaxLanes(D())>;
  using Narrow = hn::Rebind<float, Tag>;
  using V = hn::Vec<Tag>;
  static constexpr int64_t kWidth = hn::MaxLanes(Tag());
  static constexpr int64_t kParts = hn::MaxLanes(D()) / kWidth;

  static HWY_INLINE V part(hn::Vec<D> floats, [[maybe_unused]] int64_t k) {
#if HWY_TARGET != HWY_SCALAR
    if constexpr (kParts == 2) {
      return hn::PromoteTo(
          Tag(), k == 0 ? hn::LowerHalf(Narrow(), floats) : hn::UpperHalf(Narrow(), floats));
    } else
#endif
    {
      return hn::PromoteTo(Tag(), floats);
    }
  }

  // From the vectors of doubles part_of(k).
  template <class PartOf>
  static HWY_INLINE hn::Vec<D> joined(const PartOf& part_of) {
#if HWY_TARGET != HWY_SCALAR
    if constexpr (kParts == 2) {
      return hn::Combine(D(), hn::DemoteTo(Narrow(), part_of(1)),
                         hn::DemoteTo(Narrow(), part_of(0)));
    } else
#endif
    {
      return hn::DemoteTo(Narrow(), part_of(0));
    }
  }
};

// Stores x 2^(kPlainTop - top), where `top` is at least x's exponent.
template <class D>
HWY_INLINE void store_plain(const Wide<D>& x, hn::Vec<D> top, double* to) {
  using Parts = Doubles<D>;
  const D d;
  const typename Parts::Tag dd;
  const hn::RebindToUnsigned<decltype(dd)> bits;
  const auto m = hn::IfThenZeroElse(x.e < hn::Set(d, kDeadBelow), x.m);
  const auto e = hn::Max(x.e - top, hn::Set(d, kPlainFloor - kPlainTop));
  for (int64_t k = 0; k < Parts::kParts; ++k) {
    // The addition leaves the biased exponent in the low bits.
    const auto biased = Parts::part(e, k) + hn::Set(dd, 0x1p52 + 1023 + kPlainTop);
    const auto power = hn::BitCast(dd, hn::ShiftLeft<52>(hn::BitCast(bits, biased)));
    hn::StoreU(Parts::part(m, k) * power, dd, to + k * Parts::kWidth);
  }
}

struct PlainWeights {
  const double* values = nullptr;
  float top = 0;
};

// `weights` and `to` are padded to a whole number of vectors.
inline PlainWeights plain_weights(WideArray weights, int64_t count, double* to) {
  const float top = hn::GetLane(top_exponent(OneFloat(), weights.e, count));
  for (int64_t e = 0; e < count; e += kLanes)
    store_plain(wide_load(Floats(), weights, e), splat(top), to + e);
  return {to, top};
}

template <class D>
class RowSums {
  using Parts = Doubles<D>;
  using V = typename Parts::V;
  static constexpr int64_t kSequences = hn::MaxLanes(D());

 public:
  // `values` are from store_plain with `top`.
  HWY_INLINE RowSums(PlainWeights weights, const int32_t* index, const double* values,
                     hn::Vec<D> top)
      : weights_(weights.values),
        index_(index),
        values_(values),
        exponent_(top + hn::Set(D(), weights.top - 2 * kPlainTop)) {}

  // One row's sum, normalised. exact() gives the same with exponents, for lanes in doubt.
  template <class Exact>
  HWY_INLINE Wide<D> operator()(Range edges, const Exact& exact) const {
    const D d;
    const typename Parts::Tag dd;
    const hn::RebindToUnsigned<decltype(dd)> du;
    V sums[Parts::kParts];
    add_up(edges, sums);
    const auto m = Parts::joined([&](int64_t k) NOPS_LAMBDA {
      return hn::Or(hn::AndNot(hn::Set(dd, INFINITY), sums[k]), hn::Set(dd, 1.0));
    });
    const auto e = Parts::joined([&](int64_t k) NOPS_LAMBDA {
      const auto biased = hn::BitCast(dd, hn::ShiftRight<52>(hn::BitCast(du, sums[k])));
      return hn::Or(biased, hn::Set(dd, 0x1p52)) - hn::Set(dd, 0x1p52 + 1023);
    });
    const auto is_zero = e == hn::Set(d, -1023.0F);
    const Wide<D> sum = {m, hn::IfThenElse(is_zero, hn::Set(d, kDead), e + exponent_)};
    const auto in_doubt = hn::AndNot(is_zero, e < hn::Set(d, kDoubtBelow));
    if (HWY_LIKELY(hn::AllFalse(d, in_doubt))) return sum;
    return select(in_doubt, normalised(exact()), sum);
  }

 private:
  // Two sums, of alternate edges, hide the latency of the multiply-adds.
  HWY_INLINE void add_up(Range edges, V* sums) const {
    const typename Parts::Tag dd;
    V others[Parts::kParts];
    for (int64_t k = 0; k < Parts::kParts; ++k) sums[k] = others[k] = hn::Zero(dd);
    if constexpr (kSequences == 1 && kLanes >= 8) sums[0] = hn::Set(dd, add_up_run(edges));
    const auto add = [&](int64_t e, V* to) NOPS_LAMBDA {
      const double* value = values_ + index_[e] * kSequences;
      for (int64_t k = 0; k < Parts::kParts; ++k) {
        to[k] =
            hn::MulAdd(hn::Set(dd, weights_[e]), hn::LoadU(dd, value + k * Parts::kWidth), to[k]);
      }
    };
    int64_t e = edges.begin;
    for (; e + 1 < edges.end; e += 2) {
      add(e, sums);
      add(e + 1, others);
    }
    if (e < edges.end) add(e, sums);
    for (int64_t k = 0; k < Parts::kParts; ++k) sums[k] += others[k];
  }

  // One sequence's vectors run along the edges, for as long as these lead to consecutive values.
  // Returns their sum, and drops them from `edges`.
  HWY_INLINE double add_up_run(Range& edges) const {
    const hn::ScalableTag<double> dd;
    const hn::Rebind<int32_t, decltype(dd)> di;
    constexpr int64_t kWidth = hn::MaxLanes(dd);
    const auto is_run = [&]() NOPS_LAMBDA {
      const int32_t* index = index_ + edges.begin;
      return edges.size() >= kWidth &&
             hn::AllTrue(di, hn::LoadU(di, index) == hn::Set(di, *index) + hn::Iota(di, 0));
    };
    if (!is_run()) return 0;
    auto sum = hn::Zero(dd);
    do {
      sum = hn::MulAdd(hn::LoadU(dd, weights_ + edges.begin),
                       hn::LoadU(dd, values_ + index_[edges.begin]), sum);
      edges.begin += kWidth;
    } while (is_run());
    return hn::GetLane(hn::SumOfLanes(dd, sum));
  }

  const double* weights_;
  const int32_t* index_;
  const double* values_;
  hn::Vec<D> exponent_;
};

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
