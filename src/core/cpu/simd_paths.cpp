#include "src/core/cpu/simd_paths.h"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include "src/core/error.h"

namespace nops::cpu {
namespace {

// The best first.
const SimdPath kPaths[] = {
#if defined(NOPS_HAS_AVX512)
    {NOPS_SIMD_AVX512, "avx512", avx512::kKernels},
#endif
#if defined(NOPS_HAS_AVX2)
    {NOPS_SIMD_AVX2, "avx2", avx2::kKernels},
#endif
#if defined(NOPS_HAS_NEON)
    {NOPS_SIMD_NEON, "neon", neon::kKernels},
#endif
    {NOPS_SIMD_SCALAR, "scalar", scalar::kKernels},
};

#if defined(__x86_64__)
// Older versions of Clang lack this name in __builtin_cpu_supports.
bool has_f16c() {
  unsigned eax = 0, ebx = 0, ecx = 0, edx = 0;
  return __get_cpuid(1, &eax, &ebx, &ecx, &edx) != 0 && (ecx & bit_F16C) != 0;
}

// These two list all the features in Highway's HWY_TARGET_STR for the path.
bool has_avx2() {
  __builtin_cpu_init();
  return __builtin_cpu_supports("ssse3") && __builtin_cpu_supports("sse4.1") &&
         __builtin_cpu_supports("sse4.2") && __builtin_cpu_supports("popcnt") &&
         __builtin_cpu_supports("avx") && __builtin_cpu_supports("avx2") &&
         __builtin_cpu_supports("bmi") && __builtin_cpu_supports("bmi2") &&
         __builtin_cpu_supports("fma") && has_f16c();
}

bool has_avx512() {
  return has_avx2() && __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512vl") &&
         __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
         __builtin_cpu_supports("avx512cd");
}
#endif

bool cpu_can_run([[maybe_unused]] int32_t simd) {
#if defined(__x86_64__)
  static const bool avx2 = has_avx2(), avx512 = has_avx512();  // cpuid is slow in a virtual machine
  if (simd == NOPS_SIMD_AVX2) return avx2;
  if (simd == NOPS_SIMD_AVX512) return avx512;
#endif
  return true;
}

const SimdPath* find_path(int32_t simd) {
  for (const SimdPath& path : kPaths) {
    if ((simd == NOPS_SIMD_BEST || simd == path.simd) && cpu_can_run(path.simd)) return &path;
  }
  return nullptr;
}

}  // namespace

bool is_supported(int32_t simd) { return find_path(simd) != nullptr; }

const SimdPath& simd_path(int32_t simd) {
  const SimdPath* path = find_path(simd);
  if (path == nullptr) {
    fail(NOPS_ERROR_UNSUPPORTED, "simd is ", simd,
         ", a path that this CPU cannot run; its best is ", find_path(NOPS_SIMD_BEST)->name);
  }
  return *path;
}

}  // namespace nops::cpu
