// A bidirectional LSTM and a linear layer, trained by Adam on the full-sum loss.
#pragma once

#include <array>

#include "corpus.h"

namespace digits {

inline constexpr int kCells = 128;  // in each direction

// Weights with their gradient and Adam's moments.
struct Parameter {
  Floats value, gradient, mean, square;
};

class Model {
 public:
  Model(const nativeops::Context& context, std::mt19937& random);

  // One update. Returns the loss, summed over the batch.
  double train(const Batch& batch, float learning_rate);
  // The most likely label of each frame, with repeats merged and blanks dropped.
  std::vector<std::string> transcribe(const Batch& batch);
  // (T, B, kLabels): the probability of each label on each frame, given the transcript.
  Floats align(const Batch& batch);

 private:
  struct Direction {
    int64_t step = 1;
    Parameter w_in, w, b;
    nativeops::Bytes saved;
  };

  nops_lstm_args lstm_args(const Batch& batch, int direction, bool training);
  void forward(const Batch& batch, bool training);
  double full_sum(const Batch& batch, Floats* posteriors);
  void backward(const Batch& batch);
  void update(float learning_rate);

  const nativeops::Context& context_;
  std::array<Direction, 2> directions_;
  Parameter w_out_, b_out_;  // (kLabels, 2 kCells) and (kLabels)
  Floats y_, d_y_;           // (T, B, 2 kCells): the directions side by side
  Floats logits_, d_logits_;
  nativeops::Workspace workspace_;
  int updates_ = 0;
};

}  // namespace digits
