// The LSTM and its gradients in float64, one sequence and one frame at a time.
#include <cmath>

#include "tests/lstm/case.h"

namespace nops::test {
namespace {

using Vector = std::vector<double>;

double sigmoid(double a) { return 1 / (1 + std::exp(-a)); }

// Row `index` of the last axis, or zeros if the array is absent.
Vector row(const Array& array, int64_t index, int64_t width) {
  if (!array.present()) return Vector(width);
  return {array.values.begin() + index * width, array.values.begin() + (index + 1) * width};
}

void set_row(Array& array, int64_t index, const Vector& values) {
  std::copy(values.begin(), values.end(), array.values.begin() + index * std::ssize(values));
}

// a += v w
void add_product(const Vector& v, const Array& w, Vector& a) {
  for (int64_t k = 0; k < w.shape[0]; ++k) {
    for (int64_t n = 0; n < w.shape[1]; ++n) a[n] += v[k] * w(k, n);
  }
}

// Adds that product's part of d_w, and returns the gradient of v.
Vector product_gradient(const Vector& v, const Array& w, const Vector& d_a, Array& d_w) {
  Vector d_v(v.size());
  for (int64_t k = 0; k < w.shape[0]; ++k) {
    double sum = 0;
    for (int64_t n = 0; n < w.shape[1]; ++n) {
      sum += d_a[n] * w(k, n);
      d_w(k, n) += v[k] * d_a[n];
    }
    d_v[k] = sum;
  }
  return d_v;
}

class Reference {
 public:
  explicit Reference(const LstmCase& lstm)
      : lstm_(lstm), cells_(lstm.cells()), outputs_(lstm.output_width()) {
    const bool gifo = lstm.gate_order == NOPS_GATES_GIFO;
    g_ = (gifo ? 0 : 2) * cells_;
    i_ = (gifo ? 1 : 0) * cells_;
    f_ = (gifo ? 2 : 1) * cells_;
    o_ = 3 * cells_;
    out_["y"] = filled({lstm.frames(), lstm.sequences(), outputs_}, 0);
    out_["y_final"] = out_["d_y0"] = filled({lstm.sequences(), outputs_}, 0);
    out_["c_final"] = out_["d_c0"] = filled({lstm.sequences(), cells_}, 0);
    if (lstm.w_proj.present()) out_["d_w_proj"] = filled(lstm.w_proj.shape, 0);
    out_[lstm.input_gradient()] = filled(lstm.input().shape, 0);
    out_["d_w"] = filled(lstm.w.shape, 0);
    if (lstm.has_x()) {
      out_["d_w_in"] = filled(lstm.w_in.shape, 0);
      out_["d_b"] = filled({4 * cells_}, 0);
    }
    for (int64_t b = 0; b < lstm.sequences(); ++b) backward(b, forward(b));
  }

  Results results() { return {"the reference", std::move(out_), {}}; }

 private:
  struct Step {
    int64_t row;  // t B + b
    Vector h_before, c_before, a, c, output;
  };

  [[nodiscard]] Vector input_row(int64_t index) const {
    return row(lstm_.input(), index, lstm_.input().shape[2]);
  }

  std::vector<Step> forward(int64_t b) {
    Vector h = row(lstm_.y0, b, outputs_);
    Vector c = row(lstm_.c0, b, cells_);
    std::vector<Step> steps;
    for (const int64_t t : lstm_.live_frames(b)) {
      Step step{t * lstm_.sequences() + b, h, c, {}, {}, Vector(cells_)};
      Vector& a = step.a;
      a = lstm_.has_x() ? row(lstm_.b, 0, 4 * cells_) : input_row(step.row);
      if (lstm_.has_x()) add_product(input_row(step.row), lstm_.w_in, a);
      add_product(h, lstm_.w, a);
      for (int64_t k = 0; k < cells_; ++k) {
        c[k] = sigmoid(a[f_ + k]) * c[k] + sigmoid(a[i_ + k]) * std::tanh(a[g_ + k]);
        step.output[k] = sigmoid(a[o_ + k]) * std::tanh(c[k]);
      }
      step.c = c;
      h = lstm_.w_proj.present() ? Vector(outputs_) : step.output;
      if (lstm_.w_proj.present()) add_product(step.output, lstm_.w_proj, h);
      set_row(out_["y"], step.row, h);
      steps.push_back(std::move(step));
    }
    set_row(out_["y_final"], b, h);
    set_row(out_["c_final"], b, c);
    return steps;
  }

  void backward(int64_t b, const std::vector<Step>& steps) {
    Vector d_h = row(lstm_.d_y_final, b, outputs_);
    Vector d_c = row(lstm_.d_c_final, b, cells_);
    for (auto step = steps.rbegin(); step != steps.rend(); ++step) {
      const Vector d_y = row(lstm_.d_y, step->row, outputs_);
      for (int64_t k = 0; k < outputs_; ++k) d_h[k] += d_y[k];
      if (lstm_.w_proj.present())
        d_h = product_gradient(step->output, lstm_.w_proj, d_h, out_["d_w_proj"]);
      Vector d_a(4 * cells_);
      for (int64_t k = 0; k < cells_; ++k) {
        const double g = std::tanh(step->a[g_ + k]);
        const double i = sigmoid(step->a[i_ + k]);
        const double f = sigmoid(step->a[f_ + k]);
        const double o = sigmoid(step->a[o_ + k]);
        const double squashed = std::tanh(step->c[k]);
        d_c[k] += d_h[k] * o * (1 - squashed * squashed);
        d_a[g_ + k] = d_c[k] * i * (1 - g * g);
        d_a[i_ + k] = d_c[k] * g * i * (1 - i);
        d_a[f_ + k] = d_c[k] * step->c_before[k] * f * (1 - f);
        d_a[o_ + k] = d_h[k] * squashed * o * (1 - o);
        d_c[k] *= f;
      }
      d_h = product_gradient(step->h_before, lstm_.w, d_a, out_["d_w"]);
      if (lstm_.has_x()) {
        Array& d_b = out_["d_b"];
        for (int64_t n = 0; n < 4 * cells_; ++n) d_b(n) += d_a[n];
        set_row(out_["d_x"], step->row,
                product_gradient(input_row(step->row), lstm_.w_in, d_a, out_["d_w_in"]));
      } else {
        set_row(out_["d_z"], step->row, d_a);
      }
    }
    set_row(out_["d_y0"], b, d_h);
    set_row(out_["d_c0"], b, d_c);
  }

  const LstmCase& lstm_;
  int64_t cells_;
  int64_t outputs_;
  int64_t g_, i_, f_, o_;  // the first column of each gate
  std::map<std::string, Array> out_;
};

}  // namespace

Results reference_lstm(const LstmCase& lstm) { return Reference(lstm).results(); }

}  // namespace nops::test
