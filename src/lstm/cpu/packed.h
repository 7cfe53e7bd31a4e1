// The buffer that nops_lstm_pack writes. It is a storage format: a header, the bias, and then w,
// w_in and w_proj as in kernels/core/cpu/packed_matrix.h, each from a multiple of 64 bytes on.
#pragma once

#include "kernels/lstm/cpu/work.h"

namespace nops::cpu {

// Plain weights. An absent matrix has no rows and no columns.
template <class Float>
struct LstmWeights {
  BlockMatrix<Float> w, w_in, w_proj;
  Vector<Float> b;
};

struct PackedWeights {
  PackedMatrix w, w_in, w_proj;
  Vector<float> b;
};

int64_t packed_bytes(const LstmWeights<const float>& weights, Precision precision);
void pack(const LstmWeights<const float>& weights, Precision precision, Buffer packed);
// Fills those of the weights that are present.
void unpack(Buffer packed, const LstmWeights<float>& weights);

// What params.packed holds. Refuses a buffer that was packed for another call.
PackedWeights packed_weights(const LstmParams& params);

}  // namespace nops::cpu
