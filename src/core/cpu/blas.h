// OpenBLAS, for the large matrix products. A build links either openblas.cpp or no_openblas.cpp.
#pragma once

#include <string>

#include "src/core/cpu/simd_paths.h"

namespace nops::cpu {

struct Blas {
  ExternalMultiply multiply;  // null where the built-in product is to be used
  std::string description;
};

Blas blas_for(const SimdPath& path);

}  // namespace nops::cpu
