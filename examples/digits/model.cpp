#include "model.h"

#include <cmath>
#include <numeric>

namespace digits {
namespace {

using namespace nativeops;

constexpr int kWidth = 2 * kCells;

Parameter random_parameter(const Floats& zeros, std::mt19937& random) {
  Parameter parameter{zeros, zeros, zeros, zeros};
  std::uniform_real_distribution<float> uniform(-1, 1);
  for (float& value : parameter.value) value = uniform(random) / std::sqrt(1.0F * kCells);
  return parameter;
}

// One direction's half of (T, B, 2 kCells). Strides are free, so nothing is copied.
nops_tensor half(const Floats& both, int direction) {
  return nops_sliced(both.tensor(), 2, direction * kCells, kCells);
}

void add_scaled(float factor, const float* source, float* target) {
  for (int i = 0; i < kWidth; ++i) target[i] += factor * source[i];
}

}  // namespace

Model::Model(const nativeops::Context& context, std::mt19937& random)
    : context_(context),
      w_out_(random_parameter(Floats(kLabels, kWidth), random)),
      b_out_(random_parameter(Floats(kLabels), random)) {
  for (Direction& direction : directions_) {
    direction.w_in = random_parameter(Floats(kInputs, 4 * kCells), random);
    direction.w = random_parameter(Floats(kCells, 4 * kCells), random);
    direction.b = random_parameter(Floats(4 * kCells), random);
    // The forget gate, third of g, i, f, o, starts open.
    std::fill_n(direction.b.value.begin() + 2 * kCells, kCells, 1.0F);
  }
  directions_[1].step = -1;  // starts at each sequence's own end
}

nops_lstm_args Model::lstm_args(const Batch& batch, int direction, bool training) {
  Direction& lstm = directions_[direction];
  auto args = make_args<nops_lstm_args>();
  args.variant = NOPS_LSTM2;
  args.training = training;
  args.step = lstm.step;
  args.x = batch.features.tensor();
  args.lengths = batch.lengths.tensor();
  args.w_in = lstm.w_in.value.tensor();
  args.w = lstm.w.value.tensor();
  args.b = lstm.b.value.tensor();
  args.y = half(y_, direction);
  if (training) {
    args.saved = lstm.saved.reshape(sizes_of(context_, kLstmForward, args).saved_bytes);
  }
  return args;
}

void Model::forward(const Batch& batch, bool training) {
  const int64_t frames = batch.features.shape(0), sequences = batch.features.shape(1);
  y_.reshape(frames, sequences, kWidth);
  for (int direction : {0, 1}) {
    run(context_, kLstmForward, lstm_args(batch, direction, training), workspace_);
  }
  // Padded frames keep whatever they held: the library never looks at them.
  logits_.reshape(frames, sequences, kLabels);
  for (int64_t b = 0; b < sequences; ++b) {
    for (int64_t t = 0; t < batch.lengths[b]; ++t) {
      const float* y = y_.row(t, b);
      for (int d = 0; d < kLabels; ++d) {
        logits_.row(t, b)[d] =
            std::transform_reduce(y, y + kWidth, w_out_.value.row(d), b_out_.value[d]);
      }
    }
  }
}

// Any automaton would do here: an HMM, or one with several pronunciations of each word.
double Model::full_sum(const Batch& batch, Floats* posteriors) {
  const int64_t frames = logits_.shape(0), sequences = logits_.shape(1);
  const nativeops::Automata automata = ctc_automata(batch.targets, batch.target_lens);
  Floats loss(sequences);
  auto args = make_args<nops_full_sum_args>();
  args.kind = NOPS_KIND_LOGITS;
  args.scores = logits_.tensor();
  args.lengths = batch.lengths.tensor();
  args.fsa = automata.prepared();
  args.loss = loss.tensor();
  args.d_scores = d_logits_.reshape(frames, sequences, kLabels);
  if (posteriors != nullptr) args.posteriors = posteriors->reshape(frames, sequences, kLabels);
  run(context_, kFullSumGradient, args, workspace_);
  return std::accumulate(loss.begin(), loss.end(), 0.0);
}

void Model::backward(const Batch& batch) {
  d_y_.reshape(y_.shape(0), y_.shape(1), kWidth);
  for (Floats* sum : {&d_y_, &w_out_.gradient, &b_out_.gradient}) sum->fill(0);
  for (int64_t b = 0; b < y_.shape(1); ++b) {
    for (int64_t t = 0; t < batch.lengths[b]; ++t) {
      for (int d = 0; d < kLabels; ++d) {
        const float d_logit = d_logits_.row(t, b)[d];
        add_scaled(d_logit, w_out_.value.row(d), d_y_.row(t, b));
        add_scaled(d_logit, y_.row(t, b), w_out_.gradient.row(d));
        b_out_.gradient[d] += d_logit;
      }
    }
  }
  for (int direction : {0, 1}) {
    nops_lstm_args args = lstm_args(batch, direction, true);
    args.d_y = half(d_y_, direction);
    args.d_w_in = directions_[direction].w_in.gradient.tensor();
    args.d_w = directions_[direction].w.gradient.tensor();
    args.d_b = directions_[direction].b.gradient.tensor();
    run(context_, kLstmBackward, args, workspace_);
  }
}

// Adam, on a gradient whose norm is clipped.
void Model::update(float learning_rate) {
  constexpr float kMeanDecay = 0.9F, kSquareDecay = 0.99F, kMaxNorm = 20;
  auto& [left, right] = directions_;
  const auto parameters = {&left.w_in, &left.w,  &left.b, &right.w_in,
                           &right.w,   &right.b, &w_out_, &b_out_};
  float norm = 0;
  for (const Parameter* p : parameters) {
    norm = std::transform_reduce(p->gradient.begin(), p->gradient.end(), p->gradient.begin(), norm);
  }
  const float clip = kMaxNorm / std::max(kMaxNorm, std::sqrt(norm));
  ++updates_;
  const float step = learning_rate * std::sqrt(1 - std::pow(kSquareDecay, updates_)) /
                     (1 - std::pow(kMeanDecay, updates_));
  for (Parameter* p : parameters) {
    for (int64_t i = 0; i < p->value.size(); ++i) {
      const float gradient = clip * p->gradient[i];
      p->mean[i] += (1 - kMeanDecay) * (gradient - p->mean[i]);
      p->square[i] += (1 - kSquareDecay) * (gradient * gradient - p->square[i]);
      p->value[i] -= step * p->mean[i] / (std::sqrt(p->square[i]) + 1e-8F);
    }
  }
}

double Model::train(const Batch& batch, float learning_rate) {
  forward(batch, true);
  const double loss = full_sum(batch, nullptr);
  backward(batch);
  update(learning_rate);
  return loss;
}

std::vector<std::string> Model::transcribe(const Batch& batch) {
  forward(batch, false);
  std::vector<std::string> transcripts(batch.lengths.size());
  for (int64_t b = 0; b < batch.lengths.size(); ++b) {
    int64_t previous = 0;
    for (int64_t t = 0; t < batch.lengths[b]; ++t) {
      const float* row = logits_.row(t, b);
      const int64_t label = std::max_element(row, row + kLabels) - row;
      if (label != 0 && label != previous) transcripts[b] += static_cast<char>('0' + label - 1);
      previous = label;
    }
  }
  return transcripts;
}

Floats Model::align(const Batch& batch) {
  forward(batch, false);
  Floats posteriors;
  full_sum(batch, &posteriors);
  return posteriors;
}

}  // namespace digits
