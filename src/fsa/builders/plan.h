// A builder first makes a plan: it checks every input and counts. Only then is anything written.
#pragma once

#include <functional>
#include <string>
#include <vector>

#include "kernels/core/views.h"
#include "src/core/signature.h"

namespace nops::builders {

// All that a builder writes.
struct Outputs {
  nops_fsa_arrays out;
  nops_tensor output_labels;
};

// Appends to the caller's arrays. It numbers each sequence's states after the previous one's.
class Writer {
 public:
  explicit Writer(const Outputs& outputs);

  void edge(int64_t from, int64_t to, int64_t label, float weight = 0) {
    edges_(0, edge_) = static_cast<int32_t>(first_state_ + from);
    edges_(1, edge_) = static_cast<int32_t>(first_state_ + to);
    edges_(2, edge_) = static_cast<int32_t>(label);
    edges_(3, edge_) = sequence_;
    weights_[edge_++] = weight;
  }
  void final_state(int64_t state, float weight) {
    final_states_[final_] = static_cast<int32_t>(first_state_ + state);
    final_weights_[final_++] = weight;
  }
  // The output labels of the last edge, and those of a final state.
  void edge_outputs(std::span<const int32_t> labels) { add_outputs(edge_ - 1, labels); }
  void final_outputs(int64_t state, std::span<const int32_t> labels) {
    add_outputs(-1 - (first_state_ + state), labels);
  }
  // Closes a sequence whose states are 0..end, with start 0.
  void end_sequence(int64_t end) {
    start_end_(0, sequence_) = static_cast<int32_t>(first_state_);
    start_end_(1, sequence_++) = static_cast<int32_t>(first_state_ + end);
    first_state_ += end + 1;
  }
  // Closes a batch of one, whose final states are written.
  void end_only_sequence(int32_t start);

 private:
  void add_outputs(int64_t place, std::span<const int32_t> labels);

  Matrix<int32_t> edges_, start_end_, output_labels_;
  Vector<int32_t> final_states_;
  Vector<float> weights_, final_weights_;
  int64_t edge_ = 0;
  int64_t final_ = 0;
  int64_t output_ = 0;
  int64_t first_state_ = 0;
  int32_t sequence_ = 0;
};

struct Input {
  std::string name;
  nops_tensor tensor;
};

struct Plan {
  nops_fsa_counts counts{};
  int64_t output_count = 0;
  std::vector<Input> inputs;  // the outputs may not overlap them
  std::function<void(const Outputs&)> write;

  // Checks the tensors of a table of inputs, and lists them.
  Signature check_inputs(std::span<const Argument> table, void* args);
  // Adds to the counts, and refuses a batch above the limits.
  void count_edges(int64_t more);
  void count_states(int64_t more);
  void count_outputs(int64_t more);

  // For a builder that counts by a dry run: `emit` calls the methods of a Writer, or of its
  // stand-in.
  template <class Emit>
  void count_and_keep(Emit emit) {
    Counter counter{*this};
    emit(counter);
    write = [emit = std::move(emit)](const Outputs& outputs) {
      Writer writer(outputs);
      emit(writer);
    };
  }

 private:
  struct Counter {
    Plan& plan;
    void edge(int64_t /*from*/, int64_t /*to*/, int64_t /*label*/, float /*weight*/) {
      plan.count_edges(1);
    }
    void final_state(int64_t /*state*/, float /*weight*/) { ++plan.counts.finals; }
    void edge_outputs(std::span<const int32_t> labels) { plan.count_outputs(std::ssize(labels)); }
    void final_outputs(int64_t /*state*/, std::span<const int32_t> labels) { edge_outputs(labels); }
    void end_sequence(int64_t end) { plan.count_states(end + 1); }
    void end_only_sequence(int32_t /*start*/) {}
  };

  int64_t states_ = 0;
};

// `args` is the library's own copy, and outlives the plan.
Plan make_plan(nops_staircase_fsa_args& args);
Plan make_plan(nops_ctc_fsa_args& args);
Plan make_plan(nops_hmm_fsa_args& args);
Plan make_plan(nops_lexicon_fsa_args& args);
Plan make_plan(nops_join_fsas_args& args);
Plan make_plan(nops_read_fsa_args& args);

// Checks the outputs against the plan, then fills them.
void carry_out(const Plan& plan, Outputs outputs);

// Refuses NaN and -inf.
void check_cost(const char* name, float cost);
// A sum of costs as a weight, which is never -inf.
float rounded_cost(double cost);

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
  void write(const Outputs& outputs) const;
};

}  // namespace nops::builders
