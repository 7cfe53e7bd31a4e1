#include "src/fsa/builders/plan.h"

#include "src/core/error.h"
#include "src/core/limits.h"
#include "src/core/tensor.h"

namespace nops::builders {
namespace {

using enum Use;

// The second entry is for a result with final states.
// clang-format off
#define F(field) NOPS_FIELD(nops_fsa_arrays, field)
constexpr Argument kOutputs[] = {
    {F(edges),            NOPS_INT32,   "4, E", {kOut,    kOut}},
    {F(weights),          NOPS_FLOAT32, "E",    {kOut,    kOut}},
    {F(start_end_states), NOPS_INT32,   "2, B", {kOut,    kOut}},
    {F(final_states),     NOPS_INT32,   "F",    {kUnused, kOut}},
    {F(final_weights),    NOPS_FLOAT32, "F",    {kUnused, kOut}},
};
#undef F
// clang-format on

bool has_elements(const nops_tensor& tensor) { return is_present(tensor) && !is_empty(tensor); }

}  // namespace

Writer::Writer(const nops_fsa_arrays& out)
    : edges_(as_matrix<int32_t>(out.edges)),
      start_end_(as_matrix<int32_t>(out.start_end_states)),
      weights_(as_vector<float>(out.weights)) {}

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

void carry_out(const Plan& plan, nops_fsa_arrays& out) {
  Signature signature(kOutputs, &out, plan.counts.has_finals != 0 ? 1 : 0, "out.");
  signature.bind('E', plan.counts.edges);
  signature.bind('B', plan.counts.sequences);
  signature.bind('F', plan.counts.finals);
  signature.check(Purpose::kRun);
  for (const Argument& argument : kOutputs) {
    const nops_tensor& output = signature.tensor(argument);
    for (const Input& input : plan.inputs) {
      if (has_elements(output) && has_elements(input.tensor) && may_overlap(output, input.tensor)) {
        fail(NOPS_ERROR_OVERLAP, "out.", argument.name, " overlaps ", input.name);
      }
    }
  }
  plan.write(out);
}

void OwnedLists::write(const nops_fsa_arrays& out) const {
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
