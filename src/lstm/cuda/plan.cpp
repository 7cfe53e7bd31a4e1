// A call runs span by span. The projection and the gradients of x and the weights are one large
// matrix product per span, and the recurrence runs between them, per frame or persistently.
//
// After its header, `saved` holds the gates (V, B, 4H) unless the variant is lowmem; then c before
// each visit (V, B, H) for lstm2, or before each block for the others. Both paths write the same.
#include "src/lstm/cuda/plan.h"

#include <algorithm>

#include "kernels/lstm/cuda/kernels.h"
#include "src/core/arena.h"
#include "src/lstm/cuda/persistent_plan.h"

namespace nops::cuda {
namespace {

// Enough for cuBLAS to fill a large GPU. It also keeps the float32 sums over rows short.
constexpr int64_t kPreferredSpanRows = 8192;
// cuBLAS needs 16 KiB to work at all, and asks for 32 MiB on its largest GPUs.
constexpr int64_t kLeastWorkspaceBytes = int64_t{16} << 10;
constexpr int64_t kMostWorkspaceBytes = int64_t{32} << 20;

bool is_lowmem(const LstmParams& p) { return p.variant == LstmVariant::kLowmem; }
bool saves_gates(const LstmParams& p) { return p.training && !is_lowmem(p); }
bool saves_cells(const LstmParams& p) { return p.training && p.variant == LstmVariant::kLstm2; }

struct Scratch {
  LstmSpan span;
  float* recurrent = nullptr;  // (B, 4H): h w on the per-frame path
  float* x_rows = nullptr;     // (rows, I): x, and later its gradient
  float* h_rows = nullptr;     // (rows, H): h before each visit
  char* workspace = nullptr;
  int64_t workspace_bytes = 0;
  int64_t bytes = 0;
};

Scratch lay_out(const LstmParams& p, int64_t span_blocks, void* buffer) {
  Arena arena(kCublasWorkspaceAlignment, buffer);
  const int64_t rows = std::min(span_blocks * p.block_visits, p.visits) * p.sequences;
  Scratch scratch;
  LstmSpan& span = scratch.span;
  span.sources = arena.take<int32_t>(rows);
  span.h = arena.take<float>(p.backward ? 1 : 2, p.sequences, h_pitch(p));
  span.c = arena.take<float>(p.sequences, p.cells);
  // cuBLAS keeps the parts of a split sum here, each as large as the result: a frame's gates, or
  // the weights' gradient.
  const int64_t result_rows = std::max(16 * p.sequences, p.backward ? p.cells + p.input_width : 0);
  scratch.workspace_bytes =
      std::clamp(checked_product(16, p.cells, std::min(result_rows, kMostWorkspaceBytes)),
                 kLeastWorkspaceBytes, kMostWorkspaceBytes);
  scratch.workspace = arena.take<char>(scratch.workspace_bytes);
  if (p.projects) scratch.x_rows = arena.take<float>(rows, p.input_width);
  if (p.backward) {
    span.gates = span.d_gates = arena.take<float>(rows, 4, p.cells);
    if (!saves_cells(p)) span.cells = arena.take<float>(rows, p.cells);
    if (p.d_w.present || is_lowmem(p)) scratch.h_rows = arena.take<float>(rows, p.cells);
  } else {
    scratch.recurrent = arena.take<float>(p.sequences, 4, p.cells);
    if (p.projects && !saves_gates(p)) span.gates = arena.take<float>(rows, 4, p.cells);
  }
  scratch.bytes = arena.buffer_bytes();
  return scratch;
}

int64_t preferred_span_blocks(const LstmParams& p) {
  if (is_lowmem(p) || p.sequences == 0) return 1;
  return std::max<int64_t>(
      std::min(kPreferredSpanRows / (p.block_visits * p.sequences), p.blocks()), 1);
}

int64_t span_blocks_within(const LstmParams& p, int64_t scratch_bytes) {
  int64_t blocks = preferred_span_blocks(p);
  while (blocks > 1 && lay_out(p, blocks, nullptr).bytes > scratch_bytes) --blocks;
  return blocks;
}

Matrix<float> output(float* data, int64_t pitch) { return {data, pitch, 1, true}; }
Matrix<const float> input(const float* data, int64_t pitch) { return {data, pitch, 1, true}; }

class Call {
 public:
  Call(const LstmKernels& kernels, Cublas& cublas, bool persistent, Buffer scratch)
      : p_(kernels.params),
        kernels_(kernels),
        cublas_(cublas),
        plan_(persistent ? plan_persistent(kernels) : std::nullopt),
        width_(4 * p_.cells) {
    const int64_t blocks = span_blocks_within(p_, scratch.bytes);
    scratch_ = lay_out(p_, blocks, scratch.data);
    span_visits_ = blocks * p_.block_visits;
    spans_ = p_.sequences == 0 ? 0 : ceil_div(p_.visits, span_visits_);
    cublas_.bind(kernels.stream, scratch_.workspace, scratch_.workspace_bytes);
  }

  void forward() {
    LstmSpan span = scratch_.span;
    kernels_.zero_unvisited(p_.y, p_.cells);
    kernels_.begin(span);
    for (int64_t index = 0; index < spans_; ++index) {
      span = open_span(index);
      if (p_.projects) project(span);
      recur_forward(span);
    }
    kernels_.end(span);
  }

