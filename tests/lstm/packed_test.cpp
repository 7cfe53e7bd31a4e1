// LSTM weights that are packed once and reused.
#include "tests/lstm/case.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

Bytes pack(const Backend& backend, const LstmCase& lstm, const Setup& setup = {}) {
  return lstm_pack(backend, lstm, setup).results().buffer;
}

TEST_CASE("lstm: packed weights stand in for w, w_in and b", "[lstm][host]") {
  for (int32_t seed = 0; seed < random_cases(48); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const LstmCase lstm =
        varied_lstm(random, kVariants[seed % 3],
                    {random.pick({0, 1, 1, 5, 70}), random.pick({1, 1, 2, 7, 13}),
                     random.pick({2, 7, 16, 17, 33, 65}), random.pick({0, 1, 8, 37})});
    const Setup setup = Setup::random(random);
    const Results reference = reference_lstm(lstm);
    const Bytes packed = pack(cpu_backend(1), lstm, setup);  // for every SIMD path
    for (const Backend& backend : backends()) {
      if (!backend.on_cpu()) continue;
      expect_lstm(lstm, lstm_forward(backend, lstm, false, setup, packed).results(), reference);
      const Results forward = lstm_forward(backend, lstm, true, setup, packed).results();
      expect_lstm(lstm, lstm_backward(backend, lstm, forward, setup).results(), reference);
    }
  }
}

TEST_CASE("lstm: one frame at a time with packed weights equals one long call", "[lstm][host]") {
  Random random(1);
  for (const LstmShape shape : {LstmShape{6, 1, 40}, {6, 3, 21, 9}, {3, 1, 400, 50}}) {
    const LstmCase lstm = full_lstm(random, NOPS_LSTM2, shape);
    const Results reference = reference_lstm(lstm);
    for (const Backend& backend : backends()) {
      if (!backend.on_cpu()) continue;
      const Bytes packed = pack(backend, lstm);
      Results state{"", {{"y_final", lstm.y0}, {"c_final", lstm.c0}}, {}};
      for (int64_t t = 0; t < shape.frames; ++t) {
        LstmCase frame = lstm.part(t, 1);
        frame.y0 = state["y_final"];
        frame.c0 = state["c_final"];
        state = lstm_forward(backend, frame, false, {}, packed).results();
        expect_norm(state, "y", reference["y"].slice(0, t, 1), 1e-5);
      }
      expect_norm(state, "c_final", reference["c_final"], 1e-5);
    }
  }
}

TEST_CASE("lstm: a few rows, for which nothing is packed", "[lstm][host]") {
  for (int32_t seed = 0; seed < random_cases(36); ++seed) {
    CAPTURE(seed);
    Random random(seed);
    const LstmShape shape = {random.between(1, 2), random.between(1, 2),
                             random.pick({1, 7, 16, 17, 65}), random.pick({0, 1, 16, 37}),
                             random.pick({-1, -1, 9})};
    const LstmCase lstm = varied_lstm(random, kVariants[seed % 3], shape);
    const Setup setup = Setup::random(random);
    // With one input, d_x may be a single sum that cancels, and so has no relative accuracy.
    if (shape.input_width != 1) check_lstm(lstm, setup);
    for (const Backend& backend : backends()) {
      expect_lstm(lstm, lstm_forward(backend, lstm, false, setup).results(), reference_lstm(lstm));
    }
  }
}

TEST_CASE("lstm: packed weights that do not fit the call are refused", "[lstm]") {
  Random random(2);
  const LstmCase lstm = full_lstm(random, NOPS_LSTM2, {3, 2, 20, 4});
  for (const Backend& backend : kernel_backends()) {
    const Backend packer = backend.on_cpu() ? backend : cpu_backend(1);
    const auto expect_refused = [&](const Bytes& packed, nops_status status = NOPS_ERROR_BUFFER) {
      Call call = lstm_forward(backend, lstm, false);
      call.input_buffer("packed", call.args<nops_lstm_args>()->packed, packed);
      expect_refusal(call, backend.on_cpu() ? status : NOPS_ERROR_UNSUPPORTED, {"packed"});
    };
    const Bytes good = pack(packer, lstm);
    expect_refused(Bytes(good.size()));
    expect_refused({good.begin(), good.begin() + 8});
    expect_refused({good.begin(), good.end() - 256});
    LstmCase other_order = lstm;
    other_order.gate_order = NOPS_GATES_IFGO;
    expect_refused(pack(packer, other_order), NOPS_ERROR_VALUE);
    for (const LstmShape shape : {LstmShape{1, 1, 21, 4}, {1, 1, 20, 5}, {1, 1, 20, 0}}) {
      expect_refused(pack(packer, full_lstm(random, NOPS_LSTM2, shape)),
                     shape.input_width == 0 ? NOPS_ERROR_VALUE : NOPS_ERROR_SHAPE);
    }
    for (const size_t field : {16, 24, 32, 52, 56}) {  // the header's sizes, precision and end
      Bytes damaged = good;
      damaged[field + 3] = Bytes::value_type{0x80};
      expect_refused(damaged);
    }
  }
}

TEST_CASE("lstm: a call may give the bias that packed weights lack", "[lstm][host]") {
  Random random(3);
  const LstmCase lstm = full_lstm(random, NOPS_LSTM2, {3, 2, 20, 4});
  LstmCase without = lstm;
  without.b = {};
  Call call = lstm_forward(cpu_backend(1), lstm, false, {}, pack(cpu_backend(1), without));
  call.input("b", call.args<nops_lstm_args>()->b, lstm.b, Strides::kUnitLast);
  expect_lstm(lstm, call.results(), reference_lstm(lstm));
}

}  // namespace
}  // namespace nops::test
