// The LSTM's cell, for a vector of cells. `a` holds the gates before their activations.
//
//   forward    g = tanh(a_g)    i, f, o = sigmoid(a_i, a_f, a_o)
//              c = f c_previous + i g                  h = o tanh(c)
//   backward   dc += dh o (1 - tanh(c)^2)              dc_previous = dc f
//              da_g = dc i (1 - g^2)                   da_i = dc g i (1 - i)
//              da_f = dc c_previous f (1 - f)          da_o = dh tanh(c) o (1 - o)
//
// With a projection, h here is what w_proj multiplies.
#pragma once

#include "kernels/core/cpu/exp.h"

HWY_BEFORE_NAMESPACE();
namespace nops::cpu::NOPS_SIMD {

struct Gates {
  Vec g, i, f, o;
};

HWY_INLINE Gates load_gates(const float* from, int64_t gap = kLanes, int64_t count = kLanes) {
  return {load_first(from, count), load_first(from + gap, count), load_first(from + 2 * gap, count),
          load_first(from + 3 * gap, count)};
}

HWY_INLINE void store_gates(const Gates& gates, float* to, int64_t gap = kLanes,
                            int64_t count = kLanes) {
  store_first(gates.g, to, count);
  store_first(gates.i, to + gap, count);
  store_first(gates.f, to + 2 * gap, count);
  store_first(gates.o, to + 3 * gap, count);
}

HWY_INLINE Gates add_gates(const Gates& a, const Gates& b) {
  return {a.g + b.g, a.i + b.i, a.f + b.f, a.o + b.o};
}

HWY_INLINE Gates activate(const Gates& a) {
  return {tanh(a.g), sigmoid(a.i), sigmoid(a.f), sigmoid(a.o)};
}

HWY_INLINE Vec next_cell_state(const Gates& gates, Vec c) {
  return hn::MulAdd(gates.f, c, gates.i * gates.g);
}

struct CellGradient {
  Gates da;
  Vec dc_previous;
  Vec output;  // o tanh(c), again
};

// `dc` is what the next frame carries back.
HWY_INLINE CellGradient cell_gradient(const Gates& gates, Vec c_previous, Vec dh, Vec dc) {
  const Vec one = splat(1);
  const Vec tanh_c = tanh(next_cell_state(gates, c_previous));
  const Vec dh_o = dh * gates.o;
  dc = hn::MulAdd(dh_o, hn::NegMulAdd(tanh_c, tanh_c, one), dc);
  const Vec dc_i = dc * gates.i;
  const Vec dc_f = dc * gates.f;
  return {{dc_i * hn::NegMulAdd(gates.g, gates.g, one), dc_i * gates.g * (one - gates.i),
           dc_f * c_previous * (one - gates.f), dh_o * tanh_c * (one - gates.o)},
          dc_f,
          gates.o * tanh_c};
}

}  // namespace nops::cpu::NOPS_SIMD
HWY_AFTER_NAMESPACE();
