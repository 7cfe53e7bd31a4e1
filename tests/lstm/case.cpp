#include "tests/lstm/case.h"

#include <algorithm>
#include <cmath>

#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

Array random_mask(Random& random, int64_t frames, int64_t sequences) {
  Array mask = filled({frames, sequences}, 0, random.pick({NOPS_FLOAT32, NOPS_INT32, NOPS_UINT8}));
  // Any non-zero value marks a real frame; these two vanish if read as another type.
  const double odd = mask.dtype == NOPS_FLOAT32 ? -0.25 : mask.dtype == NOPS_INT32 ? 256 : 2;
  const double density = random.pick({2, 7, 9, 10}) / 10.0;
  for (int64_t b = 0; b < sequences; ++b) {
    const int64_t first = random.chance(0.3) ? random.between(0, frames) : 0;
    for (int64_t t = first; t < frames; ++t) {
      if (random.chance(density)) mask(t, b) = random.chance(0.8) ? 1 : odd;
    }
  }
  return mask;
}

// What forward and backward have in common.
nops_lstm_args& place_common(Call& call, const LstmCase& lstm, bool with_weights) {
  auto& args = *call.args<nops_lstm_args>();
  args.variant = lstm.variant;
  args.gate_order = lstm.gate_order;
  args.start = lstm.start;
  args.step = lstm.step;
  args.stream = call.device().stream();
  call.input("x", args.x, lstm.x, Strides::kUnitLast);
  if (with_weights) {
    call.input("w_in", args.w_in, lstm.w_in, Strides::kMatrix);
    call.input("b", args.b, lstm.b, Strides::kUnitLast);
    call.input("w", args.w, lstm.w, Strides::kMatrix);
    call.input("w_proj", args.w_proj, lstm.w_proj, Strides::kMatrix);
  }
  call.input("y0", args.y0, lstm.y0, Strides::kUnitLast);
  call.input("mask", args.mask, lstm.mask);
  call.input("lengths", args.lengths, lstm.lengths);
  return args;
}

}  // namespace

std::vector<int64_t> LstmCase::live_frames(int64_t sequence) const {
  std::vector<int64_t> live;
  for (int64_t t = step < 0 ? frames() - 1 - start : start; t >= 0 && t < frames();
       t += step == 0 ? 1 : step) {
    const bool padding = (mask.present() && mask(t, sequence) == 0) ||
                         (lengths.present() && static_cast<double>(t) >= lengths(sequence));
    if (!padding) live.push_back(t);
  }
  return live;
}

void LstmCase::fill_skipped(Array& array, double value) const {
  if (!array.present()) return;
  for (int64_t b = 0; b < sequences(); ++b) {
    std::vector<bool> live(frames());
    for (const int64_t t : live_frames(b)) live[t] = true;
    for (int64_t t = 0; t < frames(); ++t) {
      for (int64_t k = 0; k < array.shape[2] && !live[t]; ++k) array(t, b, k) = value;
    }
  }
}

LstmCase LstmCase::only(int64_t b) const {
  LstmCase one = *this;
  for (Array* array : {&one.z, &one.x, &one.mask, &one.d_y}) *array = array->slice(1, b, 1);
  for (Array* array : {&one.y0, &one.c0, &one.lengths, &one.d_y_final, &one.d_c_final}) {
    *array = array->slice(0, b, 1);
  }
  return one;
}

LstmCase LstmCase::part(int64_t first_frame, int64_t count) const {
  LstmCase some = *this;
  for (Array* array : {&some.z, &some.x, &some.mask, &some.d_y}) {
    *array = array->slice(0, first_frame, count);
  }
  for (double& length : some.lengths.values) {
    length = std::clamp<double>(length - first_frame, 0, count);
  }
  return some;
}

std::string LstmCase::describe() const {
  const char* const names[] = {"lstm2", "generic", "lowmem"};
  return std::string(names[variant]) + (has_x() ? ", x " : ", z ") + to_text(input().shape) +
         ", H " + std::to_string(cells()) +
         (w_proj.present() ? ", P " + std::to_string(output_width()) : "") + ", start " +
         std::to_string(start) + ", step " + std::to_string(step) +
         (gate_order == NOPS_GATES_IFGO ? ", ifgo" : "") + (mask.present() ? ", mask" : "") +
         (lengths.present() ? ", lengths" : "");
}

