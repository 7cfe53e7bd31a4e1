// Contexts, versions and error reporting.
#include <omp.h>

#include <thread>

#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

nops_context_info describe(const nops_context* context) {
  auto info = zeroed<nops_context_info>();
  require_ok(nops_context_describe(context, &info));
  return info;
}

void expect_no_context(const nops_context_options& options, nops_status status,
                       const Words& words) {
  nops_context* context = nullptr;
  expect_error(nops_context_create(&options, &context), status, words);
  CHECK(context == nullptr);
}

TEST_CASE("api: a context describes what it runs on", "[api]") {
  for (const Backend& backend : lstm_backends()) {
    INFO(backend.name);
    const Context context = make_context(backend.options);
    const nops_context_info info = describe(context.get());
    CHECK(info.backend == backend.options.backend);
    CHECK(info.simd == backend.options.simd);
    CHECK(info.threads == backend.options.threads);
    CHECK_FALSE(std::string(info.device_name).empty());
    CHECK(std::string(info.blas).find("BLAS") != std::string::npos);
    if (backend.on_cpu()) CHECK(backend.name.starts_with(info.device_name));
  }
}

TEST_CASE("api: the default context takes the best path and OpenMP's threads", "[api][host]") {
  nops_context* context = nullptr;
  require_ok(nops_context_create(nullptr, &context));
  int32_t best = NOPS_SIMD_SCALAR;
  REQUIRE(nops_simd_supported(best) == 1);
  for (const int32_t simd : {NOPS_SIMD_AVX2, NOPS_SIMD_AVX512, NOPS_SIMD_NEON}) {
    if (nops_simd_supported(simd) == 1) best = simd;
  }
  CHECK(describe(context).simd == best);
  const int before = omp_get_max_threads();
  omp_set_num_threads(3);
  CHECK(describe(context).threads == 3);
  omp_set_num_threads(before);
  nops_context_destroy(context);
  nops_context_destroy(nullptr);

  // A path that is wrongly reported as missing would silently drop out of every other test.
#if defined(__x86_64__)
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma")) {
    CHECK(nops_simd_supported(NOPS_SIMD_AVX2) == 1);
  }
  if (__builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl")) {
    CHECK(nops_simd_supported(NOPS_SIMD_AVX512) == 1);
  }
#elif defined(__aarch64__)
  CHECK(best == NOPS_SIMD_NEON);
#endif
}

TEST_CASE("api: bad context options", "[api][host]") {
  using Options = nops_context_options;
  for (const auto& [name, field] : {std::pair{"backend", &Options::backend},
                                    {"simd", &Options::simd},
                                    {"threads", &Options::threads},
                                    {"lstm_path", &Options::lstm_path},
                                    {"reserved", &Options::reserved}}) {
    auto options = zeroed<Options>();
    options.*field = -1;
    expect_no_context(options, NOPS_ERROR_VALUE, {"context_create", name});
  }
  auto options = zeroed<Options>();
  options.simd = nops_simd_supported(NOPS_SIMD_NEON) == 1 ? NOPS_SIMD_AVX2 : NOPS_SIMD_NEON;
  expect_no_context(options, NOPS_ERROR_UNSUPPORTED, {});
  expect_no_context({}, NOPS_ERROR_VALUE, {"struct_size"});
  CHECK(nops_simd_supported(99) == 0);
  auto info = zeroed<nops_context_info>();
  expect_error(nops_context_create(nullptr, nullptr), NOPS_ERROR_NULL, {"context"});
  expect_error(nops_context_describe(nullptr, &info), NOPS_ERROR_NULL, {"context"});
  expect_error(nops_cuda_device_count(nullptr), NOPS_ERROR_NULL, {"count"});
}

TEST_CASE("api: asking for a GPU that is not there says why", "[api]") {
  auto options = zeroed<nops_context_options>();
  options.backend = NOPS_BACKEND_CUDA;
  int32_t count = -1;
  const nops_status status = nops_cuda_device_count(&count);
  if (status == NOPS_OK) {
    CHECK(count > 0);
    options.device = count;
    expect_no_context(options, NOPS_ERROR_NO_DEVICE, {std::to_string(count)});
    return;
  }
  const std::string why = nops_last_error();
  INFO(why);
  const auto says = [&](const char* text) { return why.find(text) != std::string::npos; };
  CHECK(count == 0);
  if (status == NOPS_ERROR_UNSUPPORTED) {
    CHECK(says("built without CUDA"));
  } else {
    CHECK(status == NOPS_ERROR_NO_DEVICE);
    CHECK((says("driver") || says("GPU")));
  }
  expect_no_context(options, status, {why.substr(why.find(": ") + 2)});
}

TEST_CASE("api: versions and the names of statuses", "[api][host]") {
  CHECK(nops_version() == std::to_string(NOPS_VERSION_MAJOR) + "." +
                              std::to_string(NOPS_VERSION_MINOR) + "." +
                              std::to_string(NOPS_VERSION_PATCH));
  std::set<std::string> names;
  for (nops_status status = -1; status <= NOPS_ERROR_INTERNAL; ++status) {
    names.insert(nops_status_name(status));
  }
  CHECK(names.size() == NOPS_ERROR_INTERNAL + 2);
  CHECK(std::string(nops_status_name(NOPS_ERROR_SHAPE)) == "NOPS_ERROR_SHAPE");
}

TEST_CASE("api: each thread has its own message, which success leaves alone", "[api][host]") {
  REQUIRE(nops_cuda_device_count(nullptr) != NOPS_OK);
  const std::string mine = nops_last_error();
  std::string at_first;
  std::string theirs;
  std::thread([&] {
    at_first = nops_last_error();
    (void)nops_context_create(nullptr, nullptr);
    theirs = nops_last_error();
  }).join();
  make_context(cpu_backend(1).options);
  CHECK(at_first.empty());
  CHECK(theirs.starts_with("context_create"));
  CHECK(nops_last_error() == mine);
}

}  // namespace
}  // namespace nops::test
