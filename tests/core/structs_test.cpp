// Null pointers, size queries, and callers whose structs are shorter or longer than the library's.
#include <algorithm>
#include <cstring>

#include "tests/core/entry_points.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

// A struct as a caller with another header has it: `size` bytes, and then an unmapped page.
class Resized {
 public:
  Resized(const void* original, uint64_t size) : size_(size), data_(host_device().allocate(size)) {
    std::memcpy(data_, original, std::min(size, *static_cast<const uint64_t*>(original)));
    std::memcpy(data_, &size, sizeof size);
  }
  Resized(const Resized&) = delete;
  Resized& operator=(const Resized&) = delete;
  ~Resized() { host_device().release(data_, size_); }

  template <class Struct = char>
  [[nodiscard]] Struct* get() const {
    return reinterpret_cast<Struct*>(data_);
  }

 private:
  uint64_t size_;
  char* data_;
};

// The size up to the last word that is not zero.
uint64_t used_size(Call& call) {
  uint64_t words = call.struct_size() / 8;
  while (call.args<uint64_t>()[words - 1] == 0) --words;
  return 8 * words;
}

Results results_with_size(Call call, uint64_t size) {
  const Resized args(call.args(), size);
  const auto run = call.run_with;
  call.run_with = [&](nops_context* context, const void*) { return run(context, args.get()); };
  return call.results();
}

TEST_CASE("api: null pointers", "[api]") {
  for_each_call([](Call& call, const EntryPoint& entry) {
    INFO(call.origin());
    nops_sizes sizes{};
    expect_error(call.run_with(call.context(), nullptr), NOPS_ERROR_NULL, {"args"});
    expect_error(call.query_with(call.context(), nullptr, &sizes), NOPS_ERROR_NULL, {"args"});
    expect_error(call.query_with(call.context(), call.args(), nullptr), NOPS_ERROR_NULL,
                 {entry.kind == EntryPoint::Kind::kBuilder ? "counts" : "sizes"});
    if (entry.kind == EntryPoint::Kind::kOperation) {
      expect_error(call.run_with(nullptr, call.args()), NOPS_ERROR_NULL, {"context"});
    }
    CHECK(call.first_changed().empty());
  });
}

TEST_CASE("api: size queries need no data and no context", "[api]") {
  for_each_call([](Call& call, const EntryPoint& entry) {
    if (entry.kind == EntryPoint::Kind::kBuilder) return;
    INFO(call.origin());
    const nops_sizes with_data = call.sizes();
    char* unreadable = host_device().allocate(0);
    for (char* data : {unreadable, static_cast<char*>(nullptr)}) {
      for (Call::Argument& argument : call.arguments()) argument.tensor->data = data;
      const nops_sizes without = call.sizes();
      CHECK(std::memcmp(&without, &with_data, sizeof without) == 0);
    }
    host_device().release(unreadable, 0);
    nops_sizes traced;
    std::memset(&traced, 0xff, sizeof traced);
    require_ok(call.query_with(nullptr, call.args(), &traced));
    CHECK(traced.min_scratch_bytes == with_data.min_scratch_bytes);
    CHECK(traced.saved_bytes == with_data.saved_bytes);
    CHECK(Shape(traced.reserved, traced.reserved + 4) == Shape(4, 0));
  });
}

TEST_CASE("api: the minimum scratch is the same at any thread count", "[api][host]") {
  const std::vector<EntryPoint> serial = entry_points(cpu_backend(1), 4);
  const Context many = make_context(cpu_backend(200).options);
  for (const EntryPoint& entry : serial) {
    if (entry.kind != EntryPoint::Kind::kOperation) continue;
    Call call = entry.make({.scratch_share = 0});
    INFO(call.origin());
    nops_sizes sizes{};
    require_ok(call.query_with(many.get(), call.args(), &sizes));
    CHECK(sizes.min_scratch_bytes == call.sizes().min_scratch_bytes);
  }
}

TEST_CASE("api: a shorter or a longer struct gives the same results", "[api]") {
  for_each_call([](Call& call, const EntryPoint& entry) {
    const Results expected = call.results();
    expect_same_bits(results_with_size(entry.make({}), used_size(call)), expected);
    expect_same_bits(results_with_size(entry.make({}), call.struct_size() + 96), expected);
  });
}

TEST_CASE("api: the fields that a shorter struct lacks count as absent", "[api]") {
  for_each_call([](Call& call, const EntryPoint&) {
    INFO(call.origin());
    // Each required argument is read from the caller's struct, never from past its end.
    const Resized bare(call.args(), 8);
    const bool is_join = call.operation() == "join_fsas";
    const nops_status status = call.run_with(call.context(), bare.get());
    CHECK((status == NOPS_ERROR_NULL || (status == NOPS_ERROR_VALUE && !is_join)));
    const Call::Argument& last = call.arguments().back();
    const bool loses_nothing_else = std::ranges::all_of(
        call.arguments(), [&](const Call::Argument& each) { return each.tensor <= last.tensor; });
    if (last.name == "scratch" && loses_nothing_else && call.sizes().min_scratch_bytes > 0) {
      const Resized without(call.args(), reinterpret_cast<char*>(last.tensor) - call.args<char>());
      expect_error(call.run_with(call.context(), without.get()), NOPS_ERROR_NULL, {"scratch"});
    }
    CHECK(call.first_changed().empty());
  });
}

TEST_CASE("api: an unset struct_size, and fields that this version does not know", "[api]") {
  for_each_call([](Call& call, const EntryPoint&) {
    const uint64_t size = call.struct_size();
    const Resized newer(call.args(), size + 16);
    newer.get()[size + 15] = 1;
    expect_error(call.run_with(call.context(), newer.get()), NOPS_ERROR_UNSUPPORTED,
                 {"struct_size"});
    for (const uint64_t bad : {uint64_t{0}, uint64_t{4}, size - 1, ~uint64_t{0} - 7}) {
      call.struct_size() = bad;
      expect_refusal(call, NOPS_ERROR_VALUE, {"struct_size"});
    }
  });
}

TEST_CASE("api: shorter context options and context info", "[api][host]") {
  auto options = zeroed<nops_context_options>();
  options.simd = NOPS_SIMD_SCALAR;
  options.threads = 3;
  options.reserved = 1;  // beyond what the caller's struct has
  const Resized older(&options, offsetof(nops_context_options, device));
  const Context context = make_context(*older.get<nops_context_options>());

  const auto full = zeroed<nops_context_info>();
  const Resized shorter(&full, offsetof(nops_context_info, device_name));
  auto* info = shorter.get<nops_context_info>();
  require_ok(nops_context_describe(context.get(), info));
  CHECK(info->struct_size == offsetof(nops_context_info, device_name));
  CHECK(info->simd == NOPS_SIMD_SCALAR);
  CHECK(info->threads == 3);
}

}  // namespace
}  // namespace nops::test
