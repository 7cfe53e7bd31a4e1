// A seeded fuzzer of the C API. It changes shapes, strides, indices, values and options of valid
// calls. A changed tensor gets new memory that fits it exactly, so any access outside it faults;
// only sizes that no memory could have are left to point at the old.
#include <algorithm>
#include <cfloat>
#include <cstring>

#include "tests/core/entry_points.h"
#include "tests/support/catch.h"
#include "tests/support/expect.h"

namespace nops::test {
namespace {

class Fuzzer {
 public:
  Fuzzer(Call& call, const EntryPoint& entry, Random& random)
      : call_(call), entry_(entry), random_(random) {}

  void mutate() {
    auto& arguments = call_.arguments();
    Call::Argument& argument = arguments[random_.between(0, std::ssize(arguments) - 1)];
    const int32_t way = random_.between(0, 11);
    if (way == 0) {
      change_option();
    } else if (way == 1) {
      change_everywhere();
    } else if (spoiled_.contains(argument.name)) {
      return;
    } else if (way == 2) {
      spoil(argument);
    } else if (argument.is_buffer()) {
      shrink(argument);
    } else if (way < 7) {
      reshape(argument);
    } else if (!argument.is_written()) {
      fill(argument, argument.block->load(), 0.1);
    }
  }

 private:
  [[nodiscard]] bool on_host() const { return call_.device().memory() == NOPS_MEMORY_HOST; }

  int32_t odd_integer() {
    return random_.pick({0, 0, 1, 1, 2, 3, 4, 5, 6, 7, -1, -2, 100, INT32_MAX, INT32_MIN});
  }

  void change_option() {
    if (entry_.scalar_words == 0) return;
    const int32_t value = odd_integer();
    std::memcpy(call_.args<char>() + 8 + 4 * random_.between(0, entry_.scalar_words - 1), &value,
                4);
  }

  // Stores `values`, a share of them replaced.
  void fill(Call::Argument& argument, Array values, double share) {
    const double odd_floats[] = {0, 1, -1, kNan, kInf, -kInf, FLT_MAX, -FLT_MAX, 1e-42, 4e6, -4e6};
    for (double& value : values.values) {
      if (!random_.chance(share)) continue;
      if (values.dtype == NOPS_FLOAT32) value = odd_floats[random_.between(0, 10)];
      if (values.dtype == NOPS_INT32) value = odd_integer();
      if (values.dtype == NOPS_UINT8) value = random_.between(0, 255);
    }
    argument.block->store(values);
  }

  void replace(Call::Argument& argument, const nops_tensor& layout) {
    argument.block = std::make_unique<Block>(call_.device(), layout);
    *argument.tensor = argument.block->tensor();
    if (argument.is_written()) return;
    fill(argument, filled({layout.shape, layout.shape + layout.rank}, 1, layout.dtype), 0.02);
  }

  void reshape(Call::Argument& argument) {
    nops_tensor layout = *argument.tensor;
    const int32_t axis = random_.between(0, std::max(layout.rank - 1, 0));
    const int32_t way = random_.between(0, 9);
    if (way < 6) layout.strides[axis] = random_.between(-3, 3) * random_.pick({1, 1, 24, 200});
    if (way == 6 || way == 7) layout.shape[axis] = random_.between(0, 9);
    if (way == 8) layout.rank = random_.between(0, 4);
    if (way == 9) layout.dtype = random_.between(NOPS_FLOAT32, NOPS_BFLOAT16);
    replace(argument, layout);
  }

  // Changes one extent in every tensor that has it, which may well give a valid call.
  void change_everywhere() {
    const int64_t old_extent = random_.pick({2, 3, 5, 6, 7});
    const int64_t new_extent = random_.between(0, old_extent);
    for (Call::Argument& argument : call_.arguments()) {
      if (argument.is_buffer() || spoiled_.contains(argument.name)) continue;
      nops_tensor layout = *argument.tensor;
      std::replace(layout.shape, layout.shape + layout.rank, old_extent, new_extent);
      std::replace(layout.shape, layout.shape + layout.rank, 4 * old_extent, 4 * new_extent);
      if (std::memcmp(&layout, argument.tensor, sizeof layout) != 0) replace(argument, layout);
    }
  }