  void backward() {
    kernels_.zero_unvisited(p_.d_z, width_);
    kernels_.zero_unvisited(p_.d_x, p_.input_width);
    if (spans_ == 0) {
      kernels_.zero(p_.d_w, p_.cells, width_);
      kernels_.zero(p_.d_w_in, p_.input_width, width_);
      kernels_.zero({p_.d_b.data, 0, 1, p_.d_b.present}, 1, width_);
    }
    kernels_.begin(scratch_.span);
    for (int64_t index = spans_ - 1; index >= 0; --index) {
      const LstmSpan span = open_span(index);
      restore(span);
      recur_backward(span);
      add_gradients(span, index != spans_ - 1);
    }
    kernels_.end(scratch_.span);
  }

 private:
  [[nodiscard]] int64_t rows(const LstmSpan& span) const { return span.visits * p_.sequences; }

  LstmSpan open_span(int64_t index) {
    LstmSpan span = scratch_.span;
    span.first = static_cast<int32_t>(index * span_visits_);
    span.visits = static_cast<int32_t>(std::min(span_visits_, p_.visits - span.first));
    if (p_.training) {
      const int64_t frame = p_.sequences * p_.cells;
      auto* saved = reinterpret_cast<float*>(static_cast<char*>(p_.saved.data) + kSavedHeaderBytes);
      span.keeps_gates = saves_gates(p_);
      if (saves_gates(p_)) {
        span.gates = saved + 4 * frame * span.first;
        saved += 4 * frame * p_.visits;
      }
      if (saves_cells(p_)) {
        span.cells = saved + frame * span.first;
      } else {
        span.checkpoints = saved;
      }
    }
    kernels_.find_sources(span);
    return span;
  }

  void multiply(Matrix<float> c, Matrix<const float> a, Matrix<const float> b, int64_t m, int64_t n,
                int64_t k, bool accumulate) {
    if (!c.present || m == 0 || n == 0) return;
    if (k > 0) return cublas_.multiply(c, a, b, m, n, k, accumulate);
    if (!accumulate) kernels_.zero(c, m, n);
  }

  void project(const LstmSpan& span) {
    kernels_.gather_x(span, scratch_.x_rows);
    multiply(output(span.gates, width_), input(scratch_.x_rows, p_.input_width), p_.w_in,
             rows(span), width_, p_.input_width, false);
  }

  void recur_forward(const LstmSpan& span) {
    if (plan_) return kernels_.run_persistent(*plan_, span);
    for (int32_t v = 0; v < span.visits; ++v) {
      multiply(output(scratch_.recurrent, width_), input(h_before(p_, span, v), h_pitch(p_)), p_.w,
               p_.sequences, width_, p_.cells, false);
      kernels_.forward_visit(span, v, scratch_.recurrent);
    }
  }

  // Brings back what the forward pass had and did not save.
  void restore(const LstmSpan& span) {
    if (scratch_.h_rows != nullptr) kernels_.gather_h(span, scratch_.h_rows);
    if (is_lowmem(p_)) {
      project(span);
      multiply(output(span.gates, width_), input(scratch_.h_rows, p_.cells), p_.w, rows(span),
               width_, p_.cells, true);
    } else if (p_.d_w_in.present) {
      kernels_.gather_x(span, scratch_.x_rows);
    }
    if (!saves_cells(p_)) kernels_.rebuild(span);
  }

  void recur_backward(const LstmSpan& span) {
    if (plan_) return kernels_.run_persistent(*plan_, span);
    for (int32_t v = span.visits - 1; v >= 0; --v) {
      kernels_.backward_visit(span, v);
      multiply(output(span.h, h_pitch(p_)), input(span.d_gates + v * p_.sequences * width_, width_),
               p_.w.transposed(), p_.sequences, p_.cells, width_, true);
    }
  }

  void add_gradients(const LstmSpan& span, bool accumulate) {
    const Matrix<const float> d_gates = input(span.d_gates, width_);
    multiply(p_.d_w, input(scratch_.h_rows, p_.cells).transposed(), d_gates, p_.cells, width_,
             rows(span), accumulate);
    multiply(p_.d_w_in, input(scratch_.x_rows, p_.input_width).transposed(), d_gates,
             p_.input_width, width_, rows(span), accumulate);
    if (p_.d_b.present) kernels_.sum_d_b(span, accumulate);
    if (p_.d_x.present) {
      multiply(output(scratch_.x_rows, p_.input_width), d_gates, p_.w_in.transposed(), rows(span),
               p_.input_width, width_, false);
      kernels_.scatter_d_x(span, scratch_.x_rows);
    }
  }

  const LstmParams& p_;
  LstmKernels kernels_;
  Cublas& cublas_;
  std::optional<PersistentPlan> plan_;
  int64_t width_;
  Scratch scratch_;
  int64_t span_visits_ = 0;
  int64_t spans_ = 0;
};

}  // namespace

ScratchSizes lstm_scratch_sizes(const LstmParams& params) {
  return {lay_out(params, 1, nullptr).bytes,
          lay_out(params, preferred_span_blocks(params), nullptr).bytes};
}

// The persistent path is not the default: its blocks wait on one another, which only a GPU tests.
Lstm::Lstm(const Device& device, const nops_context_options& options)
    : device_(device),
      persistent_(options.lstm_path == NOPS_LSTM_PATH_PERSISTENT),
      cublas_(options.allow_tf32 != 0) {}

void Lstm::run(const LstmParams& params, Buffer scratch, cudaStream_t stream) {
  Call call({device_, params, stream}, cublas_, persistent_, scratch);
  if (params.backward) return call.backward();
  call.forward();
}

}  // namespace nops::cuda
