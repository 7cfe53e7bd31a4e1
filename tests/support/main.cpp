#if __has_include(<catch2/catch_session.hpp>)
#include <catch2/catch_session.hpp>
#else
#define CATCH_CONFIG_RUNNER
#include "tests/support/catch.h"
#endif

#include <malloc.h>

#include <cstdlib>

int main(int argc, char** argv) {
  // The tests divide work among more threads than most machines have cores.
  setenv("NATIVEOPS_OVERSUBSCRIBE", "1", 1);
#ifdef __GLIBC__
  // Keeping freed arrays spares the harness most of its page faults.
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 512 << 20);
#endif
  Catch::Session session;
  if (const int refused = session.applyCommandLine(argc, argv)) return refused;
    // A filter that matches no test is a failure.
#if __has_include(<catch2/catch_session.hpp>)
  constexpr auto kUnmatched = Catch::WarnAbout::UnmatchedTestSpec;
#else
  constexpr auto kUnmatched = Catch::WarnAbout::NoTests;
#endif
  Catch::ConfigData& config = session.configData();
  config.warnings = static_cast<Catch::WarnAbout::What>(config.warnings | kUnmatched);
  return session.run();
}