LstmCase full_lstm(Random& random, int32_t variant, LstmShape shape) {
  if (variant == NOPS_LSTM_LOWMEM && shape.input_width == 0) shape.input_width = 3;
  const auto [frames, sequences, cells, width, projection] = shape;
  const int64_t outputs = projection < 0 ? cells : projection;
  LstmCase lstm;
  lstm.variant = variant;
  if (width > 0) {
    lstm.x = random.normals({frames, sequences, width});
    lstm.w_in = random.normals({width, 4 * cells}, 1 / std::sqrt(std::max(width, cells)));
    lstm.b = random.normals({4 * cells}, 0.5);
  } else {
    lstm.z = random.normals({frames, sequences, 4 * cells});
  }
  lstm.w = random.normals({outputs, 4 * cells}, 1 / std::sqrt(outputs));
  if (projection >= 0) lstm.w_proj = random.normals({cells, outputs}, 1 / std::sqrt(cells));
  lstm.d_y = random.normals({frames, sequences, outputs});
  lstm.y0 = random.normals({sequences, outputs});
  lstm.c0 = random.normals({sequences, cells});
  lstm.d_y_final = random.normals({sequences, outputs});
  lstm.d_c_final = random.normals({sequences, cells});
  return lstm;
}

LstmCase varied_lstm(Random& random, int32_t variant, LstmShape shape) {
  LstmCase lstm = full_lstm(random, variant, shape);
  lstm.gate_order = random.pick({NOPS_GATES_GIFO, NOPS_GATES_IFGO});
  lstm.step = random.pick({0, 1, 1, 1, -1, -1, -1, 2, -3});
  if (shape.frames > 0 && random.chance(0.25)) lstm.start = random.between(0, shape.frames - 1);
  const int32_t padding = random.between(0, 4);
  if (padding >= 3) {
    lstm.mask = random_mask(random, shape.frames, shape.sequences);
  } else if (padding >= 1) {
    lstm.lengths = random.integers({shape.sequences}, 0, shape.frames);
    if (shape.sequences > 0 && padding == 1) {
      lstm.lengths(random.between(0, shape.sequences - 1)) = static_cast<double>(shape.frames);
    }
  }
  for (Array* optional : {&lstm.b, &lstm.y0, &lstm.c0, &lstm.d_y_final, &lstm.d_c_final}) {
    if (random.chance(0.3)) *optional = {};
  }
  if (shape.frames < 20 && random.chance(0.1)) lstm.d_y = {};
  lstm.fill_skipped(lstm.input(), random.chance(0.8) ? kNan : kInf);
  lstm.fill_skipped(lstm.d_y, kNan);
  return lstm;
}

Call lstm_forward(const Backend& backend, const LstmCase& lstm, bool training, const Setup& setup,
                  const Bytes& packed) {
  Call call("lstm_forward", backend, setup, nops_lstm_forward_sizes, nops_lstm_forward);
  nops_lstm_args& args = place_common(call, lstm, packed.empty());
  args.training = training ? 1 : 0;
  if (!packed.empty()) call.input_buffer("packed", args.packed, packed);
  call.input("z", args.z, lstm.z, Strides::kUnitLast);
  call.input("c0", args.c0, lstm.c0, Strides::kUnitLast);
  call.output("y", args.y, {lstm.frames(), lstm.sequences(), lstm.output_width()},
              Strides::kUnitLast);
  call.output("y_final", args.y_final, {lstm.sequences(), lstm.output_width()}, Strides::kUnitLast);
  call.output("c_final", args.c_final, {lstm.sequences(), lstm.cells()}, Strides::kUnitLast);
  if (training) call.output_buffer("saved", args.saved, call.sizes().saved_bytes);
  call.scratch(args.scratch);
  return call;
}

