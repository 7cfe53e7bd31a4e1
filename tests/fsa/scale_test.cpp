// nops_scale_gradient.
#include "tests/fsa/case.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

TEST_CASE("fsa: a gradient is scaled, in place or not, and zero times anything is zero",
          "[fsa][short]") {
  Random random(1);
  Array d_loss = filled({5}, 1);
  d_loss.values = {1, -0.25, 0, kInf, kNan};
  for (const int64_t labels : {3, 700}) {
    Array unscaled = random.normals({labels < 100 ? 4 : 40, 5, labels});
    for (int64_t b = 0; b < 5; ++b) {
      unscaled(1, b, 0) = 0;
      unscaled(2, b, 2) = kNan;
    }
    Array expected = unscaled;
    for (int64_t i = 0; i < expected.size(); ++i) {
      const double factor = d_loss(i / labels % 5);
      expected(i) = factor == 0 || expected(i) == 0 ? 0 : factor * expected(i);
    }
    for (const Backend& backend : backends()) {
      const Setup setup = Setup::random(random);
      expect_equal(scale_gradient(backend, unscaled, d_loss, setup).results(), "d_scores",
                   expected);

      Call in_place = scale_gradient(backend, unscaled, d_loss, setup);
      in_place.argument("d_scores").block->store(unscaled);
      in_place.tensor("unscaled") = in_place.tensor("d_scores");
      expect_equal(in_place.results(), "d_scores", expected);
    }
  }
}

TEST_CASE("fsa: in place, a factor of 1 touches nothing", "[fsa][host]") {
  const float ones[2] = {1, 1};
  char* unmapped = host_device().allocate(0);
  auto args = zeroed<nops_scale_gradient_args>();
  args.unscaled = args.d_scores = nops_tensor3(NOPS_FLOAT32, unmapped, 3, 2, 4);
  args.d_loss = nops_tensor1(NOPS_FLOAT32, ones, 2);
  CHECK(nops_scale_gradient(make_context(cpu_backend(1).options).get(), &args) == NOPS_OK);
  host_device().release(unmapped, 0);
}

}  // namespace
}  // namespace nops::test
