// Whether the CPU has the int8 dot products of AVX-512 VNNI or of NEON.
#pragma once

#include <sys/auxv.h>

#include <cstdlib>

namespace nops::cpu {

// With NATIVEOPS_NO_DOT_PRODUCTS set, the tests reach the code for CPUs that lack them.
inline bool has_dot_products() {
#if defined(__x86_64__)
  const auto in_cpu = [] { return __builtin_cpu_supports("avx512vnni") != 0; };
#elif defined(__aarch64__)
  const auto in_cpu = [] { return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0; };
#else
  const auto in_cpu = [] { return false; };
#endif
  static const bool found = in_cpu() && std::getenv("NATIVEOPS_NO_DOT_PRODUCTS") == nullptr;
  return found;
}

}  // namespace nops::cpu