Call lstm_backward(const Backend& backend, const LstmCase& lstm, const Results& forward,
                   const Setup& setup) {
  Call call("lstm_backward", backend, setup, nops_lstm_backward_sizes, nops_lstm_backward);
  nops_lstm_args& args = place_common(call, lstm, true);
  args.training = 1;
  call.input("y", args.y, forward["y"], Strides::kUnitLast);
  call.input_buffer("saved", args.saved, forward.buffer);
  call.input("d_y", args.d_y, lstm.d_y, Strides::kUnitLast);
  call.input("d_y_final", args.d_y_final, lstm.d_y_final, Strides::kUnitLast);
  call.input("d_c_final", args.d_c_final, lstm.d_c_final, Strides::kUnitLast);
  if (lstm.has_x()) {
    call.output("d_x", args.d_x, lstm.x.shape, Strides::kUnitLast);
    call.output("d_w_in", args.d_w_in, lstm.w_in.shape, Strides::kMatrix);
    call.output("d_b", args.d_b, {4 * lstm.cells()}, Strides::kUnitLast);
  } else {
    call.output("d_z", args.d_z, lstm.z.shape, Strides::kUnitLast);
  }
  call.output("d_w", args.d_w, lstm.w.shape, Strides::kMatrix);
  if (lstm.w_proj.present()) {
    call.output("d_w_proj", args.d_w_proj, lstm.w_proj.shape, Strides::kMatrix);
  }
  call.output("d_y0", args.d_y0, {lstm.sequences(), lstm.output_width()}, Strides::kUnitLast);
  call.output("d_c0", args.d_c0, {lstm.sequences(), lstm.cells()}, Strides::kUnitLast);
  call.scratch(args.scratch);
  return call;
}

Call lstm_pack(const Backend& backend, const LstmCase& lstm, const Setup& setup) {
  Call call("lstm_pack", backend, setup, nops_lstm_pack_sizes, nops_lstm_pack);
  auto& args = *call.args<nops_lstm_pack_args>();
  args.gate_order = lstm.gate_order;
  call.input("w", args.w, lstm.w, Strides::kMatrix);
  call.input("w_in", args.w_in, lstm.w_in, Strides::kMatrix);
  call.input("b", args.b, lstm.b, Strides::kUnitLast);
  call.input("w_proj", args.w_proj, lstm.w_proj, Strides::kMatrix);
  call.output_buffer("packed", args.packed, call.sizes().result_bytes);
  return call;
}

Call lstm_unpack(const Backend& backend, const LstmCase& lstm, const Bytes& packed,
                 const Setup& setup) {
  Call call("lstm_unpack", backend, setup, nops_lstm_unpack_sizes, nops_lstm_unpack);
  auto& args = *call.args<nops_lstm_pack_args>();
  args.gate_order = lstm.gate_order;
  call.input_buffer("packed", args.packed, packed);
  call.output("w", args.w, lstm.w.shape, Strides::kMatrix);
  if (lstm.w_in.present()) call.output("w_in", args.w_in, lstm.w_in.shape, Strides::kMatrix);
  if (lstm.b.present()) call.output("b", args.b, lstm.b.shape, Strides::kUnitLast);
  if (lstm.w_proj.present())
    call.output("w_proj", args.w_proj, lstm.w_proj.shape, Strides::kMatrix);
  return call;
}

std::pair<Results, Results> run_together(Call first, Call second) {
  auto& args = *first.args<nops_lstm_args>();
  args.other_direction = second.args<nops_lstm_args>();
  first.arguments().pop_back();  // its scratch, which now has to serve both
  args.scratch = second.args<nops_lstm_args>()->scratch = {};
  first.scratch(args.scratch);
  const Results of_first = first.results();
  second.run_with = [](nops_context*, const void*) { return NOPS_OK; };
  return {of_first, second.results()};
}

Results train_lstm(const Backend& backend, const LstmCase& lstm, const Setup& setup) {
  Results forward = lstm_forward(backend, lstm, true, setup).results();
  Results both = lstm_backward(backend, lstm, forward, setup).results();
  both.origin = forward.origin + ", then " + both.origin;
  both.arrays.merge(forward.arrays);
  return both;
}

void expect_lstm(const LstmCase& lstm, const Results& actual, const Results& reference) {
  INFO(lstm.describe());
  // Forward's outputs come last in the map, and their faults explain backward's.
  for (auto entry = actual.arrays.rbegin(); entry != actual.arrays.rend(); ++entry) {
    const auto& [name, array] = *entry;
    expect_norm(actual, name, reference[name], 1e-5);
    if (array.shape.size() != 3) continue;
    Array zeroed_padding = array;
    lstm.fill_skipped(zeroed_padding, 0);
    expect_equal(actual, name, zeroed_padding);
  }
}

void check_lstm(const LstmCase& lstm, const Setup& setup) {
  INFO(lstm.describe());
  const Results reference = reference_lstm(lstm);
  for (const Backend& backend : lstm_backends()) {
    expect_lstm(lstm, train_lstm(backend, lstm, setup), reference);
  }
}

}  // namespace nops::test
