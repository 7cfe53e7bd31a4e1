// Contexts, and what the library says of itself and of the machine.
#include "src/core/context.h"

#include "capi/boundary.h"
#include "src/core/cpu/simd_paths.h"

using nops::capi::guarded;
using nops::capi::required;

#define NOPS_TEXT(x) #x
#define NOPS_VERSION_TEXT(major, minor, patch) \
  NOPS_TEXT(major) "." NOPS_TEXT(minor) "." NOPS_TEXT(patch)

const char* nops_version() {
  return NOPS_VERSION_TEXT(NOPS_VERSION_MAJOR, NOPS_VERSION_MINOR, NOPS_VERSION_PATCH);
}

nops_status nops_context_create(const nops_context_options* options, nops_context** context) {
  return guarded("context_create", [&] {
    required(context, "context") = nullptr;
    *context = new nops_context(options == nullptr ? nops_context_options{}
                                                   : nops::capi::own_copy(options, "options"));
  });
}

void nops_context_destroy(nops_context* context) { delete context; }

nops_status nops_context_describe(const nops_context* context, nops_context_info* info) {
  return guarded("context_describe", [&] {
    nops_context_info all{};
    all.struct_size = nops::capi::checked_struct_size(info, "info");
    required(context, "context").backend->describe(all);
    std::memcpy(info, &all, std::min<uint64_t>(all.struct_size, sizeof(all)));
  });
}

int32_t nops_simd_supported(int32_t simd) { return nops::cpu::is_supported(simd) ? 1 : 0; }

nops_status nops_cuda_device_count(int32_t* count) {
  return guarded("cuda_device_count", [&] {
    required(count, "count") = 0;
    *count = nops::cuda_device_count();
  });
}
