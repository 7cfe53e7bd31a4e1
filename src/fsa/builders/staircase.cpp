// The staircase automaton. Its edges can grow with L^2, so they are counted by formula.
#include <algorithm>

#include "src/core/error.h"
#include "src/core/limits.h"
#include "src/core/tensor.h"
#include "src/fsa/builders/plan.h"

namespace nops::builders {
namespace {

using Args = nops_staircase_fsa_args;

// clang-format off
#define F(field) NOPS_FIELD(Args, field)
constexpr Argument kTable[] = {
    {F(seq_lens),       NOPS_INT32, "B", {Use::kIn}},
    {F(max_skip),       NOPS_INT32, "?", {Use::kOptionalIn}},
    {F(start_max_skip), NOPS_INT32, "?", {Use::kOptionalIn}},
    {F(end_max_skip),   NOPS_INT32, "?", {Use::kOptionalIn}},
};
#undef F
// clang-format on

void check_skips(const char* name, const nops_tensor& skips, int64_t sequences) {
  if (!is_present(skips)) return;
  if (skips.shape[0] != 1 && skips.shape[0] != sequences) {
    fail(NOPS_ERROR_SHAPE, name, " has shape (", skips.shape[0], "), expected (1) or (B) = (",
         sequences, ")");
  }
  for (int64_t b = 0; b < skips.shape[0]; ++b) {
    const int32_t skip = as_vector<const int32_t>(skips)[b];
    if (skip < 0) fail(NOPS_ERROR_VALUE, name, "[", b, "] is ", skip, "; a skip is 0 or more");
  }
}

int64_t triangle(int64_t n) { return n * (n + 1) / 2; }

class Staircase {
 public:
  Staircase(const Args& args, int64_t b)
      : with_loop_(args.with_loop != 0),
        length_(value(args.seq_lens, b)),
        skip_(value(args.max_skip, b) > 0 ? value(args.max_skip, b) : length_),
        start_skip_(value(args.start_max_skip, b)),
        end_skip_(value(args.end_max_skip, b)) {}

  [[nodiscard]] int64_t states() const { return length_ + 1; }

  [[nodiscard]] int64_t edges() const {
    if (length_ == 0) return 0;
    // Of the states 1..L-1, the last `near` reach the end, and the others `skip_` states each.
    const int64_t near = std::min(length_ - 1, std::max(skip_, end_skip_));
    return (with_loop_ ? length_ : 0) + triangle(farthest(0)) + triangle(near) +
           (length_ - 1 - near) * skip_;
  }

  void write(Writer& writer) const {
    for (int64_t i = 0; i < length_; ++i) {
      if (with_loop_) writer.edge(i, i, i);
      for (int64_t j = i + 1, last = farthest(i); j <= last; ++j) {
        const int64_t first_label = i == 0 && with_loop_ && j < length_ ? 1 : i;
        for (int64_t k = 0; k < (i == 0 ? j : 1); ++k) writer.edge(i, j, first_label + k);
      }
    }
    writer.end_sequence(length_);
  }

 private:
  // A checked tensor of one element has stride 0, so it serves every sequence.
  static int64_t value(const nops_tensor& tensor, int64_t b) {
    return is_present(tensor) ? as_vector<const int32_t>(tensor)[b] : 0;
  }

  [[nodiscard]] int64_t farthest(int64_t i) const {
    if (i == 0 && start_skip_ > 0) return std::min(length_, start_skip_);
    return length_ - i <= end_skip_ ? length_ : std::min(length_, i + skip_);
  }

  bool with_loop_;
  int64_t length_, skip_, start_skip_, end_skip_;
};

}  // namespace

Plan make_plan(Args& args) {
  Plan plan;
  check_reserved(args.reserved);
  const int64_t sequences = plan.counts.sequences = plan.check_inputs(kTable, &args).extent('B');
  check_lengths("seq_lens", args.seq_lens, kMaxExtent);
  check_skips("max_skip", args.max_skip, sequences);
  check_skips("start_max_skip", args.start_max_skip, sequences);
  check_skips("end_max_skip", args.end_max_skip, sequences);
  for (int64_t b = 0; b < sequences; ++b) {
    const Staircase staircase(args, b);
    plan.count_edges(staircase.edges());
    plan.count_states(staircase.states());
  }
  plan.write = [&args, sequences](const Outputs& out) {
    Writer writer(out);
    for (int64_t b = 0; b < sequences; ++b) Staircase(args, b).write(writer);
  };
  return plan;
}

}  // namespace nops::builders
