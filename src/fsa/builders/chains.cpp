// The CTC and HMM automata: chains over a sequence of labels. States come in chain order, and the
// edges into a state share one label (CTC's end state aside), which is what the banded kernels
// need.
#include <algorithm>
#include <cmath>

#include "src/core/error.h"
#include "src/core/tensor.h"
#include "src/fsa/builders/plan.h"

namespace nops::builders {
namespace {

// clang-format off
constexpr Argument kCtcTable[] = {
    {NOPS_FIELD(nops_ctc_fsa_args, targets),     NOPS_INT32, "B, L", {Use::kIn}},
    {NOPS_FIELD(nops_ctc_fsa_args, target_lens), NOPS_INT32, "B",    {Use::kOptionalIn}},
};
constexpr Argument kHmmTable[] = {
    {NOPS_FIELD(nops_hmm_fsa_args, labels),     NOPS_INT32, "B, L", {Use::kIn}},
    {NOPS_FIELD(nops_hmm_fsa_args, label_lens), NOPS_INT32, "B",    {Use::kOptionalIn}},
};
// clang-format on

// Padded label sequences: the two arguments of either table, checked.
class Labels {
 public:
  Labels(Plan& plan, std::span<const Argument> table, void* args) : name_(table[0].name) {
    const Signature signature = plan.check_inputs(table, args);
    sequences_ = plan.counts.sequences = signature.extent('B');
    width_ = signature.extent('L');
    check_lengths(table[1].name, signature.tensor(table[1]), width_);
    labels_ = as_matrix<const int32_t>(signature.tensor(table[0]));
    lengths_ = as_vector<const int32_t>(signature.tensor(table[1]));
  }

  [[nodiscard]] int64_t sequences() const { return sequences_; }
  [[nodiscard]] int64_t length(int64_t b) const { return lengths_.present ? lengths_[b] : width_; }
  int32_t operator()(int64_t b, int64_t i) const { return labels_(b, i); }

  void check_values(int32_t blank = -1) const {
    for (int64_t b = 0; b < sequences_; ++b) {
      for (int64_t i = 0; i < length(b); ++i) {
        const int32_t label = labels_(b, i);
        if (label >= 0 && label != blank) continue;
        fail(NOPS_ERROR_INDEX, name_, "[", b, ", ", i, "] is ", label,
             label < 0 ? ", below 0" : ", which is the blank");
      }
    }
  }

 private:
  const char* name_;
  int64_t sequences_, width_;
  Matrix<const int32_t> labels_;
  Vector<const int32_t> lengths_;
};

template <class WriteSequence>
auto each_sequence(const Labels& labels, WriteSequence write_sequence) {
  return [=](const Outputs& out) {
    Writer writer(out);
    for (int64_t b = 0; b < labels.sequences(); ++b) write_sequence(labels, b, writer);
  };
}

// State 2k emits the blanks before label k, and state 2k+1 emits label k. The last label's last
// frame leads into the end state, which emits the closing blanks. So there is one end state, and
// still one path for each labelling. Without loops no frame of that label precedes its last.
struct Ctc {
  int32_t blank;
  bool loops;

  [[nodiscard]] int64_t end(int64_t length) const {
    return 2 * length - (loops || length == 0 ? 0 : 1);
  }
  // Whether label k may follow label k-1 without a blank.
  [[nodiscard]] bool skips(const Labels& labels, int64_t b, int64_t k) const {
    return k > 0 && (!loops || labels(b, k) != labels(b, k - 1));
  }

  [[nodiscard]] int64_t edges_but_skips(int64_t length) const {
    return length == 0 ? 1 : loops ? 4 * length + 2 : 3 * length;
  }
  [[nodiscard]] int64_t skip_edges(const Labels& labels, int64_t b) const {
    const int64_t length = labels.length(b);
    int64_t edges = 0;
    for (int64_t k = 0; k < length; ++k) {
      if (skips(labels, b, k)) edges += loops && k == length - 1 ? 2 : 1;
    }
    return edges;
  }

  void operator()(const Labels& labels, int64_t b, Writer& writer) const {
    const int64_t length = labels.length(b);
    const auto emit_label = [&](int64_t k, int64_t to) {
      if (skips(labels, b, k)) writer.edge(2 * k - 1, to, labels(b, k));
      writer.edge(2 * k, to, labels(b, k));
      if (loops) writer.edge(2 * k + 1, to, labels(b, k));
    };
    for (int64_t k = 0; k < length; ++k) {
      if (k > 0) writer.edge(2 * k - 1, 2 * k, blank);
      writer.edge(2 * k, 2 * k, blank);
      emit_label(k, 2 * k + 1);
    }
    if (loops && length > 0) emit_label(length - 1, end(length));
    writer.edge(end(length), end(length), blank);
    writer.end_sequence(end(length));
  }
};

}  // namespace

// Both plans count from the lengths before they read a label, so that a refusal is quick.

Plan make_plan(nops_ctc_fsa_args& args) {
  Plan plan;
  const Labels targets(plan, kCtcTable, &args);
  if (args.blank < 0) fail(NOPS_ERROR_INDEX, "blank is ", args.blank, ", below 0");
  const Ctc ctc{args.blank, args.no_label_loop == 0};
  for (int64_t b = 0; b < targets.sequences(); ++b) {
    plan.count_edges(ctc.edges_but_skips(targets.length(b)));
    plan.count_states(ctc.end(targets.length(b)) + 1);
  }
  targets.check_values(args.blank);
  for (int64_t b = 0; b < targets.sequences(); ++b) plan.count_edges(ctc.skip_edges(targets, b));
  plan.write = each_sequence(targets, ctc);
  return plan;
}

Plan make_plan(nops_hmm_fsa_args& args) {
  Plan plan;
  const Labels labels(plan, kHmmTable, &args);
  check_cost("loop", args.loop);
  check_cost("forward", args.forward);
  if (args.has_skip != 0) {
    check_cost("skip", args.skip);
  } else if (args.skip != 0 && args.skip != INFINITY) {
    fail(NOPS_ERROR_VALUE, "skip is ", args.skip, ", but has_skip is not set");
  }
  const bool skips = args.has_skip != 0 && std::isfinite(args.skip);
  for (int64_t b = 0; b < labels.sequences(); ++b) {
    const int64_t length = labels.length(b);
    plan.count_edges(2 * length + (skips ? std::max<int64_t>(length - 1, 0) : 0));
    plan.count_states(length + 1);
  }
  labels.check_values();
  plan.write = each_sequence(labels, [&args, skips](const Labels& of, int64_t b, Writer& writer) {
    for (int64_t k = 1; k <= of.length(b); ++k) {
      writer.edge(k - 1, k, of(b, k - 1), args.forward);
      writer.edge(k, k, of(b, k - 1), args.loop);
      if (skips && k >= 2) writer.edge(k - 2, k, of(b, k - 1), args.skip);
    }
    writer.end_sequence(of.length(b));
  });
  return plan;
}

}  // namespace nops::builders
