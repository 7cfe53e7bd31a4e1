// A builder first makes a plan: it checks every input and counts. Only then is anything written.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/core/views.h"
#include "src/core/signature.h"

namespace nops::builders {

// Appends to the caller's arrays. It numbers each sequence's states after the previous one's.
class Writer {
 public:
  explicit Writer(const nops_fsa_arrays& out);

  void edge(int64_t from, int64_t to, int64_t label, float weight = 0) {
    edges_(0, edge_) = static_cast<int32_t>(first_state_ + from);
    edges_(1, edge_) = static_cast<int32_t>(first_state_ + to);
    edges_(2, edge_) = static_cast<int32_t>(label);
    edges_(3, edge_) = sequence_;
    weights_[edge_++] = weight;
  }
  // Closes a sequence whose states are 0..end, with start 0.
  void end_sequence(int64_t end) {
    start_end_(0, sequence_) = static_cast<int32_t>(first_state_);
    start_end_(1, sequence_++) = static_cast<int32_t>(first_state_ + end);
    first_state_ += end + 1;
  }

 private:
  Matrix<int32_t> edges_, start_end_;
  Vector<float> weights_;
  int64_t edge_ = 0;
  int64_t first_state_ = 0;
  int32_t sequence_ = 0;
};

struct Input {
  std::string name;
  nops_tensor tensor;
};

struct Plan {
  nops_fsa_counts counts{};
  std::vector<Input> inputs;  // `out` may not overlap them
  std::function<void(const nops_fsa_arrays& out)> write;

  // Checks the tensors of a table of inputs, and lists them.
  Signature check_inputs(std::span<const Argument> table, void* args);
  // Adds to the counts, and refuses a batch above the limits.
  void count_edges(int64_t more);
  void count_states(int64_t more);

 private:
  int64_t states_ = 0;
};

// `args` is the library's own copy, and outlives the plan.
Plan make_plan(nops_staircase_fsa_args& args);
Plan make_plan(nops_ctc_fsa_args& args);
Plan make_plan(nops_hmm_fsa_args& args);
Plan make_plan(nops_join_fsas_args& args);
Plan make_plan(nops_read_fsa_args& args);

// Checks `out` against the plan, then fills it.
void carry_out(const Plan& plan, nops_fsa_arrays& out);

// The result of a builder that has to make all of it in order to count.
struct OwnedLists {
  struct Edge {
    int32_t from, to, label, sequence;
    float weight;
  };
  struct Final {
    int32_t state;
    float weight;
  };
  struct Ends {
    int32_t start, end;
  };
  std::vector<Edge> edges;
  std::vector<Final> finals;
  std::vector<Ends> sequences;

  // The end state that stands for a sequence's final states, or else -1: the end row then gives an
  // error, and not a wrong result, to a caller who drops the final states.
  static int32_t end_state(std::span<const Final> finals) {
    return finals.size() == 1 && finals[0].weight == 0 ? finals[0].state : -1;
  }
  void write(const nops_fsa_arrays& out) const;
};

}  // namespace nops::builders
