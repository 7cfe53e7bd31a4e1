/* Usage: unload LIBRARY
 * A host without OpenMP of its own loads the library, makes a threaded call, and unloads it while
 * OpenMP's workers are still spinning. */
#define _DEFAULT_SOURCE
#include <dlfcn.h>
#include <nativeops/nativeops.h>
#include <stdlib.h>
#include <unistd.h>

#define FIND(name) (__extension__(__typeof__(&name)) dlsym(library, #name))

enum { T = 20, B = 16, H = 64 };
static float z[T][B][4 * H], w[H][4 * H], y[T][B][H];

int main(int argc, char** argv) {
  void* library = argc == 2 ? dlopen(argv[1], RTLD_NOW) : NULL;
  if (library == NULL) return 2;
  nops_lstm_args args = {.struct_size = sizeof args};
  args.z = FIND(nops_tensor3)(NOPS_FLOAT32, z, T, B, 4 * H);
  args.w = FIND(nops_tensor2)(NOPS_FLOAT32, w, H, 4 * H);
  args.y = FIND(nops_tensor3)(NOPS_FLOAT32, y, T, B, H);

  const nops_context_options options = {.struct_size = sizeof options, .threads = 2};
  nops_context* context = NULL;
  nops_sizes sizes;
  if (FIND(nops_context_create)(&options, &context) != NOPS_OK) return 3;
  if (FIND(nops_lstm_forward_sizes)(context, &args, &sizes) != NOPS_OK) return 4;
  args.scratch = FIND(nops_bytes)(malloc(sizes.scratch_bytes), sizes.scratch_bytes);
  const nops_status status = FIND(nops_lstm_forward)(context, &args);
  FIND(nops_context_destroy)(context);
  free(args.scratch.data);
  if (dlclose(library) != 0) return 5;
  usleep(200000);
  return status;
}
