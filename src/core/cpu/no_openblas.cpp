#include "src/core/cpu/blas.h"

namespace nops::cpu {

Blas blas_for(const SimdPath& /*path*/) {
  return {nullptr, "built-in (this build has no OpenBLAS)"};
}

}  // namespace nops::cpu
