#include "bench/plain.h"

#include <cblas.h>

#include <cmath>
#include <limits>

namespace bench {
namespace {

constexpr float kLogZero = -std::numeric_limits<float>::infinity();

float sigmoid(float x) { return 1 / (1 + std::exp(-x)); }

// c (m, n) = op(a) op(b) + beta c, all dense.
void product(CBLAS_TRANSPOSE op_a, CBLAS_TRANSPOSE op_b, int64_t m, int64_t n, int64_t k,
             const float* a, const float* b, float beta, float* c) {
  cblas_sgemm(CblasRowMajor, op_a, op_b, m, n, k, 1, a, op_a == CblasTrans ? m : k, b,
              op_b == CblasTrans ? k : n, beta, c, n);
}

float log_add(float a, float b) {
  if (a < b) std::swap(a, b);
  return b == kLogZero ? a : a + std::log1p(std::exp(b - a));
}

Floats log_softmax(const Floats& logits, int64_t b) {
  const int64_t labels = logits.shape(2);
  Floats result(logits.shape(0), labels);
  for (int64_t t = 0; t < logits.shape(0); ++t) {
    const float* row = logits.row(t, b);
    const float top = *std::max_element(row, row + labels);
    float sum = 0;
    for (int64_t d = 0; d < labels; ++d) sum += std::exp(row[d] - top);
    const float shift = top + std::log(sum);
    for (int64_t d = 0; d < labels; ++d) result.row(t)[d] = row[d] - shift;
  }
  return result;
}

void one_full_sum(const nativeops::Automata& automata, const Floats& logits, int64_t b, float& loss,
                  Floats& d_logits) {
  const int64_t frames = logits.shape(0);
  const int32_t automaton = automata.start_end_states.shape(1) == 1 ? 0 : b;
  const int32_t *from = automata.edges.row(0), *to = automata.edges.row(1);
  const int32_t *label = automata.edges.row(2), *sequence = automata.edges.row(3);
  const auto [first_edge, last_edge] = std::equal_range(sequence, automata.edges.end(), automaton);
  const int64_t first = first_edge - sequence, last = last_edge - sequence;
  const int32_t base = *std::min_element(from + first, from + last);
  const int32_t states = std::max(*std::max_element(from + first, from + last),
                                  *std::max_element(to + first, to + last)) -
                         base + 1;
  const Floats scores = log_softmax(logits, b);

  Floats alpha(frames + 1, states);
  alpha.fill(kLogZero);
  alpha[automata.start_end_states[automaton] - base] = 0;
  for (int64_t t = 0; t < frames; ++t) {
    const float *score = scores.row(t), *now = alpha.row(t);
    float* next = alpha.row(t + 1);
    for (int64_t e = first; e < last; ++e) {
      const float path = now[from[e] - base] + score[label[e]] - automata.weights[e];
      next[to[e] - base] = log_add(next[to[e] - base], path);
    }
  }

  std::vector<float> beta(states, kLogZero), earlier(states);
  if (automata.final_states.size() == 0)
    beta[automata.start_end_states.row(1)[automaton] - base] = 0;
  for (int64_t f = 0; f < automata.final_states.size(); ++f) {
    beta[automata.final_states[f] - base] = -automata.final_weights[f];
  }
  float total = kLogZero;
  for (int32_t s = 0; s < states; ++s) total = log_add(total, alpha.row(frames)[s] + beta[s]);
  loss = -total;

  for (int64_t t = frames - 1; t >= 0; --t) {
    const float *score = scores.row(t), *now = alpha.row(t);
    float* gradient = d_logits.row(t, b);
    for (int64_t d = 0; d < logits.shape(2); ++d) gradient[d] = std::exp(score[d]);
    std::fill(earlier.begin(), earlier.end(), kLogZero);
    for (int64_t e = first; e < last; ++e) {
      const float rest = beta[to[e] - base] + score[label[e]] - automata.weights[e];
      earlier[from[e] - base] = log_add(earlier[from[e] - base], rest);
      gradient[label[e]] -= std::exp(now[from[e] - base] + rest - total);
    }
    beta.swap(earlier);
  }
}

}  // namespace

void plain_full_sum(const nativeops::Automata& automata, const Floats& logits, Floats& loss,
                    Floats& d_logits) {
#pragma omp parallel for schedule(dynamic)
  for (int64_t b = 0; b < logits.shape(1); ++b)
    one_full_sum(automata, logits, b, loss[b], d_logits);
}

PlainLstm::PlainLstm(LstmArrays& arrays)
    : a_(arrays),
      frames_(arrays.x.shape(0)),
      sequences_(arrays.x.shape(1)),
      inputs_(arrays.x.shape(2)),
      cells_(arrays.w.shape(0)),
      gates_(frames_, sequences_, 4 * cells_),
      c_(frames_ + 1, sequences_, cells_),
      d_h_(sequences_, cells_),
      d_c_(sequences_, cells_) {}

void PlainLstm::forward() {
  const int64_t n = cells_;
  product(CblasNoTrans, CblasNoTrans, frames_ * sequences_, 4 * n, inputs_, a_.x.begin(),
          a_.w_in.begin(), 0, gates_.begin());
  for (int64_t t = 0; t < frames_; ++t) {
    if (t > 0) {
      product(CblasNoTrans, CblasNoTrans, sequences_, 4 * n, n, a_.y.row(t - 1), a_.w.begin(), 1,
              gates_.row(t));
    }
#pragma omp parallel for schedule(static, 1)
    for (int64_t b = 0; b < sequences_; ++b) {
      float *gate = gates_.row(t, b), *c = c_.row(t + 1, b), *y = a_.y.row(t, b);
      if (t >= a_.lengths[b]) {
        std::fill_n(y, n, 0.0F);
        continue;
      }
      for (int64_t j = 0; j < n; ++j) gate[j] = std::tanh(gate[j] + a_.b[j]);
      for (int64_t j = n; j < 4 * n; ++j) gate[j] = sigmoid(gate[j] + a_.b[j]);
      for (int64_t j = 0; j < n; ++j) {
        c[j] = gate[2 * n + j] * c_.row(t, b)[j] + gate[n + j] * gate[j];
        y[j] = gate[3 * n + j] * std::tanh(c[j]);
      }
    }
  }
}

// Overwrites the gates with their gradients.
void PlainLstm::backward() {
  const int64_t n = cells_, rows = frames_ * sequences_;
  d_h_.fill(0);
  d_c_.fill(0);
  for (int64_t t = frames_ - 1; t >= 0; --t) {
#pragma omp parallel for schedule(static, 1)
    for (int64_t b = 0; b < sequences_; ++b) {
      float* gate = gates_.row(t, b);
      if (t >= a_.lengths[b]) {
        std::fill_n(gate, 4 * n, 0.0F);
        continue;
      }
      for (int64_t j = 0; j < n; ++j) {
        const float g = gate[j], i = gate[n + j], f = gate[2 * n + j], o = gate[3 * n + j];
        const float tanh_c = std::tanh(c_.row(t + 1, b)[j]);
        const float d_h = d_h_.row(b)[j] + a_.d_y.row(t, b)[j];
        const float d_c = d_c_.row(b)[j] + d_h * o * (1 - tanh_c * tanh_c);
        gate[j] = d_c * i * (1 - g * g);
        gate[n + j] = d_c * g * i * (1 - i);
        gate[2 * n + j] = d_c * c_.row(t, b)[j] * f * (1 - f);
        gate[3 * n + j] = d_h * tanh_c * o * (1 - o);
        d_c_.row(b)[j] = d_c * f;
      }
    }
    product(CblasNoTrans, CblasTrans, sequences_, n, 4 * n, gates_.row(t), a_.w.begin(), 0,
            d_h_.begin());
  }
  product(CblasNoTrans, CblasTrans, rows, inputs_, 4 * n, gates_.begin(), a_.w_in.begin(), 0,
          a_.d_x.begin());
  product(CblasTrans, CblasNoTrans, inputs_, 4 * n, rows, a_.x.begin(), gates_.begin(), 0,
          a_.d_w_in.begin());
  product(CblasTrans, CblasNoTrans, n, 4 * n, rows - sequences_, a_.y.begin(), gates_.row(1), 0,
          a_.d_w.begin());
  a_.d_b.fill(0);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t j = 0; j < 4 * n; ++j) a_.d_b[j] += gates_[row * 4 * n + j];
  }
}

}  // namespace bench
