#include "src/lstm/operations.h"

#include <algorithm>
#include <array>

#include "src/core/arena.h"
#include "src/core/context.h"
#include "src/core/finite_check.h"
#include "src/core/tensor.h"
#include "src/lstm/cpu/packed.h"
#include "src/lstm/signatures.h"

namespace nops {
namespace {

GateBlocks gate_blocks(int32_t gate_order) {
  if (gate_order == NOPS_GATES_GIFO) return {.g = 0, .i = 1, .f = 2, .o = 3};
  if (gate_order == NOPS_GATES_IFGO) return {.g = 2, .i = 0, .f = 1, .o = 3};
  fail(NOPS_ERROR_VALUE, "gate_order is ", gate_order, ", expected a NOPS_GATES_* value");
}

// What the table cannot say: which arguments go together.
void check_combination(const nops_lstm_args& args, bool backward, bool packed) {
  const auto require = [](bool holds, nops_status status, const char* message) {
    if (!holds) fail(status, message);
  };
  const bool has_x = is_present(args.x);
  require(is_present(args.y), NOPS_ERROR_NULL, "y is required, but absent (its dtype is 0)");
  require(!is_present(args.mask) || !is_present(args.lengths), NOPS_ERROR_VALUE,
          "mask and lengths are both given; give one of them");
  require(!has_x || !is_present(args.z), NOPS_ERROR_VALUE,
          "z and x are both given; give one of them");
  require(has_x || args.variant != NOPS_LSTM_LOWMEM, NOPS_ERROR_NULL,
          "x is absent; the low-memory variant recomputes the gates from it, and takes no z");
  require(has_x || backward || is_present(args.z), NOPS_ERROR_NULL,
          "z and x are both absent; give one of them");
  require(packed || is_present(args.w), NOPS_ERROR_NULL,
          "w is required, but absent (its dtype is 0)");
  require(packed || !has_x || is_present(args.w_in), NOPS_ERROR_NULL,
          "w_in is absent, but x needs it");
  require(has_x || !(is_present(args.w_in) || is_present(args.b)), NOPS_ERROR_VALUE,
          "w_in and b go with x, which is absent");
  require(has_x || !(is_present(args.d_x) || is_present(args.d_w_in) || is_present(args.d_b)),
          NOPS_ERROR_VALUE, "d_x, d_w_in and d_b go with x, which is absent");
  require(!has_x || !is_present(args.d_z), NOPS_ERROR_VALUE,
          "d_z goes with z, but x is given; ask for d_x");
  require(is_present(args.w_proj) || !is_present(args.d_w_proj), NOPS_ERROR_VALUE,
          "d_w_proj goes with w_proj, which is absent");
}

// Whether h and c differ in width. A size query cannot read that from packed weights.
bool has_two_widths(const nops_lstm_args& args) {
  const nops_tensor& c = is_present(args.c_final) ? args.c_final : args.c0;
  if (!is_present(args.z) && !is_present(c)) return false;
  const int64_t cells = is_present(args.z) ? args.z.shape[2] / 4 : c.shape[1];
  return args.y.shape[2] != cells && !(is_present(args.y_final) && args.y_final.shape[1] == cells);
}

void set_visits(LstmParams& params, int64_t start, int64_t step) {
  const int64_t frames = params.frames;
  if (frames > 0 && (start < 0 || start >= frames)) {
    fail(NOPS_ERROR_INDEX, "start is ", start, ", outside 0..", frames - 1);
  }
  // Any step of T or more visits one frame. Clamping keeps the frame arithmetic from overflowing.
  const int64_t longest = std::max<int64_t>(frames, 1);
  params.step = step == 0 ? 1 : std::clamp(step, -longest, longest);
  if (frames > 0) {
    params.first_frame = params.step > 0 ? start : frames - 1 - start;
    params.visits = ceil_div(frames - start, std::abs(params.step));
  }
  // Long enough that a block has the rows for an efficient matrix product, and no longer.
  params.block_visits = 64;
  if (params.sequences >= 16) params.block_visits = 32;
  if (params.sequences >= 64) params.block_visits = 16;
}

void set_views(LstmParams& params, const nops_lstm_args& args) {
  params.z = as_frames<const float>(args.z);
  params.x = as_frames<const float>(args.x);
  params.w_in = as_matrix<const float>(args.w_in);
  params.w = as_matrix<const float>(args.w);
  params.w_proj = as_matrix<const float>(args.w_proj);
  params.y0 = as_matrix<const float>(args.y0);
  params.c0 = as_matrix<const float>(args.c0);
  params.b = as_vector<const float>(args.b);
  params.mask = as_any_frames(args.mask);
  params.lengths = as_vector<const int32_t>(args.lengths);
  params.y = as_frames<float>(args.y);
  params.y_final = as_matrix<float>(args.y_final);
  params.c_final = as_matrix<float>(args.c_final);
  params.packed = as_buffer(args.packed);
  params.saved = as_buffer(args.saved);
  params.d_y = as_frames<const float>(args.d_y);
  params.d_y_final = as_matrix<const float>(args.d_y_final);
  params.d_c_final = as_matrix<const float>(args.d_c_final);
  params.d_z = as_frames<float>(args.d_z);
  params.d_x = as_frames<float>(args.d_x);
  params.d_w_in = as_matrix<float>(args.d_w_in);
  params.d_w = as_matrix<float>(args.d_w);
  params.d_w_proj = as_matrix<float>(args.d_w_proj);
  params.d_y0 = as_matrix<float>(args.d_y0);
  params.d_c0 = as_matrix<float>(args.d_c0);
  params.d_b = as_vector<float>(args.d_b);
}

LstmParams checked_params(Signature& signature, nops_lstm_args& args, bool backward,
                          Purpose purpose, int32_t memory) {
  check_reserved(args.reserved);
  if (args.variant < NOPS_LSTM2 || args.variant > NOPS_LSTM_LOWMEM) {
    fail(NOPS_ERROR_VALUE, "variant is ", args.variant, ", expected a NOPS_LSTM* value");
  }
  LstmParams params;
  params.backward = backward;
  params.training = backward || args.training != 0;
  params.variant = static_cast<LstmVariant>(args.variant);
  params.gates = gate_blocks(args.gate_order);
  const bool packed = !backward && is_present(args.packed);
  if (packed && memory == NOPS_MEMORY_CUDA) {
    fail(NOPS_ERROR_UNSUPPORTED, "packed weights serve the CPU only; on CUDA give w");
  }
  if (packed) args.w = args.w_in = args.w_proj = {};
  if (packed && !is_present(args.x)) args.b = {};
  if (!(packed ? has_two_widths(args) : is_present(args.w_proj))) signature.rename('P', 'H');
  if (!params.training) {
    args.saved = {};
    signature.allow_in_place();
  }
  signature.check(purpose, memory);
  check_combination(args, backward, packed);

  params.has_x = is_present(args.x);
  params.has_w_proj = packed || is_present(args.w_proj);
  params.frames = signature.extent('T');
  params.sequences = signature.extent('B');
  params.cells = signature.extent('H');
  params.input_width = signature.extent('I');
  params.output_width = signature.extent('P');
  if (params.frames * params.sequences > kMaxExtent || 4 * params.cells > kMaxExtent) {
    fail(NOPS_ERROR_TOO_LARGE, "y has shape ", tuple_text(args.y.shape, 3),
         ": T B and 4H each have a limit of ", kMaxExtent);
  }
  set_visits(params, args.start, args.step);
  set_views(params, args);
  params.packed.present = packed;
  return params;
}

// signatures.h repeats this for compilers that trace symbolic shapes.
int64_t saved_bytes(const LstmParams& params) {
  if (!params.training) return 0;
  int64_t rows = params.blocks();
  if (params.variant == LstmVariant::kLstm2) rows = 5 * params.visits;
  if (params.variant == LstmVariant::kGeneric) rows += 4 * params.visits;
  return kSavedHeaderBytes + checked_product(4, rows, params.sequences, params.cells);
}

template <class Float>
cpu::LstmWeights<Float> checked_weights(const nops_context* context, Signature& signature,
                                        nops_lstm_pack_args& args, Purpose purpose) {
  if (context != nullptr && context->options.backend != NOPS_BACKEND_CPU) {
    fail(NOPS_ERROR_UNSUPPORTED, "packed weights serve the CPU only");
  }
  check_reserved(args.reserved);
  if (args.precision < NOPS_PRECISION_FLOAT32 || args.precision > NOPS_PRECISION_INT8) {
    fail(NOPS_ERROR_VALUE, "precision is ", args.precision, ", expected a NOPS_PRECISION_* value");
  }
  if (!is_present(args.w_proj)) signature.rename('P', 'H');
  signature.check(purpose);
  if (is_present(args.b) && !is_present(args.w_in)) {
    fail(NOPS_ERROR_VALUE, "b goes with w_in, which is absent");
  }
  const auto matrix = [](const nops_tensor& tensor, GateBlocks order) {
    return cpu::BlockMatrix<Float>{as_matrix<Float>(tensor), tensor.shape[0], tensor.shape[1],
                                   order};
  };
  const GateBlocks gates = gate_blocks(args.gate_order);
  return {matrix(args.w, gates), matrix(args.w_in, gates), matrix(args.w_proj, {}),
          as_vector<Float>(args.b)};
}

void run_checked(const Signature& signature, Backend& backend, const nops_lstm_args& args,
                 const LstmParams& params, Buffer scratch, void* stream) {
  const HostTensor mask(args.mask, backend, stream);
  const HostTensor lengths(args.lengths, backend, stream);
  LstmParams on_host = params;
  on_host.mask = as_any_frames(mask.get());
  on_host.lengths = as_vector<const int32_t>(lengths.get());
  const auto is_real = [&](int64_t t, int64_t b) {
    return on_host.is_visited(t) && on_host.is_real(t, b);
  };
  const auto run = [&] { backend.run({&params, 1}, scratch, stream); };
  FiniteCheck{signature, backend, stream, is_real}.around(run);
}

Signature signature_of(nops_lstm_args& args, bool backward) {
  return {signatures::kLstm.tensors, &args, backward ? 1 : 0};
}

}  // namespace

nops_sizes lstm_sizes(const nops_context* context, std::span<nops_lstm_args> directions,
                      bool backward) {
  const int32_t memory = context != nullptr ? context->memory() : directions[0].y.memory;
  std::array<LstmParams, kMostDirections> params;
  check_directions(directions.size(), [&](size_t k) {
    Signature signature = signature_of(directions[k], backward);
    params[k] = checked_params(signature, directions[k], backward, Purpose::kQuery, memory);
  });
  const Sizer& sizer = sizer_for(context, directions[0].y);
  nops_sizes sizes = sizer.scratch_sizes({params.data(), directions.size()}).as_public();
  sizes.saved_bytes = saved_bytes(params[0]);
  return sizes;
}

void lstm_run(nops_context& context, std::span<nops_lstm_args> directions, bool backward) {
  Backend& backend = *context.backend;
  std::array<LstmParams, kMostDirections> params;
  check_directions(directions.size(), [&](size_t k) {
    nops_lstm_args& args = directions[k];
    Signature signature = signature_of(args, backward);
    params[k] = checked_params(signature, args, backward, Purpose::kRun, context.memory());
    check_buffer_size("saved", args.saved, saved_bytes(params[k]));
    if (context.memory() == NOPS_MEMORY_HOST) {
      check_lengths("lengths", args.lengths, params[k].frames);
    }
    if (k > 0) signature.check_apart_from(signature_of(directions[0], backward), "the first call");
  });
  const std::span<const LstmParams> calls(params.data(), directions.size());
  const nops_lstm_args& first = directions[0];
  check_buffer_size("scratch", first.scratch, backend.scratch_sizes(calls).minimum);

  if (context.options.checked == 0) {
    return backend.run(calls, as_buffer(first.scratch), first.stream);
  }
  check_directions(directions.size(), [&](size_t k) {
    run_checked(signature_of(directions[k], backward), backend, directions[k], params[k],
                as_buffer(first.scratch), first.stream);
  });
}

nops_sizes lstm_pack_sizes(const nops_context* context, nops_lstm_pack_args& args) {
  Signature signature(signatures::kLstmPack.tensors, &args);
  nops_sizes sizes{};
  sizes.result_bytes =
      cpu::packed_bytes(checked_weights<const float>(context, signature, args, Purpose::kQuery),
                        static_cast<cpu::Precision>(args.precision));
  return sizes;
}

void lstm_pack(nops_context& context, nops_lstm_pack_args& args) {
  Signature signature(signatures::kLstmPack.tensors, &args);
  const auto weights = checked_weights<const float>(&context, signature, args, Purpose::kRun);
  const auto precision = static_cast<cpu::Precision>(args.precision);
  check_buffer_size("packed", args.packed, cpu::packed_bytes(weights, precision));
  const auto run = [&] { cpu::pack(weights, precision, as_buffer(args.packed)); };
  if (context.options.checked == 0) return run();
  FiniteCheck{signature, *context.backend, nullptr, {}}.around(run);
}

nops_sizes lstm_unpack_sizes(const nops_context* context, nops_lstm_pack_args& args) {
  Signature signature(signatures::kLstmPack.tensors, &args, 1);
  checked_weights<float>(context, signature, args, Purpose::kQuery);
  return {};
}

void lstm_unpack(nops_context& context, nops_lstm_pack_args& args) {
  Signature signature(signatures::kLstmPack.tensors, &args, 1);
  const auto weights = checked_weights<float>(&context, signature, args, Purpose::kRun);
  cpu::unpack(as_buffer(args.packed), weights);
}

}  // namespace nops
