// The ops that build and prepare automata on the host. The C API has no descriptions of these.
// A graph holds edge lists and prepares them when it runs, since a prepared buffer is no storage
// format.
#include <algorithm>

#include "python/shims/tensorflow_op.h"

namespace nops::shim::tf {
namespace {

constexpr int64_t kBounds = 5;  // those of nops_fsa_bounds, in its order

struct PrepareFsa {
  explicit PrepareFsa(Construction* /*construction*/) {}

  static void compute(Context* context) {
    Tensors tensors(context);
    nops_fsa_prepare_args args{};
    args.struct_size = sizeof(args);
    nops_fsa_arrays& arrays = args.arrays;
    nops_tensor* const inputs[] = {&arrays.edges, &arrays.weights, &arrays.start_end_states,
                                   &arrays.final_states, &arrays.final_weights};
    for (int i = 0; i < std::min<int>(NumInputs(context), std::size(inputs)); ++i) {
      *inputs[i] = tensors.next_input().on_host();
    }
    nops_sizes sizes{};
    check(nops_fsa_prepare_sizes(&args, &sizes));
    args.buffer = tensors.output(0, kUint8, {sizes.result_bytes}).on_host();
    args.scratch = nops_bytes(tensors.scratch(sizes.scratch_bytes), sizes.scratch_bytes);
    nops_fsa fsa{};
    check(nops_fsa_prepare(&args, &fsa));
    std::memcpy(tensors.output(1, kInt64, {kBounds}).data, &fsa.bounds, kBounds * sizeof(int64_t));
  }
};

struct StaircaseFsa {
  explicit StaircaseFsa(Construction* construction)
      : with_loop(attribute(OpKernelConstruction_GetAttrBool, construction, "with_loop")) {}

  void compute(Context* context) const {
    Tensors tensors(context);
    nops_staircase_fsa_args args{};
    args.struct_size = sizeof(args);
    args.with_loop = with_loop;
    for (nops_tensor* input :
         {&args.seq_lens, &args.max_skip, &args.start_max_skip, &args.end_max_skip}) {
      *input = tensors.next_input().on_host();
    }
    nops_fsa_counts counts{};
    check(nops_staircase_fsa_count(&args, &counts));
    args.out.edges = tensors.output(0, kInt32, {4, counts.edges}).on_host();
    args.out.weights = tensors.output(1, kFloat, {counts.edges}).on_host();
    args.out.start_end_states = tensors.output(2, kInt32, {2, counts.sequences}).on_host();
    check(nops_staircase_fsa(&args));
  }

  int32_t with_loop;
};

}  // namespace

void register_builders() {
  const Op prepare = {
      "NativeopsPrepareFsa",
      {"edges: int32", "weights: float", "start_end_states: int32",
       "final_states: final_states_count * int32", "final_weights: final_weights_count * float"},
      {"buffer: uint8", "bounds: int64"},
      {"final_states_count: int >= 0", "final_weights_count: int >= 0"}};
  prepare.define([](Shapes* shapes, Status* status) {
    inferring(status, [&] {
      set_output_shape(shapes, 0, {kUnknown});
      set_output_shape(shapes, 1, {kBounds});
    });
  });
  prepare.add_kernel<PrepareFsa>("CPU");

  const Op staircase = {
      "NativeopsStaircaseFsa",
      {"seq_lens: int32", "max_skip: int32", "start_max_skip: int32", "end_max_skip: int32"},
      {"edges: int32", "weights: float", "start_end_states: int32"},
      {"with_loop: bool"}};
  staircase.define([](Shapes* shapes, Status* status) {
    inferring(status, [&] {
      set_output_shape(shapes, 0, {4, kUnknown});
      set_output_shape(shapes, 1, {kUnknown});
      set_output_shape(shapes, 2, {2, input_shape(shapes, 0, 1)[0]});
    });
  });
  staircase.add_kernel<StaircaseFsa>("CPU");
}

}  // namespace nops::shim::tf
