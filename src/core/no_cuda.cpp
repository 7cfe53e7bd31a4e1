// The CUDA entry points of a build without CUDA.
#include "src/core/backend.h"
#include "src/core/error.h"

namespace nops {
namespace {

[[noreturn]] void refuse() {
  fail(NOPS_ERROR_UNSUPPORTED,
       "this libnativeops was built without CUDA; build it where nvcc is on PATH");
}

}  // namespace

std::unique_ptr<Backend> make_cuda_backend(const nops_context_options& /*options*/) { refuse(); }
const Sizer& cuda_sizer() { refuse(); }
int32_t cuda_device_count() { refuse(); }

}  // namespace nops
