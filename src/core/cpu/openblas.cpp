// The library's private copy of OpenBLAS, which scripts/isolate-openblas makes.
//
// That copy takes its work buffers from this file. OpenBLAS's own allocator has a fixed table that
// many callers overflow, retries for ever when memory is short, and unmaps the buffers at exit
// while other threads still use them.

// The names in the private copy, which cannot clash with a host's OpenBLAS.
#define cblas_sgemm nativeops_cblas_sgemm
#define openblas_get_config nativeops_openblas_get_config
#define openblas_get_corename nativeops_openblas_get_corename

#include <cblas.h>
#include <strings.h>
#include <sys/mman.h>

#include <array>
#include <atomic>
#include <initializer_list>

#include "src/core/cpu/blas.h"
#include "src/core/cpu/memory_limit.h"
#include "src/core/error.h"

namespace nops::cpu {
namespace {

// OpenBLAS packs a few MiB of one factor into its buffer, and up to about 1,000 floats for each row
// of the result. So many rows use a third of the buffer at most; the rest never becomes resident.
constexpr int64_t kMostRows = 4096;
constexpr size_t kBufferBytes = size_t{64} << 20;

// Buffers between two products. There is no lock, so that a fork cannot inherit one.
std::array<std::atomic<void*>, 256> idle_buffers;
thread_local void* current_buffer = nullptr;

// Null if there is no memory.
void* take_buffer() {
  for (std::atomic<void*>& idle : idle_buffers) {
    if (void* buffer = idle.exchange(nullptr)) return buffer;
  }
  void* buffer = mmap(nullptr, kBufferBytes, PROT_READ | PROT_WRITE,
                      MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return buffer == MAP_FAILED ? nullptr : buffer;
}

void give_back(void* buffer) {
  for (std::atomic<void*>& idle : idle_buffers) {
    void* empty = nullptr;
    if (idle.compare_exchange_strong(empty, buffer)) return;
  }
  munmap(buffer, kBufferBytes);
}

// How cblas_sgemm, called row-major, takes a matrix with `columns` columns.
struct Operand {
  Operand(Matrix<const float> matrix, int64_t columns)
      : is_row_major(matrix.column_stride == 1 && matrix.row_stride >= columns),
        leading(static_cast<blasint>(is_row_major ? matrix.row_stride : matrix.column_stride)) {}
  [[nodiscard]] CBLAS_TRANSPOSE form() const { return is_row_major ? CblasNoTrans : CblasTrans; }
  bool is_row_major;
  blasint leading;
};

bool openblas_multiply(const Product& p) {
  if (p.c.column_stride != 1) return openblas_multiply(p.transposed());
  // Under a limit, the address space is left to the host.
  if (memory_is_limited()) return false;
  current_buffer = take_buffer();
  if (current_buffer == nullptr) return false;
  const Operand a(p.a, p.depth);
  const Operand b(p.b, p.columns);
  for (int64_t row = 0; row < p.rows; row += kMostRows) {
    cblas_sgemm(CblasRowMajor, a.form(), b.form(),
                static_cast<blasint>(std::min(kMostRows, p.rows - row)),
                static_cast<blasint>(p.columns), static_cast<blasint>(p.depth), 1.0F, p.a.row(row),
                a.leading, p.b.data, b.leading, p.accumulate ? 1.0F : 0.0F, p.c.row(row),
                static_cast<blasint>(std::max(p.c.row_stride, p.columns)));
  }
  give_back(current_buffer);
  return true;
}

// On a CPU newer than itself, OpenBLAS falls back to SSE kernels. A forced AVX2 path must not use
// its AVX-512 ones either.
bool core_fits(const char* core, int32_t simd) {
  const auto is_one_of = [&](std::initializer_list<const char*> names) {
    return std::any_of(names.begin(), names.end(),
                       [&](const char* name) { return strcasecmp(core, name) == 0; });
  };
  if (simd == NOPS_SIMD_AVX512) return is_one_of({"SkylakeX", "Cooperlake", "SapphireRapids"});
  if (simd == NOPS_SIMD_AVX2) return is_one_of({"Haswell", "Zen"});
  return true;
}

// "OpenBLAS 0.3.21", from the front of its list of build options. OpenBLAS writes that list into a
// static buffer, so it is asked only once.
std::string_view openblas_version() {
  static const std::string_view config = openblas_get_config();
  return config.substr(0, config.find(' ', config.find(' ') + 1));
}

}  // namespace

Blas blas_for(const SimdPath& path) {
  const auto built_in = [&](const std::string& why) -> Blas {
    return {nullptr, concat("built-in (", openblas_version(), " ", why, ")")};
  };
  if (memory_is_limited()) return built_in("is not used under a memory limit");
  const char* core = openblas_get_corename();
  if (core_fits(core, path.simd)) {
    return {openblas_multiply, concat(openblas_version(), ", core ", core)};
  }
  return built_in(concat("runs core ", core, ", not ", path.name));
}

}  // namespace nops::cpu

// What the private copy calls in place of the functions with these names, less the prefix.
extern "C" {
void* nativeops_blas_memory_alloc(int /*position*/) { return nops::cpu::current_buffer; }
void nativeops_blas_memory_free(void* /*buffer*/) {}
// Each product runs on its caller's thread alone.
int nativeops_blas_thread_init() { return 0; }
int nativeops_omp_get_max_threads() { return 1; }
}
