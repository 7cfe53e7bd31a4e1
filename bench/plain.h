// The methods that one writes first. They use the same threads as the library.
#pragma once

#include <nativeops/nativeops.hpp>

namespace bench {

using nativeops::Floats;
using nativeops::Ints;

// One layer in one direction, with gates in the order g, i, f, o.
struct LstmArrays {
  Floats x, w_in, b, w, y;
  Ints lengths;
  Floats d_y, d_x, d_w_in, d_b, d_w;
};

// Large products for the projection and the weight gradients; in between, an sgemm per frame on the
// padded batch, and scalar gates.
class PlainLstm {
 public:
  explicit PlainLstm(LstmArrays& arrays);
  void forward();
  void backward();

 private:
  LstmArrays& a_;
  int64_t frames_, sequences_, inputs_, cells_;
  Floats gates_, c_, d_h_, d_c_;
};

// Scalar forward-backward over an edge list, on float32 logarithms. Takes logits (T, B, D), and
// gives the full-sum loss and its gradient. The edges must be grouped by sequence.
void plain_full_sum(const nativeops::Automata& automata, const Floats& logits, Floats& loss,
                    Floats& d_logits);

}  // namespace bench