  void shrink(Call::Argument& argument) {
    if (!on_host() && argument.name == "fsa.buffer") return;  // there its size cannot be checked
    Bytes bytes = argument.block->load_bytes();
    bytes.resize(random_.between(0, std::ssize(bytes)));
    argument.block = std::make_unique<Block>(call_.device(), bytes.size(), kPoison);
    argument.block->store(bytes);
    *argument.tensor = argument.block->tensor();
  }

  void spoil(Call::Argument& argument) {
    spoiled_.insert(argument.name);
    nops_tensor& tensor = *argument.tensor;
    const int64_t absurd[] = {INT64_MAX, INT64_MIN, int64_t{1} << 62, -(int64_t{1} << 61)};
    const int32_t axis = random_.between(0, 3);
    const int32_t way = random_.between(0, 6);
    if (way == 0) tensor.shape[axis] = absurd[random_.between(0, 3)];
    if (way == 1) tensor.strides[axis] = absurd[random_.between(0, 3)];
    if (way == 2) tensor.rank = random_.pick({-1, 5, INT32_MAX, INT32_MIN});
    if (way == 3) tensor.data = nullptr;
    if (way == 4) tensor.dtype = random_.pick({6, -1, INT32_MAX});
    if (way > 4) tensor.dtype = NOPS_ABSENT;
  }

  Call& call_;
  const EntryPoint& entry_;
  Random& random_;
  std::set<std::string> spoiled_;
};

TEST_CASE("api: fuzzed calls succeed or are refused cleanly", "[api][fuzz]") {
  const std::string asked = environment("NATIVEOPS_TEST_FUZZ_CASES");
  const int32_t cases = asked.empty() ? random_cases(2000) : std::stoi(asked);
  int32_t seed = 0;
  for (const Backend& backend : backends()) {
    if (backend.options.threads != 0 && backend.options.threads != 1 + backend.options.simd % 2) {
      continue;
    }
    const std::vector<EntryPoint> entries = entry_points(backend);
    int32_t accepted = 0;
    for (int32_t n = 0; n < cases; ++n, ++seed) {
      Random random(seed);
      const EntryPoint& entry = entries[n % entries.size()];
      Setup setup = Setup::random(random);
      setup.checked = random.chance(0.1);
      Call call = entry.make(setup);
      Fuzzer fuzzer(call, entry, random);
      for (int32_t changes = random.between(1, 3); changes > 0; --changes) fuzzer.mutate();

      CAPTURE(seed, call.origin());
      nops_sizes sizes{};
      const nops_status query = call.query_with(call.context(), call.args(), &sizes);
      const nops_status status = call.run();
      const std::string message = status == NOPS_OK ? "" : nops_last_error();
      CAPTURE(query, status, message);
      accepted += status == NOPS_OK ? 1 : 0;
      REQUIRE(std::max(query, status) <= NOPS_ERROR_PARSE);
      REQUIRE(status != NOPS_ERROR_DEVICE);
      REQUIRE((status == NOPS_OK || call.is_named_in(message)));
      const bool ran = status == NOPS_OK || (status == NOPS_ERROR_NOT_FINITE &&
                                             message.find("output") != std::string::npos);
      for (const Call::Argument& argument : call.arguments()) {
        const bool may_change = ran ? argument.is_written() : argument.name == "scratch";
        const Block& block = *argument.block;
        if (!(may_change ? block.unchanged_around_elements() : block.unchanged())) {
          FAIL(argument.name << " was written where it may not be");
        }
      }
    }
    CHECK(accepted > cases / 10);
    CHECK(accepted < cases - cases / 10);
  }
}

}  // namespace
}  // namespace nops::test
