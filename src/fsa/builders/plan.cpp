#include "src/fsa/builders/plan.h"

#include <cfloat>
#include <cmath>

#include "src/core/error.h"
#include "src/core/limits.h"
#include "src/core/tensor.h"

namespace nops::builders {
namespace {

using enum Use;

// The second entry is for a result with final states.
// clang-format off
#define F(field) NOPS_FIELD(Outputs, field)
constexpr Argument kOutputs[] = {
    {F(out.edges),            NOPS_INT32,   "4, E", {kOut,         kOut}},
    {F(out.weights),          NOPS_FLOAT32, "E",    {kOut,         kOut}},
    {F(out.start_end_states), NOPS_INT32,   "2, B", {kOut,         kOut}},
    {F(out.final_states),     NOPS_INT32,   "F",    {kUnused,      kOut}},
    {F(out.final_weights),    NOPS_FLOAT32, "F",    {kUnused,      kOut}},
    {F(output_labels),        NOPS_INT32,   "2, O", {kOptionalOut, kOptionalOut}},
};
#undef F
// clang-format on

bool has_elements(const nops_tensor& tensor) { return is_present(tensor) && !is_empty(tensor); }

}  // namespace

Writer::Writer(const Outputs& outputs)
    : edges_(as_matrix<int32_t>(outputs.out.edges)),
      start_end_(as_matrix<int32_t>(outputs.out.start_end_states)),
      output_labels_(as_matrix<int32_t>(outputs.output_labels)),
      final_states_(as_vector<int32_t>(outputs.out.final_states)),
      weights_(as_vector<float>(outputs.out.weights)),
      final_weights_(as_vector<float>(outputs.out.final_weights)) {}

void Writer::add_outputs(int64_t place, std::span<const int32_t> labels) {
  if (!output_labels_.present) return;
  for (const int32_t label : labels) {
    output_labels_(0, output_) = static_cast<int32_t>(place);
    output_labels_(1, output_++) = label;
  }
}

void Writer::end_only_sequence(int32_t start) {
  start_end_(0, 0) = start;
  start_end_(1, 0) = -1;
  if (final_ != 1) return;
  const OwnedLists::Final only[] = {{final_states_[0], final_weights_[0]}};
  start_end_(1, 0) = OwnedLists::end_state(only);
}

Signature Plan::check_inputs(std::span<const Argument> table, void* args) {
  Signature signature(table, args);
  signature.check(Purpose::kCount);
  for (const Argument& argument : table) {
    inputs.push_back({argument.name, signature.tensor(argument)});
  }
  return signature;
}

void Plan::count_edges(int64_t more) {
  counts.edges += more;
  if (counts.edges > kMaxEdges) {
    fail(NOPS_ERROR_TOO_LARGE, "the automata would have ", counts.edges,
         " edges or more, above the limit of ", kMaxEdges);
  }
}

void Plan::count_states(int64_t more) {
  states_ += more;
  if (states_ > kMaxExtent) {
    fail(NOPS_ERROR_TOO_LARGE, "the automata would have ", states_,
         " states or more, above the limit of ", kMaxExtent);
  }
}

void Plan::count_outputs(int64_t more) {
  output_count += more;
  if (output_count > kMaxEdges) {
    fail(NOPS_ERROR_TOO_LARGE, "the automata would have ", output_count,
         " output labels or more, above the limit of ", kMaxEdges);
  }
}

void check_cost(const char* name, float cost) {
  if (cost > -INFINITY) return;
  fail(NOPS_ERROR_VALUE, name, " is ", cost < 0 ? "-inf" : "NaN", "; a cost is finite or +inf");
}

float rounded_cost(double cost) {
  return cost > FLT_MAX ? INFINITY : static_cast<float>(std::max<double>(cost, -FLT_MAX));
}

void carry_out(const Plan& plan, Outputs outputs) {
  Signature signature(kOutputs, &outputs, plan.counts.has_finals != 0 ? 1 : 0);
  signature.bind('O', plan.output_count);
  signature.bind('E', plan.counts.edges);
  signature.bind('B', plan.counts.sequences);
  signature.bind('F', plan.counts.finals);
  signature.check(Purpose::kRun);
  for (const Argument& argument : kOutputs) {
    const nops_tensor& output = signature.tensor(argument);
    for (const Input& input : plan.inputs) {
      if (has_elements(output) && has_elements(input.tensor) && may_overlap(output, input.tensor)) {
        fail(NOPS_ERROR_OVERLAP, argument.name, " overlaps ", input.name);
      }
    }
  }
  plan.write(outputs);
}

void OwnedLists::write(const Outputs& outputs) const {
  const nops_fsa_arrays& out = outputs.out;
  const auto rows = as_matrix<int32_t>(out.edges);
  for (int64_t e = 0; e < std::ssize(edges); ++e) {
    rows(0, e) = edges[e].from;
    rows(1, e) = edges[e].to;
    rows(2, e) = edges[e].label;
    rows(3, e) = edges[e].sequence;
    as_vector<float>(out.weights)[e] = edges[e].weight;
  }
  const auto start_end = as_matrix<int32_t>(out.start_end_states);
  for (int64_t b = 0; b < std::ssize(sequences); ++b) {
    start_end(0, b) = sequences[b].start;
    start_end(1, b) = sequences[b].end;
  }
  for (int64_t f = 0; f < std::ssize(finals); ++f) {
    as_vector<int32_t>(out.final_states)[f] = finals[f].state;
    as_vector<float>(out.final_weights)[f] = finals[f].weight;
  }
}

}  // namespace nops::builders
