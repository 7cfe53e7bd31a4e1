// The C boundary: no exception crosses it, and structs of any released size do.
#pragma once

#include <algorithm>
#include <cstring>

#include "nativeops/nativeops.h"
#include "src/core/error.h"

namespace nops::capi {

// Turns the exception being handled into a status and this thread's message.
nops_status report_exception(const char* operation) noexcept;

template <class Body>
nops_status guarded(const char* operation, Body&& body) noexcept {
  try {
    body();
    return NOPS_OK;
  } catch (...) {
    return report_exception(operation);
  }
}

template <class T>
T& required(T* pointer, const char* name) {
  if (pointer == nullptr) fail(NOPS_ERROR_NULL, name, " is null");
  return *pointer;
}

// The struct_size that a caller's struct starts with.
uint64_t checked_struct_size(const void* given, const char* name);

// The library's own copy of a struct that starts with its size. Fields that an older caller lacks
// are zero. A newer caller's fields must be zero, since ignoring them could change the result.
template <class Struct>
Struct own_copy(const Struct* given, const char* name = "args") {
  const uint64_t size = checked_struct_size(given, name);
  const auto* bytes = reinterpret_cast<const unsigned char*>(given);
  const uint64_t known = std::min<uint64_t>(size, sizeof(Struct));
  if (std::any_of(bytes + known, bytes + size, [](unsigned char byte) { return byte != 0; })) {
    fail(NOPS_ERROR_UNSUPPORTED, name, " has struct_size ", size, " and sets fields past the ",
         sizeof(Struct), " bytes that this version of the library knows");
  }
  Struct copy{};
  std::memcpy(&copy, bytes, known);
  return copy;
}

}  // namespace nops::capi

// Defines nops_<name> and its size query, over <family>_op_run and <family>_op_sizes.
#define NOPS_EXPORT(family, name, Args, gradient)                                              \
  nops_status nops_##name##_sizes(const nops_context* context, const Args* args,               \
                                  nops_sizes* sizes) {                                         \
    return nops::capi::guarded(#name, [&] {                                                    \
      Args copy = nops::capi::own_copy(args);                                                  \
      nops::capi::required(sizes, "sizes") = nops::family##_op_sizes(context, copy, gradient); \
    });                                                                                        \
  }                                                                                            \
  nops_status nops_##name(nops_context* context, const Args* args) {                           \
    return nops::capi::guarded(#name, [&] {                                                    \
      Args copy = nops::capi::own_copy(args);                                                  \
      nops::family##_op_run(nops::capi::required(context, "context"), copy, gradient);         \
    });                                                                                        \
  }
