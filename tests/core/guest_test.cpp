// The library as a guest in another's process: threads, fork, floating-point mode and OpenMP.
#include <omp.h>
#include <sys/wait.h>
#include <unistd.h>

#include <cfenv>
#include <thread>

#include "tests/core/entry_points.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

#if defined(__x86_64__)
#include <xmmintrin.h>
#endif

namespace nops::test {
namespace {

// Large enough that a call uses its threads.
int32_t busy_scale() { return slow_backends() ? 3 : 10; }

std::vector<EntryPoint> operations(const Backend& backend) {
  std::vector<EntryPoint> all = entry_points(backend, backend.device->slow() ? 1 : busy_scale());
  std::erase_if(all,
                [](const EntryPoint& entry) { return entry.kind == EntryPoint::Kind::kBuilder; });
  return all;
}

// Where threads divide the work differently, sums of floats come out a little differently.
void expect_same_results(const Results& actual, const Results& expected) {
  for (const auto& [name, array] : expected.arrays) expect_close(actual, name, array, 1e-4, 1e-4);
}

// The control register of the floating-point unit, without the flags of past exceptions.
#if defined(__x86_64__)
constexpr uint64_t kFlushDenormals = 0x8040;
uint64_t float_mode() { return _mm_getcsr() & ~0x3fU; }
void set_float_mode(uint64_t mode) { _mm_setcsr(mode); }
#elif defined(__aarch64__)
constexpr uint64_t kFlushDenormals = 1 << 24;
uint64_t float_mode() {
  uint64_t mode = 0;
  asm volatile("mrs %0, fpcr" : "=r"(mode));
  return mode;
}
void set_float_mode(uint64_t mode) { asm volatile("msr fpcr, %0" : : "r"(mode)); }
#else
constexpr uint64_t kFlushDenormals = 0;
uint64_t float_mode() { return std::fegetround(); }
void set_float_mode(uint64_t mode) { std::fesetround(static_cast<int>(mode)); }
#endif

// OpenMP keeps its workers, and they their modes, while the team's size stays the same.
constexpr int kTeam = 2;
std::vector<uint64_t> on_each_worker(const std::function<uint64_t()>& body) {
  std::vector<uint64_t> answers(kTeam);
#pragma omp parallel num_threads(kTeam)
  answers[omp_get_thread_num()] = body();
  return answers;
}

TEST_CASE("guest: every worker keeps its floating-point mode, which alters no result",
          "[api][host]") {
  const uint64_t standard = float_mode();
  for (const EntryPoint& entry : operations(cpu_backend(kTeam))) {
    const Results expected = entry.make({}).results();
    CHECK(on_each_worker(float_mode) == std::vector<uint64_t>(kTeam, standard));
    for (const int flushing_worker : {0, 1}) {
      Call call = entry.make({});
      const std::vector<uint64_t> before = on_each_worker([&] {
        if (omp_get_thread_num() == flushing_worker) set_float_mode(standard | kFlushDenormals);
        std::fesetround(omp_get_thread_num() == flushing_worker ? FE_UPWARD : FE_TOWARDZERO);
        return float_mode();
      });
      const Results results = call.results();
      const std::vector<uint64_t> after = on_each_worker([&] {
        const uint64_t mode = float_mode();
        std::fesetround(FE_TONEAREST);
        set_float_mode(standard);
        return mode;
      });
      INFO(call.origin());
      CHECK(after == before);
      expect_same_bits(results, expected);
    }
  }
}

TEST_CASE("guest: OpenMP's settings stay as they were", "[api][host]") {
  const auto settings = [] {
    omp_sched_t schedule{};
    int chunk = 0;
    omp_get_schedule(&schedule, &chunk);
    return std::vector<int>{omp_get_max_threads(), omp_get_dynamic(), omp_get_max_active_levels(),
                            static_cast<int>(schedule), chunk};
  };
  const int threads_before = omp_get_max_threads();
  omp_set_num_threads(7);
  const std::vector<int> before = settings();
  for (const int32_t threads : {0, 1, 2}) {
    for (const EntryPoint& entry : operations(cpu_backend(threads))) {
      INFO(entry.make({}).results().origin);
      CHECK(settings() == before);
    }
  }
  omp_set_num_threads(threads_before);
}

TEST_CASE("guest: a call gets by with fewer threads than it asks for", "[api][host]") {
  // Inside a parallel region OpenMP grants a team of one.
  for (const EntryPoint& entry : operations(cpu_backend(4))) {
    Call calls[kTeam] = {entry.make({}), entry.make({})};
    const std::vector<uint64_t> statuses =
        on_each_worker([&] { return calls[omp_get_thread_num()].run(); });
    REQUIRE(statuses == std::vector<uint64_t>(kTeam, NOPS_OK));
    const Results expected = entry.make({}).results();
    for (Call& call : calls) {
      call.run_with = [](nops_context*, const void*) { return NOPS_OK; };  // it has run already
      expect_same_results(call.results(), expected);
    }
  }
}

TEST_CASE("guest: two threads with the same inputs get the bits of a serial run", "[api]") {
  for (const Backend& backend : backends()) {
    if (backend.options.threads > 2 || backend.options.simd == NOPS_SIMD_SCALAR) continue;
    for (const EntryPoint& entry : operations(backend)) {
      if (entry.kind != EntryPoint::Kind::kOperation) continue;
      const Results serial = entry.make({}).results();
      Call first = entry.make({});
      Call second = entry.make({});
      for (Call::Argument& argument : second.arguments()) {
        if (!argument.is_written()) *argument.tensor = first.tensor(argument.name);
      }
      nops_status statuses[2] = {};
      const auto repeat = [&](Call* call, nops_status* status) {
        for (int n = 0; n < 3 && *status == NOPS_OK; ++n) *status = call->run();
      };
      std::thread other(repeat, &second, &statuses[1]);
      repeat(&first, &statuses[0]);
      other.join();
      REQUIRE((statuses[0] == NOPS_OK && statuses[1] == NOPS_OK));
      for (Call* call : {&first, &second}) {
        call->run_with = [](nops_context*, const void*) { return NOPS_OK; };
        expect_same_bits(call->results(), serial);
      }
    }
  }
}

TEST_CASE("guest: calls work in the child of a fork", "[api][host]") {
  for (const EntryPoint& entry : operations(cpu_backend(2))) {
    const Results expected = entry.make({}).results();
    Call inherited = entry.make({});
    INFO(inherited.origin());
    const pid_t child = fork();
    REQUIRE(child >= 0);
    if (child == 0) {
      alarm(120);  // a deadlock would otherwise never end
      bool same = true;
      try {
        for (const Results& results : {inherited.results(), entry.make({}).results()}) {
          for (const auto& [name, array] : expected.arrays) {
            for (int64_t i = 0; i < array.size(); ++i) {
              const double value = results[name](i);
              same = same && (value == array(i) || std::abs(value - array(i)) < 1e-3);
            }
          }
        }
      } catch (const std::exception&) {
        same = false;
      }
      _exit(same ? 0 : 1);
    }
    int status = -1;
    REQUIRE(waitpid(child, &status, 0) == child);
    REQUIRE(status == 0);
  }
}

}  // namespace
}  // namespace nops::test
