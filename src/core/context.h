// A context, and what every operation does with it.
#pragma once

#include <memory>

#include "src/core/backend.h"

struct nops_context {
  explicit nops_context(const nops_context_options& given);

  [[nodiscard]] int32_t memory() const {
    return options.backend == NOPS_BACKEND_CUDA ? NOPS_MEMORY_CUDA : NOPS_MEMORY_HOST;
  }

  nops_context_options options;
  std::unique_ptr<nops::Backend> backend;
};

namespace nops {

// The context's backend or, without a context, the one for the memory that `tensor` lives in.
const Sizer& sizer_for(const nops_context* context, const nops_tensor& tensor);

}  // namespace nops
