// Uses the C++ header as C++17. It exits with 0 if the results and the errors are right.
#include <cmath>
#include <cstdio>
#include <nativeops/nativeops.hpp>

int main() try {
  using namespace nativeops;
  Context first;
  const Context context = std::move(first);
  Workspace workspace(0);  // so that each call gets the least that it needs
  const Floats logits(3, 1, 3);
  const int32_t label = 1;
  Floats loss(1);
  auto args = make_args<nops_ctc_loss_args>();
  args.kind = NOPS_KIND_LOGITS;
  args.scores = logits.tensor();
  args.targets = view(&label, {1, 1});
  args.loss = loss.tensor();
  run(context, kCtcLoss, args, workspace);
  if (std::abs(loss[0] + std::log(6.0 / 27)) > 1e-5) return 1;  // 6 of the 27 paths spell the label

  args.loss = loss.reshape(2);
  try {
    run(context, kCtcLoss, args, workspace);
  } catch (const Error& error) {
    return error.status == NOPS_ERROR_SHAPE ? 0 : 1;
  }
  return 1;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 1;
}
