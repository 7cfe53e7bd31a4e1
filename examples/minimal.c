/* The CTC loss of one sequence, and its gradient: 3 frames, 3 labels, blank 0, target [1, 2]. */
#include <nativeops/nativeops.h>
#include <stdio.h>
#include <stdlib.h>

static void check(nops_status status) {
  if (status == NOPS_OK) return;
  fprintf(stderr, "%s\n", nops_last_error());
  exit(1);
}

int main(void) {
  const float logits[3][3] = {{0, 2, 0}, {1, 0, 0}, {0, 0, 2}};
  const int32_t target[2] = {1, 2};
  float loss = 0, gradient[3][3] = {{0}};

  nops_ctc_loss_args args = {.struct_size = sizeof args, .kind = NOPS_KIND_LOGITS};
  args.scores = nops_tensor3(NOPS_FLOAT32, logits, 3, 1, 3); /* (T, B, D) */
  args.targets = nops_tensor2(NOPS_INT32, target, 1, 2);
  args.loss = nops_tensor1(NOPS_FLOAT32, &loss, 1);
  args.d_scores = nops_tensor3(NOPS_FLOAT32, gradient, 3, 1, 3);

  nops_context* context;
  nops_sizes sizes;
  check(nops_context_create(NULL, &context));
  check(nops_ctc_loss_gradient_sizes(context, &args, &sizes));
  args.scratch = nops_bytes(malloc(sizes.scratch_bytes), sizes.scratch_bytes);
  check(nops_ctc_loss_gradient(context, &args));
  printf("loss %.4f, gradient of the first logit %.4f\n", loss, gradient[0][0]);

  free(args.scratch.data);
  nops_context_destroy(context);
  return 0;
}
