// The inputs of an LSTM, its float64 reference, and its calls.
#pragma once

#include "tests/support/call.h"

namespace nops::test {

inline constexpr int32_t kVariants[] = {NOPS_LSTM2, NOPS_LSTM_GENERIC, NOPS_LSTM_LOWMEM};

struct LstmCase {
  int32_t variant = NOPS_LSTM2;
  int32_t gate_order = NOPS_GATES_GIFO;
  int64_t start = 0;
  int64_t step = 1;
  Array z, x, w_in, b, w, w_proj, y0, c0, mask, lengths, d_y, d_y_final, d_c_final;

  [[nodiscard]] bool has_x() const { return x.present(); }
  Array& input() { return has_x() ? x : z; }
  [[nodiscard]] const Array& input() const { return has_x() ? x : z; }
  [[nodiscard]] const char* input_gradient() const { return has_x() ? "d_x" : "d_z"; }
  [[nodiscard]] int64_t frames() const { return input().shape[0]; }
  [[nodiscard]] int64_t sequences() const { return input().shape[1]; }
  [[nodiscard]] int64_t cells() const { return w.shape[1] / 4; }
  [[nodiscard]] int64_t output_width() const { return w.shape[0]; }

  // The frames that change a sequence's state, in the order of their visits.
  [[nodiscard]] std::vector<int64_t> live_frames(int64_t sequence) const;
  // Sets every other frame of a (T, B, n) array to `value`.
  void fill_skipped(Array& array, double value) const;
  // One sequence as a batch of its own, and some frames of all of them.
  [[nodiscard]] LstmCase only(int64_t b) const;
  [[nodiscard]] LstmCase part(int64_t first_frame, int64_t count) const;
  [[nodiscard]] std::string describe() const;
};

struct LstmShape {
  int64_t frames;
  int64_t sequences;
  int64_t cells;
  int64_t input_width = 0;  // 0: z is given, unless the variant needs x
  int64_t projection = -1;  // P, or -1 for no w_proj
};

// Unit-scale inputs, weights of scale 1/sqrt(H), every optional input and no padding.
LstmCase full_lstm(Random& random, int32_t variant, LstmShape shape);
// The same with random options, padding and optional inputs, and NaN on the skipped frames.
LstmCase varied_lstm(Random& random, int32_t variant, LstmShape shape);

// Every output and gradient, in float64.
Results reference_lstm(const LstmCase& lstm);

// With `packed`, it stands in for the weights.
Call lstm_forward(const Backend& backend, const LstmCase& lstm, bool training,
                  const Setup& setup = {}, const Bytes& packed = {});
Call lstm_backward(const Backend& backend, const LstmCase& lstm, const Results& forward,
                   const Setup& setup = {});
Call lstm_pack(const Backend& backend, const LstmCase& lstm, const Setup& setup = {});
// `lstm` gives the shapes.
Call lstm_unpack(const Backend& backend, const LstmCase& lstm, const Bytes& packed,
                 const Setup& setup = {});
// Makes two calls as one, through other_direction, and gives each one's results.
std::pair<Results, Results> run_together(Call first, Call second);
// The outputs of forward and backward together.
Results train_lstm(const Backend& backend, const LstmCase& lstm, const Setup& setup = {});

// The stated accuracy for each array of `actual`, and exact zeros on the skipped frames.
void expect_lstm(const LstmCase& lstm, const Results& actual, const Results& reference);
// Training on every backend, against the reference.
void check_lstm(const LstmCase& lstm, const Setup& setup = {});

}  // namespace nops::test
